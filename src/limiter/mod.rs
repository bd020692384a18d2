//! The engine without HTTP: for handlers, workers, outbound calls and streams.

mod admin;
pub(crate) mod call_error;
pub(crate) mod calls;
pub(crate) mod claim;
pub(crate) mod handle;
mod naming;
#[cfg(feature = "stream")]
pub(crate) mod paced;
pub(crate) mod paced_body;
pub(crate) mod permit;
pub(crate) mod reservation;
mod rule_id;
