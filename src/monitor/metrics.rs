//! Snapshots, handed to the `metrics` crate.
//!
//! A recorder's counters are shared by all threads and its histograms allocate, so requests never touch
//! the recorder. Totals are published rather than increments, which lets the recorder be installed late.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::event::Outcome;
use super::recorder::{self, Label};
use super::snapshot::{RuleSnapshot, Snapshot};
use super::timings::{Distribution, Timings};
use crate::sync::lock;

const EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Publisher {
    layer: Label,
    published: Mutex<Published>,
}

#[derive(Default)]
struct Published {
    snapshot: Option<Snapshot>,
    counters: Counters,
}

/// The running total of each published counter. A rule's counts restart at 0 when a reload brings
/// the rule back, but a published counter must never fall.
#[derive(Default)]
struct Counters(HashMap<(&'static str, Vec<Label>), Counter>);

#[derive(Default)]
struct Counter {
    total: u64,
    /// The count in the previous snapshot, or 0 if that snapshot did not have this counter.
    last_count: u64,
    count: u64,
}

impl Counters {
    fn begin_round(&mut self) {
        for counter in self.0.values_mut() {
            counter.last_count = std::mem::take(&mut counter.count);
        }
    }

    fn set(&mut self, name: &'static str, labels: &[Label], count: u64) {
        let counter = self.0.entry((name, labels.to_vec())).or_default();
        counter.total += count.checked_sub(counter.last_count).unwrap_or(count);
        counter.count = count;
        recorder::set_counter(name, labels, counter.total);
    }
}

impl Publisher {
    pub(crate) fn new(layer: String) -> Self {
        Self { layer: ("layer", layer), published: Mutex::default() }
    }

    /// Calls `publish` every second, for as long as anyone else holds `owner`.
    pub(crate) fn keep_publishing<T: Send + Sync + 'static>(
        owner: &Arc<T>,
        publish: fn(&T),
    ) -> std::io::Result<()> {
        let owner = Arc::downgrade(owner);
        let thread = std::thread::Builder::new().name("sluice-metrics".to_owned());
        let publishing = thread.spawn(move || {
            while owner.upgrade().map(|owner| publish(&owner)).is_some() {
                std::thread::sleep(EVERY);
            }
        });
        publishing.map(drop)
    }

    /// Takes the snapshot under the lock, so that an older one never follows a newer.
    pub(crate) fn publish(&self, snapshot: impl FnOnce() -> Snapshot) {
        let Published { snapshot: last, counters } = &mut *lock(&self.published);
        let before = last.take();
        let (before, now) = (before.as_ref(), last.insert(snapshot()));
        recorder::describe();
        counters.begin_round();
        let layer = std::slice::from_ref(&self.layer);
        recorder::set_gauge("sluice_in_progress", layer, now.in_progress as f64);
        counters.set("sluice_response_failures_total", layer, now.failures);
        counters.set("sluice_failed_reloads_total", layer, now.failed_reloads);
        counters.set("sluice_calls_without_rule_total", layer, now.calls_without_rule);
        let times_before = before.map(|before| &before.response_times);
        record("sluice_response_seconds", layer, &now.response_times, times_before);
        if let Some(store) = &now.store {
            recorder::set_gauge("sluice_store_down", layer, u8::from(store.down).into());
            counters.set("sluice_store_errors_total", layer, store.errors);
            recorder::set_gauge("sluice_store_backlog", layer, store.backlog as f64);
            recorder::set_gauge("sluice_store_instances", layer, store.instances as f64);
            recorder::set_gauge("sluice_store_owed", layer, store.owed as f64);
            counters.set("sluice_store_overloaded_total", layer, store.overloaded);
            counters.set("sluice_store_given_up_total", layer, store.given_up);
            let before = before.and_then(|before| Some(&before.store.as_ref()?.round_trips));
            record("sluice_store_seconds", layer, &store.round_trips, before);
        }
        let rules_before = before.iter().flat_map(|before| &before.rules);
        let mut before: HashMap<_, _> = rules_before.map(|rule| (&rule.name, rule)).collect();
        for rule in &now.rules {
            self.publish_rule(rule, before.remove(&rule.name), counters);
        }
        for removed in before.into_values() {
            let labels = self.labels(removed);
            set_rule_gauges(&labels, [0; 3]);
            if removed.adaptive_limit.is_some() {
                set_adaptive_gauges(&labels, 0, false, None);
            }
            if removed.gauge.is_some() {
                recorder::set_gauge("sluice_shed_share", &labels, 0.0);
            }
        }
    }

    fn labels(&self, rule: &RuleSnapshot) -> [Label; 2] {
        [("rule", rule.name.clone()), self.layer.clone()]
    }

    fn publish_rule(
        &self,
        rule: &RuleSnapshot,
        before: Option<&RuleSnapshot>,
        counters: &mut Counters,
    ) {
        let labels = self.labels(rule);
        let prefix = if rule.shadow { "shadow_" } else { "" };
        for (outcome, count) in [
            (Outcome::Pass, rule.passed),
            (Outcome::Delay, rule.delayed),
            (Outcome::Reject, rule.rejected),
        ] {
            let [name, layer] = labels.clone();
            let outcome = ("outcome", format!("{prefix}{outcome}"));
            counters.set("sluice_requests_total", &[name, outcome, layer], count);
        }
        counters.set("sluice_cancelled_total", &labels, rule.cancelled);
        counters.set("sluice_keys_forgotten_total", &labels, rule.keys_forgotten);
        counters.set("sluice_store_fallbacks_total", &labels, rule.store_fallbacks);
        counters.set("sluice_plans_ignored_total", &labels, rule.plans_ignored);
        counters.set("sluice_queue_drops_total", &labels, rule.queue_drops);
        if let Some(limit) = rule.adaptive_limit {
            set_adaptive_gauges(&labels, limit, rule.adaptive_enforced, rule.unloaded_latency);
        }
        set_rule_gauges(&labels, [rule.waiting, rule.keys, rule.open_breakers]);
        let before = before.filter(|before| before.shadow == rule.shadow);
        record("sluice_wait_seconds", &labels, &rule.waits, before.map(|rule| &rule.waits));
        if let Some(load) = &rule.gauge {
            let own = [("gauge", load.name.clone()), self.layer.clone()];
            recorder::set_gauge("sluice_load", &own, load.value);
            recorder::set_gauge("sluice_shed_share", &labels, rule.shed_share);
        }
    }
}

fn set_rule_gauges(labels: &[Label], values: [usize; 3]) {
    let names = ["sluice_waiting", "sluice_keys", "sluice_open_breakers"];
    for (name, value) in names.into_iter().zip(values) {
        recorder::set_gauge(name, labels, value as f64);
    }
}

fn set_adaptive_gauges(labels: &[Label], limit: u64, is_enforced: bool, latency: Option<Duration>) {
    recorder::set_gauge("sluice_adaptive_enforced", labels, f64::from(is_enforced));
    recorder::set_gauge("sluice_adaptive_limit", labels, limit as f64);
    recorder::set_gauge(
        "sluice_unloaded_latency_seconds",
        labels,
        latency.unwrap_or_default().as_secs_f64(),
    );
}

/// Records each bucket's new samples since `before` as that many copies of their mean, which keeps
/// the histogram's count and sum exact.
fn record(name: &'static str, labels: &[Label], now: &Timings, before: Option<&Timings>) {
    let before = before.map_or_else(Distribution::default, |timings| timings.0.clone());
    let mut samples = Vec::new();
    for ((count, sum), (old_count, old_sum)) in now.0.buckets.into_iter().zip(before.buckets) {
        if count > old_count {
            let gained = count - old_count;
            samples
                .push((sum.saturating_sub(old_sum) as f64 / 1e6 / gained as f64, gained as usize));
        }
    }
    recorder::record(name, labels, &samples);
}
