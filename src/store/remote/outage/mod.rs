//! Deciding while the store is out of reach, and keeping what it is owed for that.
//!
//! The [`cache`] follows the store's answers all along. At a key's first request in an outage, the
//! [`fallback`] starts it in the [`share`] table with this instance's part of what was left. Whatever then
//! passes is [`owed`]. The key's outage ends once that is written, and the store has told its new level.

mod attempts;
pub(super) mod cache;
pub(super) mod fallback;
pub(super) mod owed;
pub(super) mod share;
