//! Keeping the bans and labels of `store::blocks` in a shared store.
//!
//! All bans under a prefix are one list, of a head and 64 [`page`]s in the [`format`]. The head has a stamp for each
//! page. Each instance reads it once a second, and then the pages whose stamps have changed, into its
//! [`mirror`]. So an unchanged list costs one small read, and a ban rewrites one page. An [`edit`] is written by a
//! compare-and-swap on the head. The [`labels`] of lock-outs are a key each, which a listing scans for.
//!
//! One [`task`] for each store does all that, through the [`client`], for the callers of [`shared`].

pub(super) mod client;
mod edit;
mod format;
mod labels;
mod mirror;
mod page;
pub(crate) mod shared;
pub(super) mod task;
