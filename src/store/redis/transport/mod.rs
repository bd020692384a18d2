//! Finding the servers and talking to them. Nothing here knows of rules, batches or fallbacks.
//!
//! The `redis` crate's managed, Sentinel and cluster clients each wait or retry in ways that would
//! break our deadline or send a call twice. So we use its plain connection, and find servers here.

pub(super) mod cluster;
pub(super) mod connection;
pub(super) mod dialer;
pub(super) mod sentinel;
pub(super) mod url;
