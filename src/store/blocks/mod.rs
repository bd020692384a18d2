//! What a process knows of blocked keys, apart from their counts. It is kept by the rule's name, so no
//! reload changes it.
//!
//! A *ban* is set by hand. The engine looks a request's keys up in its rules' [`bans`] before it asks any store, so
//! a ban holds under any algorithm, plan or outage. A *lock-out* is part of its key's state in the store,
//! which knows the key only by a hash. So [`labels`] remembers what to call it in a listing.
//!
//! Under a shared store, `remote::blocks` keeps both in step with the other instances.

pub(crate) mod bans;
pub(crate) mod labels;
pub(crate) mod registry;
pub(crate) mod rule;
