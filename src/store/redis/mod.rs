//! The Redis store.
//!
//! A call's way, by module:
//!
//! 1. A [`rule`] turns a request into a [`call`], and the [`link`] queues it at the [`node`] that has its key.
//! 2. The node's [`driver`] keeps a [`session`] open, which sends what is queued as a [`flight`] of
//!    [`batch`]es. The [`script`] runs each batch atomically, on the server's clock.
//! 3. [`delivery`] hands out the answers, and notes in the rule's [`keyspace`] what they tell.
//! 4. If no answer comes, the rule's [`fallback`] decides. What must still land stays in the [`ledger`].
//!
//! [`transport`] finds and connects to the servers, and knows nothing of the rest.

#![allow(
    clippy::vec_box,
    clippy::boxed_local,
    reason = "a call is large, and moves from queue to queue"
)]

mod background;
mod batch;
pub(crate) mod call;
mod config;
mod context;
mod delivery;
mod driver;
pub(crate) mod fallback;
mod flight;
mod key_name;
mod keyspace;
mod ledger;
mod link;
mod local;
mod node;
mod refusals;
pub(crate) mod rule;
mod script;
mod session;
pub(crate) mod store;
#[cfg(test)]
mod tests;
mod transport;
mod wire;
