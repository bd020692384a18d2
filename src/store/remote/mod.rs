//! What every shared store needs, with no protocol. A store implements the traits in [`backend`].
//!
//! A call's way, by module:
//!
//! 1. A [`rule`] turns a request into a [`call`], and the [`store`] puts it in the [`queue`] of the server
//!    that has its key.
//! 2. The queue's [`driver`] keeps a [`session`] open, which sends what is queued as a [`pipeline`] of
//!    [`batch`]es. The server runs each batch's [`command`]s atomically, on its own clock.
//! 3. [`delivery`] hands out the answers, and notes in the rule's [`keyspace`] what they tell.
//! 4. If no answer comes, the fallback in [`outage`] decides, and keeps what the store is owed.
//!
//! A call is one request at consecutive rules, with a *target* (a key and a check) for each.
//!
//! # Who owns what
//!
//! | State | Owner | Lives |
//! |---|---|---|
//! | the number of instances | [`fleet`], fed by the heartbeat | with the store |
//! | this process's slots, waiters, holds and prefetched tokens | [`local`] | across reloads, while a key has any |
//! | what the store last said of a key, and its block | [`outage`]'s cache | across reloads, until the key has recovered |
//! | the copy of the list of bans | [`blocks`], by a [`query`] each second | with the store |
//! | a charge or block from an outage | its key's entry in [`outage`], or the call that carries it | until it is written |
//! | a refund or settlement | its call, which stays queued through an outage | until it is written |
//!
//! One task for each store renews leases, polls for waiters, writes what is owed and sends the heartbeat.
//! Another keeps the bans.
//!
//! # When the caller of a take leaves
//!
//! Whoever holds the call's box then gives back what it was granted. There is one box, so that
//! happens at most once.
//!
//! | The call is | Then |
//! |---|---|
//! | still queued | The queue drops it unsent. |
//! | sent | `delivery::grant` finds the caller gone, and undoes it. |
//! | answered, but unread | `PendingReply::drop` takes it out of the channel, and undoes it. |
//! | past the deadline | It is undone too. If the fallback has passed the request, that is owed like any other pass. |
//! | lost with its connection | `Call::lose` undoes it as if it had passed, and counts it as given up. |
//!
//! A late answer is always undone, because the fallback has decided its request already. So no state has to link the two.
//! A lost call is given up, because learning whether it ran would need a receipt from every batch, in each cluster slot.

#![allow(
    clippy::vec_box,
    clippy::boxed_local,
    reason = "a call is large, and moves from queue to queue"
)]

pub(super) mod backend;
pub(super) mod background;
mod batch;
pub(crate) mod blocks;
mod call;
pub(super) mod command;
pub(super) mod context;
mod delivery;
pub(super) mod driver;
mod fleet;
pub(super) mod key_name;
mod keyspace;
mod local;
mod outage;
mod pending;
mod pipeline;
pub(super) mod query;
pub(super) mod queue;
mod refusals;
mod rule;
mod session;
pub(super) mod settings;
pub(crate) mod store;
mod writes;

pub(crate) use self::call::{MAX_TARGETS, Reply};
pub(crate) use self::rule::RemoteRule;
