//! What this process has going at a rule's keys in Redis: reserved turns, leases and prefetched
//! tokens. It outlives a reload.

pub(super) mod keys;
pub(super) mod leases;
mod turns;
