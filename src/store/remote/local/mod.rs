//! This process's own state at a rule's keys in a shared store: its slots, reserved turns, holds and
//! prefetched tokens. It outlives a reload.

mod holds;
pub(super) mod keys;
pub(super) mod slots;
mod turns;
