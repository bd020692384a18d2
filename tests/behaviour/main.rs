//! The crate's behaviour through its public API, with no Redis. One program, since linking is slow.

mod adaptive;
mod algorithms;
mod answers;
mod bandwidth;
mod blocks;
mod calls;
mod claims;
mod clients;
#[cfg(feature = "cli")]
mod command;
mod date_steps;
#[cfg(all(
    feature = "axum",
    feature = "tonic",
    feature = "metrics",
    feature = "redis",
    feature = "retry",
    feature = "toml"
))]
mod examples;
#[cfg(feature = "toml")]
mod fairness;
#[cfg(feature = "toml")]
mod files;
#[cfg(all(feature = "axum", feature = "serde", feature = "metrics-0-24", feature = "retry"))]
mod fit;
mod fuzz;
mod gates;
#[cfg(all(feature = "axum", feature = "sqlite"))]
mod gateway;
mod harness;
mod hosts;
mod key_text;
mod keys;
mod layout;
mod limiter;
mod long_lived;
mod memory;
mod mistakes;
mod monitoring;
mod naming;
mod overload;
#[cfg(all(feature = "axum", feature = "toml"))]
mod placements;
mod properties;
mod quotas;
mod reloading;
#[cfg(feature = "retry")]
mod retrying;
mod routes;
#[cfg(all(feature = "axum", feature = "tonic"))]
mod rpc;
#[cfg(all(feature = "axum", feature = "tonic"))]
mod servers;
mod settling;
#[path = "../stores/mod.rs"]
mod stores;
mod waiting;
mod warnings;

#[path = "../support"]
#[allow(dead_code, reason = "which parts are used depends on the features")]
mod support {
    pub mod example;
    pub mod reloads;
    pub mod traces;
}

/// For the tests that all stores share.
struct Backend;

impl Backend {
    fn start() -> Self {
        Self
    }

    fn empty_store(&self, _clock: &tower_sluice::ManualClock) -> tower_sluice::Store {
        tower_sluice::Store::memory()
    }
}
