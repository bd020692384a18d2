//! The arithmetic of every limit, a file for each. Nothing here reads a clock, locks or does I/O.

pub(crate) mod breaker;
pub(crate) mod bucket;
mod calendar;
pub(crate) mod checked;
pub(crate) mod interface;
pub(crate) mod shed;
pub(crate) mod slots;
pub(crate) mod warm_up;
pub(crate) mod window;
