//! The servers that the shared stores' tests start. Each store's tests include `common/` themselves.
#![allow(dead_code, reason = "other tests use the rest")]

#[path = "../../../tests/support/ports.rs"]
pub(super) mod ports;
#[cfg(feature = "postgres")]
#[path = "../../../tests/support/postgres.rs"]
pub(super) mod postgres;
#[path = "../../../tests/support/proxy.rs"]
pub(super) mod proxy;
#[cfg(feature = "redis")]
#[path = "../../../tests/support/redis.rs"]
pub(super) mod redis;
