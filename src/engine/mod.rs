//! Taking a request through its rules: acquire, wait, roll back, commit, settle. Nothing here knows HTTP.

pub(crate) mod acquisition;
pub(crate) mod charge;
pub(crate) mod future;
pub(crate) mod in_flight;
pub(crate) mod permit;
pub(crate) mod quota;
pub(crate) mod refusal;
#[cfg(feature = "redis")]
pub(crate) mod remote;
pub(crate) mod rule;
pub(crate) mod runtime;
pub(crate) mod wait;
