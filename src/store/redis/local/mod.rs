//! What this process has going at a rule's keys in Redis: reserved turns, leases, holds and prefetched
//! tokens. It outlives a reload.

mod holds;
pub(super) mod keys;
pub(super) mod leases;
mod turns;
