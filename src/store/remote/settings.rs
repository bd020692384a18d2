//! The settings that every shared store has.

use std::time::Duration;

use crate::clock::Clock;
use crate::error::{Error, ensure};
use crate::time::{HOUR, MILLISECOND, Nanos, SECOND};

#[derive(Clone)]
pub(crate) struct Settings {
    /// What messages call the store, such as "Redis".
    pub name: &'static str,
    pub prefix: String,
    /// How long a server may be silent while it owes an answer.
    pub deadline: Nanos,
    pub lease: Nanos,
    /// The least number of instances to assume.
    pub instances: u64,
    /// Whether a batch is a transaction, which holds locks between its round trips. Then only one is in
    /// flight at a time, and it runs on our own thread, where a busy app cannot hold it up.
    pub holds_locks: bool,
    /// False for the `sluice` command, which sends no heartbeat.
    pub is_instance: bool,
    /// The system's, since a server runs in real time. Only this crate's tests set another.
    pub clock: Clock,
}

impl Settings {
    pub(crate) fn new(name: &'static str) -> Self {
        Self {
            name,
            prefix: "sluice:v1:".to_owned(),
            deadline: 100 * MILLISECOND,
            lease: 10 * SECOND,
            instances: 1,
            holds_locks: false,
            is_instance: true,
            clock: Clock::default(),
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        ensure(
            (MILLISECOND..=HOUR).contains(&self.deadline),
            "deadline",
            "is out of range, expected 1 ms to 1 h",
        )?;
        ensure(
            (100 * MILLISECOND..=HOUR).contains(&self.lease),
            "lease",
            "is out of range, expected 100 ms to 1 h",
        )?;
        ensure(self.instances > 0, "instances", "is 0, expected at least 1")
    }

    /// How long a call may wait in our own queue, and how long a silent connection is kept.
    pub(super) fn patience(&self) -> Nanos {
        10 * self.deadline
    }

    pub(crate) fn connect_timeout(&self) -> Duration {
        Duration::from_nanos(self.deadline.max(SECOND))
    }

    pub(super) fn heartbeat_interval(&self) -> Nanos {
        (self.lease / 10).clamp(20 * MILLISECOND, SECOND)
    }
}
