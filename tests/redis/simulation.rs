//! The fleet's simulation on Redis.

#[path = "../support/fleet.rs"]
mod fleet;

use tower_sluice::Store;

use crate::support::example::eventually;
use crate::support::proxy::Proxy as Link;
use crate::support::redis;

struct Server(redis::Server);

impl Server {
    fn start() -> Self {
        Self(redis::Server::with("appendonly yes\nappendfsync no"))
    }

    fn instance(&self) -> (Store, Link) {
        let proxy = Link::to(self.0.port);
        (crate::store(&proxy.url()).into(), proxy)
    }

    fn set_stalled(&mut self, is_stalled: bool) {
        self.0.signal(if is_stalled { "STOP" } else { "CONT" });
    }

    fn set_full(&self, is_full: bool) {
        self.0.run::<()>(&format!("CONFIG SET maxmemory {}", u8::from(is_full)));
    }

    fn set_down(&mut self, is_down: bool) {
        if is_down { self.0.kill() } else { self.0.restart() }
    }

    fn batches(&self) -> u64 {
        self.0.calls_of("evalsha")
    }
}
