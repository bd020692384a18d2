//! The Lua on a real server. These tests feed the script the time, which nothing else can.

mod decisions;
mod fairness;
mod fast_path;
mod format;
mod lua_5_4;
mod outages;
#[path = "../../../../tests/support/reloads.rs"]
mod reloads;
#[path = "../../../../tests/support/redis.rs"]
#[expect(dead_code, reason = "other tests use the rest")]
mod server;
#[path = "../../../../tests/stores/mod.rs"]
mod stores;
#[cfg(feature = "toml")]
#[path = "../../../../tests/support/traces.rs"]
mod traces;
mod twins;

use std::time::{Duration, SystemTime};

use crate::{Key, Limit, Limiter, ManualClock, OnStoreError, Rate, RedisStore, Rule, Store};
use server::Server;

fn clock() -> ManualClock {
    ManualClock::starting_at(SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000))
}

fn store(server: &Server, clock: &ManualClock) -> RedisStore {
    store_at(&server.url(), clock)
}

fn store_at(url: &str, clock: &ManualClock) -> RedisStore {
    RedisStore::new(url).unwrap().deadline(Duration::from_secs(10)).with(|config| {
        (config.settings.clock, config.has_test_clock) = (clock.clone().into(), true);
    })
}

/// For the tests that all stores share.
struct Backend(Server);

impl Backend {
    fn start() -> Self {
        Self(Server::start())
    }

    fn empty_store(&self, clock: &ManualClock) -> Store {
        // A prefix of its own, since an earlier store's last settlements may still be on their way.
        store(&self.0, clock).prefix(format!("{:x}:", fastrand::u64(..))).into()
    }
}

fn rule(limit: Limit) -> Rule {
    Rule::new("api", Key::manual(), limit).on_store_error(OnStoreError::Deny)
}

fn shared(server: &Server, rule: Rule, clock: &ManualClock) -> Limiter {
    Limiter::builder(rule).clock(clock.clone()).store(store(server, clock)).build().unwrap()
}

fn limits(rate: Rate) -> [Limit; 9] {
    let bucket = || Limit::token_bucket(rate);
    [
        bucket().burst(9),
        bucket().pay_later(true),
        bucket().warm_up(Duration::from_secs(3)),
        Limit::leaky_bucket(rate),
        Limit::fixed_window(rate),
        Limit::fixed_window(rate).aligned(true),
        Limit::sliding_window(rate).cells(4),
        Limit::sliding_log(rate),
        Limit::concurrency(6),
    ]
}
