//! The Redis store. [`remote`](super::remote) does all that needs no protocol.
//!
//! The [`router`] knows which server has a key. A [`connection`] runs each batch as one call of the Lua
//! [`script`], in the bytes that [`wire`] writes and [`reply`] reads. [`transport`] finds and connects to the
//! servers, and knows nothing of the rest.

mod config;
mod connection;
mod query;
mod reply;
mod router;
mod script;
pub(crate) mod store;
#[cfg(test)]
mod tests;
mod transport;
mod wire;
