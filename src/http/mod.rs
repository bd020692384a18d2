//! The tower layer: from an HTTP request to its rules and keys, and from a decision to a response.

mod admit;
pub(crate) mod body;
mod client_ip;
pub(crate) mod compiled;
mod extract;
#[cfg(feature = "toml")]
pub(crate) mod follow;
pub(crate) mod forwarded;
pub(crate) mod future;
mod headers;
pub(crate) mod layer;
mod matcher;
mod path;
pub(crate) mod refusal;
mod request;
mod resolve;
mod rpc;
pub(crate) mod service;
pub(crate) mod state;
pub(crate) mod ticket;

pub(crate) use self::compiled::HttpOptions;
pub(crate) use self::layer::RateLimitLayer;
pub(crate) use self::refusal::StyleSource;
pub(crate) use self::service::{Http, RateLimit};
pub(crate) use self::state::LayerState;
