//! Taking a request through its rules: acquire, wait, roll back, commit, settle. Nothing here knows HTTP.
//!
//! | Type | Is |
//! |---|---|
//! | `Check`, `Decision` | what a store is asked for one rule (key, tenant, cost and plan), and its answer: pass, wait or refuse |
//! | `CheckedPlan` | a request's numbers. It can outlive its policy, so its index in the rule's `PlanTable` is a hint, which `index_of` verifies by name and numbers. |
//! | `Receipt` | what the store needs to refund, settle or release a grant; it has the algorithm's `Booking` |
//! | `Level`, `Status` | what a key has left; the same with the wait and the reason for a refusal |
//! | `Charge`, `Acquisition` | one request's record at one rule; all its charges, and how far it has come |
//! | `Grant`, `Permit` | an admitted request's charges that are still open; the same for a limiter's caller, who can settle any charge |
//! | `Holds` | which of a key's charges may still go back. They are charged like any other, and listed beside the algorithm's state. |
//! | `Block` | the time before which a key has no turn, and its strikes. It is kept beside any algorithm's state. |
//! | `RuleBlocks` | the bans under a rule's name. `bans.rs` looks a request up there before any store is asked, and after each wait. |
//! | `Frontend` | what HTTP and `for_calls` do differently with a decided acquisition. They share `LimitedFuture`. |

mod acquisition;
mod bans;
mod blocked;
mod call_timer;
mod charge;
mod future;
mod grant;
mod in_flight;
mod operator;
mod options;
mod refusal;
pub(crate) mod refusal_mark;
mod releases;
mod remote;
pub(crate) mod resume;
mod rule;
mod rule_names;
mod usage;
mod wait;
mod waiting_room;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;

pub(crate) use self::acquisition::{Acquisition, Needs, Progress};
pub use self::blocked::{BlockList, BlockedKey};
pub(crate) use self::charge::{Charge, RuleRef, settle_all, tightest};
pub(crate) use self::future::{Decided, Frontend, LimitedFuture};
pub(crate) use self::grant::{Grant, OpenCharges};
pub(crate) use self::in_flight::{InFlight, poll_guarded};
pub(crate) use self::operator::Counts;
use self::options::Environment;
pub(crate) use self::options::Options;
pub(crate) use self::refusal::LayerStyle;
pub use self::refusal::Refusal;
pub(crate) use self::releases::Releases;
pub(crate) use self::rule::ActiveRule;
use self::rule_names::RuleNames;
pub use self::usage::Usage;
use crate::config::{CheckedRule, RuleName};
use crate::error::Error;
use crate::monitor::counters::CallCounters;
#[cfg(any(feature = "metrics", feature = "metrics-0-24"))]
use crate::monitor::metrics::Publisher;
use crate::monitor::snapshot::Snapshot;
use crate::monitor::timings::Timings;
use crate::sync::lock;

/// The rules in force for one layer or limiter, and the counts that outlive a reload.
pub(crate) struct Engine {
    environment: Arc<Environment>,
    rules: ArcSwap<HashMap<RuleName, Arc<ActiveRule>>>,
    /// Held while the rules are replaced.
    installing: Mutex<()>,
    pub calls: CallCounters,
    failed_reloads: AtomicU64,
    calls_without_rule: AtomicU64,
    /// The removed rules whose limiters have been called since the last reload. Each is logged once.
    missed_rules: Mutex<HashSet<String>>,
    #[cfg(any(feature = "metrics", feature = "metrics-0-24"))]
    publisher: Option<Publisher>,
}

impl Engine {
    pub(crate) fn new(options: Options) -> Arc<Self> {
        Arc::new(Self {
            calls: CallCounters::new(options.time_responses.then_some(&options.clock)),
            #[cfg(any(feature = "metrics", feature = "metrics-0-24"))]
            publisher: options.metrics.clone().map(Publisher::new),
            environment: Arc::new(Environment {
                blocks: options.store.open_blocks(&options.clock),
                waiting_room: Default::default(),
                options,
            }),
            rules: ArcSwap::default(),
            installing: Mutex::default(),
            failed_reloads: 0.into(),
            calls_without_rule: 0.into(),
            missed_rules: Mutex::default(),
        })
    }

    pub(crate) fn options(&self) -> &Options {
        &self.environment.options
    }

    /// Puts `rules` in force. Each keeps the counts of the old rule of its name. `publish` is called
    /// with the new rules before another reload can begin.
    pub(crate) fn install<R>(
        &self,
        rules: &[Arc<CheckedRule>],
        publish: impl FnOnce(Vec<Arc<ActiveRule>>) -> R,
    ) -> R {
        let _one_at_a_time = lock(&self.installing);
        let names = Arc::new(RuleNames::new(rules.iter().map(|rule| rule.name).collect()));
        let (old, mut active) = (self.rules.load_full(), Vec::new());
        for (index, rule) in rules.iter().cloned().enumerate() {
            let previous = old.get(&rule.name).map(Arc::as_ref);
            active.push(Arc::new(ActiveRule::new(
                index,
                rule,
                &self.environment,
                &names,
                previous,
            )));
        }
        let by_name = active.iter().map(|rule| (rule.name, Arc::clone(rule)));
        let by_name: HashMap<_, _> = by_name.collect();
        old.values()
            .for_each(|rule| rule.check_bans_carry_over(by_name.get(&rule.name).map(Arc::as_ref)));
        self.rules.store(Arc::new(by_name));
        lock(&self.missed_rules).clear();
        self.environment.blocks.sweep();
        publish(active)
    }

    pub(crate) fn rule(&self, name: &str) -> Option<Arc<ActiveRule>> {
        self.rules.load().get(name).cloned()
    }

    /// The rule for one call of a limiter, whose rule a reload may have removed.
    pub(crate) fn rule_for_limiter(&self, name: &str) -> Option<Arc<ActiveRule>> {
        let rule = self.rule(name);
        if rule.is_none() {
            self.calls_without_rule.fetch_add(1, Relaxed);
            if lock(&self.missed_rules).insert(name.to_owned()) {
                let message =
                    "the policy no longer has this rule, so its limiter passes everything";
                tracing::warn!(rule = name, "{message}: put the rule back, or drop the limiter");
            }
        }
        rule
    }

    pub(crate) fn reload_failed(&self, error: &Error) {
        self.failed_reloads.fetch_add(1, Relaxed);
        tracing::error!(%error, "the new policy is refused, and the old one stays in force");
    }

    pub(crate) fn close(&self) {
        self.environment.waiting_room.close();
    }

    pub(crate) async fn flush(&self) -> Result<(), Error> {
        self.rules.load().values().for_each(|rule| rule.store.return_prefetched());
        self.options().store.flush().await
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let mut rules: Vec<_> = self.rules.load().values().cloned().collect();
        rules.sort_by_key(|rule| rule.index);
        Snapshot {
            rules: rules.iter().map(|rule| rule.snapshot()).collect(),
            in_progress: self.calls.in_progress(),
            failures: self.calls.failures(),
            response_times: Timings(self.calls.response_times()),
            failed_reloads: self.failed_reloads.load(Relaxed),
            calls_without_rule: self.calls_without_rule.load(Relaxed),
            store: self.options().store.snapshot(),
        }
    }

    #[cfg(any(feature = "metrics", feature = "metrics-0-24"))]
    pub(crate) fn publish_metrics(&self) {
        if let Some(publisher) = &self.publisher {
            publisher.publish(|| self.snapshot());
        }
    }

    /// Starts the thread that publishes metrics, if they were asked for.
    pub(crate) fn start(self: &Arc<Self>) -> Result<(), Error> {
        #[cfg(any(feature = "metrics", feature = "metrics-0-24"))]
        if self.publisher.is_some() {
            Publisher::keep_publishing(self, Self::publish_metrics).map_err(|cause| {
                Error::new(format!("cannot start the thread that publishes metrics: {cause}"))
            })?;
        }
        Ok(())
    }
}
