//! Deciding a batch over its rows, with no I/O. It gives the same answers as Redis's script.
//!
//! A [`batch`] reads each row into a [`key`], runs each [`take`] and each of the [`writes`] on it, and
//! turns the keys that have changed back into rows. A key is a [`counter`], which is an algorithm with its
//! state, and what any algorithm has beside it: a block, reserved [`turns`] and [`holds`]. Each of those
//! writes its own part of the value, in the [`encoding`].

pub(super) mod batch;
mod counter;
pub(super) mod encoding;
mod holds;
mod key;
mod late_charge;
mod leases;
mod take;
mod tenants;
mod turns;
mod writes;
