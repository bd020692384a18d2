//! Where a test's server listens, and waiting until it does.

use std::net::TcpListener;
use std::time::Duration;

/// Below the range that outgoing connections use, so a port stays free while its server restarts.
/// The one 10,000 above is free too, for a cluster's bus.
pub fn free_port() -> u16 {
    use std::sync::atomic::{AtomicU32, Ordering};
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let next = || {
        11_000
            + ((std::process::id() * 211 + TRIED.fetch_add(1, Ordering::Relaxed)) % 10_000) as u16
    };
    let is_free = |port: u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
    std::iter::repeat_with(next).find(|port| is_free(*port) && is_free(port + 10_000)).unwrap()
}

/// Polls `is_done` for up to 30 s.
pub fn wait_for(what: &str, mut is_done: impl FnMut() -> bool) {
    let done = (0..1500).any(|_| {
        is_done() || {
            std::thread::sleep(Duration::from_millis(20));
            false
        }
    });
    assert!(done, "gave up waiting for {what}");
}
