//! The tower layer: from an HTTP request to its rules and keys, and from a decision to a response.

pub(crate) mod admit;
pub(crate) mod body;
pub(crate) mod client_ip;
pub(crate) mod compiled;
pub(crate) mod extract;
#[cfg(feature = "toml")]
pub(crate) mod follow;
pub(crate) mod forwarded;
pub(crate) mod future;
pub(crate) mod grpc;
pub(crate) mod headers;
pub(crate) mod layer;
pub(crate) mod path;
pub(crate) mod refusal;
pub(crate) mod service;
pub(crate) mod state;
pub(crate) mod ticket;
