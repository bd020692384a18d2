//! The engine without HTTP: for handlers, workers, outbound calls and streams.

pub(crate) mod call_error;
pub(crate) mod calls;
pub(crate) mod handle;
#[cfg(feature = "stream")]
pub(crate) mod paced;
pub(crate) mod reservation;
