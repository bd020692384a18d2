//! The Redis store.
//!
//! A call's way, by module:
//!
//! 1. A [`rule`] turns a request into a [`call`], and the [`link`] queues it at the [`node`] that has its key.
//! 2. The node's [`driver`] keeps a [`session`] open, which sends what is queued as a [`flight`] of
//!    [`batch`]es. The [`script`] runs each batch atomically, on the server's clock.
//! 3. [`delivery`] hands out the answers, and notes in the rule's [`keyspace`] what they tell.
//! 4. If no answer comes, the rule's [`fallback`] decides. Releases, refunds and settlements stay in
//!    the node's queue until Redis is back, and the [`ledger`] counts those debts for `flush`.
//!
//! A call is one request at a *row* of consecutive rules, with a *target* (a key and a check) for each.
//! In a batch, equal calls form a *group*. The script gets *orders* (what to do, under which numbers)
//! and *steps* (which order, at which key, how many times).
//!
//! # When the caller of a take leaves
//!
//! Whoever holds the call's box then gives back what it was granted. There is one box, so that
//! happens at most once.
//!
//! | The call is | Then |
//! |---|---|
//! | still queued | the node drops it unsent |
//! | sent | `delivery::grant` finds the caller gone, and undoes it |
//! | answered, but unread | `Pending::drop` takes it out of the channel, and undoes it |
//! | past the deadline | `delivery::undo_late` returns slots and turns. Tokens stay spent unless the request was denied. |
//! | lost with its connection | `Call::lose` releases any slots. Tokens may stay spent. |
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
