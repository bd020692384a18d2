use std::sync::Arc;

use super::waiting_room::WaitingRoom;
use crate::clock::Clock;
use crate::config::CheckedRule;
use crate::error::Error;
use crate::monitor::event::Event;
use crate::store::Store;
use crate::store::blocks::registry::Registry;

pub(crate) type Observer = Arc<dyn Fn(&Event) + Send + Sync>;

/// What [`Builder`](crate::Builder) collects.
#[derive(Default)]
pub(crate) struct Options {
    pub store: Store,
    pub clock: Clock,
    pub max_waiters: usize,
    pub observer: Option<Observer>,
    pub most_rejected: usize,
    pub time_responses: bool,
    #[cfg(any(feature = "metrics", feature = "metrics-0-24"))]
    pub metrics: Option<String>,
}

impl Options {
    /// Refuses rules that the store cannot honour.
    pub(crate) fn check_store(&self, rules: &[Arc<CheckedRule>]) -> Result<(), Error> {
        self.store.check(rules, &self.clock)
    }
}

/// What all rules of one engine share.
pub(super) struct Environment {
    pub options: Options,
    pub waiting_room: WaitingRoom,
    pub blocks: Arc<Registry>,
}
