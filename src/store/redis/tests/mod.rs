//! The Lua on a real server. These tests feed the script the time, which nothing else can.

#[path = "../../tests/common/mod.rs"]
mod common;
mod fast_path;
mod format;
mod lua_5_4;
mod particular;

use std::time::Duration;

use self::common::{clock, limits, rule};
use crate::store::tests::redis::Server;
use crate::{Limiter, ManualClock, RedisStore, Rule, Store};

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
    const SEEDS: u64 = 6;

    fn start() -> Self {
        Self(Server::with("appendonly yes\nappendfsync no"))
    }

    fn store(&self, clock: &ManualClock) -> Store {
        store(&self.0, clock).into()
    }

    fn empty_store(&self, clock: &ManualClock) -> Store {
        self.seeded_store(clock, 0)
    }

    fn seeded_store(&self, clock: &ManualClock, seed: u64) -> Store {
        seeded_store(&self.0.url(), clock, seed)
    }

    fn set_down(&mut self, is_down: bool) {
        if is_down { self.0.kill() } else { self.0.restart() }
    }

    fn set_stalled(&self, is_stalled: bool) {
        self.0.signal(if is_stalled { "STOP" } else { "CONT" });
    }
}

/// Under odd seeds the general script decides what the fast path would.
fn seeded_store(url: &str, clock: &ManualClock, seed: u64) -> Store {
    // A prefix of its own, since an earlier store's last settlements may still be on their way.
    let store = store_at(url, clock).prefix(format!("{:x}:", fastrand::u64(..)));
    store.with(|config| config.skips_fast_path = seed % 2 == 1).into()
}

fn shared(server: &Server, rule: Rule, clock: &ManualClock) -> Limiter {
    Limiter::builder(rule).clock(clock.clone()).store(store(server, clock)).build().unwrap()
}
