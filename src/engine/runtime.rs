//! What all the rules of one layer, or of one limiter, have in common.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;

use super::rule::{ActiveRule, Environment};
use crate::clock::Clock;
use crate::config::settings::RuleSettings;
use crate::error::Error;
use crate::monitor::counters::CallCounters;
use crate::monitor::event::Event;
use crate::monitor::snapshot::Snapshot;
use crate::monitor::timings::Timings;
use crate::store::rule_store::Store;
use crate::sync::lock;

pub(crate) type Observer = Arc<dyn Fn(&Event) + Send + Sync>;

/// What [`Builder`](crate::Builder) collects.
#[derive(Clone)]
pub(crate) struct Options {
    pub store: Store,
    pub clock: Clock,
    pub max_waiters: usize,
    pub observer: Option<Observer>,
    pub most_rejected: usize,
    pub time_responses: bool,
    #[cfg(feature = "metrics")]
    pub metrics: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            store: Store::memory(),
            clock: Clock::default(),
            max_waiters: 10_000,
            observer: None,
            most_rejected: 0,
            time_responses: false,
            #[cfg(feature = "metrics")]
            metrics: None,
        }
    }
}

/// The gates in force, and the counts that outlive them.
pub(crate) struct Engine {
    environment: Arc<Environment>,
    gates: ArcSwap<HashMap<&'static str, Arc<ActiveRule>>>,
    /// Held while the gates are replaced.
    rebuilding: Mutex<()>,
    pub calls: CallCounters,
    failed_reloads: AtomicU64,
    #[cfg(feature = "metrics")]
    publisher: Option<crate::monitor::metrics::Publisher>,
}

impl Engine {
    pub(crate) fn new(options: Options) -> Arc<Self> {
        Arc::new(Self {
            calls: CallCounters::new(options.time_responses.then_some(&options.clock)),
            #[cfg(feature = "metrics")]
            publisher: options.metrics.clone().map(crate::monitor::metrics::Publisher::new),
            environment: Arc::new(Environment { options, waiters: AtomicUsize::new(0) }),
            gates: ArcSwap::default(),
            rebuilding: Mutex::default(),
            failed_reloads: 0.into(),
        })
    }

    pub(crate) fn store(&self) -> &Store {
        &self.environment.options.store
    }

    /// Puts checked rules in force, each with the counts of its namesake. `publish` gets their gates
    /// before another call can begin.
    pub(crate) fn install<'a, R>(
        &self,
        rules: impl IntoIterator<Item = &'a RuleSettings>,
        ipv6_prefix: u8,
        publish: impl FnOnce(Vec<Arc<ActiveRule>>) -> R,
    ) -> R {
        let _one_at_a_time = lock(&self.rebuilding);
        let old = self.gates.load_full();
        let open = |(index, rule): (usize, &RuleSettings)| {
            Arc::new(ActiveRule::new(
                index,
                rule.clone(),
                ipv6_prefix,
                &self.environment,
                old.get(rule.name).map(|gate| &**gate),
            ))
        };
        let gates: Vec<_> = rules.into_iter().enumerate().map(open).collect();
        self.gates.store(Arc::new(
            gates.iter().map(|gate| (gate.settings.name, Arc::clone(gate))).collect(),
        ));
        publish(gates)
    }

    pub(crate) fn gate(&self, name: &str) -> Option<Arc<ActiveRule>> {
        self.gates.load().get(name).cloned()
    }

    pub(crate) fn reload_failed(&self, error: &Error) {
        self.failed_reloads.fetch_add(1, Relaxed);
        tracing::error!(%error, "the new policy is refused, and the old one stays in force");
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let mut gates: Vec<_> = self.gates.load().values().cloned().collect();
        gates.sort_by_key(|gate| gate.index);
        Snapshot {
            rules: gates.iter().map(|gate| gate.snapshot()).collect(),
            in_progress: self.calls.in_progress(),
            failures: self.calls.failures(),
            response_times: Timings(self.calls.response_times()),
            failed_reloads: self.failed_reloads.load(Relaxed),
            store: self.environment.options.store.snapshot(),
        }
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn publish_metrics(&self) {
        if let Some(publisher) = &self.publisher {
            publisher.publish(|| self.snapshot());
        }
    }

    /// Starts what runs beside the requests: nothing, unless metrics were asked for.
    pub(crate) fn start(self: &Arc<Self>) -> Result<(), Error> {
        #[cfg(feature = "metrics")]
        if self.publisher.is_some() {
            return crate::monitor::metrics::Publisher::keep_publishing(
                self,
                Self::publish_metrics,
            )
            .map_err(|cause| {
                Error::new(format!("cannot start the thread that publishes metrics: {cause}"))
            });
        }
        Ok(())
    }
}
