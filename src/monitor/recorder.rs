//! The few calls that reach the `metrics` crate.
//!
//! Each version of that crate has a recorder of its own, and an exporter sees only its version's. So
//! every call here goes to each version that a feature has turned on.

pub(super) type Label = (&'static str, String);

/// Runs the statements once for each version, with `$metrics` as the name of that crate.
macro_rules! for_each_version {
    ($metrics:ident => $($statements:tt)*) => {
        #[cfg(feature = "metrics")]
        {
            use ::metrics as $metrics;
            $($statements)*
        }
        #[cfg(feature = "metrics-0-24")]
        {
            use ::metrics_0_24 as $metrics;
            $($statements)*
        }
    };
}

pub(super) fn set_counter(name: &'static str, labels: &[Label], total: u64) {
    for_each_version!(metrics => metrics::counter!(name, labels).absolute(total););
}

pub(super) fn set_gauge(name: &'static str, labels: &[Label], value: f64) {
    for_each_version!(metrics => metrics::gauge!(name, labels).set(value););
}

/// Records `samples` in a histogram. Each is a time in seconds, and how often it occurred.
pub(super) fn record(name: &'static str, labels: &[Label], samples: &[(f64, usize)]) {
    for_each_version!(metrics =>
        let histogram = metrics::histogram!(name, labels);
        samples.iter().for_each(|(seconds, times)| histogram.record_many(*seconds, *times));
    );
}

pub(super) fn describe() {
    for_each_version!(metrics =>
        COUNTERS.iter().for_each(|(name, help)| metrics::describe_counter!(*name, *help));
        GAUGES.iter().for_each(|(name, help)| metrics::describe_gauge!(*name, *help));
        for (name, help) in HISTOGRAMS {
            metrics::describe_histogram!(*name, metrics::Unit::Seconds, *help);
        }
    );
}

const COUNTERS: &[(&str, &str)] = &[
    ("sluice_requests_total", "Requests by rule and outcome."),
    ("sluice_cancelled_total", "Requests dropped while they waited."),
    ("sluice_keys_forgotten_total", "Keys still in use, forgotten at max_keys."),
    ("sluice_plans_ignored_total", "Plans that were unknown or did not suit."),
    ("sluice_store_fallbacks_total", "Decisions made by on_store_error."),
    ("sluice_response_failures_total", "Failures of the inner service."),
    ("sluice_failed_reloads_total", "New policies that were refused."),
    ("sluice_calls_without_rule_total", "Calls of a removed rule's limiter."),
    ("sluice_store_errors_total", "Round trips to the store that failed."),
    ("sluice_store_overloaded_total", "Calls that the queue to the store shed."),
    ("sluice_store_given_up_total", "Updates that may not have reached the store."),
    ("sluice_queue_drops_total", "Waiters whose place went to another request."),
];

const GAUGES: &[(&str, &str)] = &[
    ("sluice_store_backlog", "Calls queued for the store now."),
    ("sluice_store_instances", "Instances that are taken to share the limits."),
    ("sluice_store_owed", "Charges, releases and refunds yet to reach the store."),
    ("sluice_adaptive_limit", "An adaptive rule's slots, over all its keys."),
    ("sluice_adaptive_enforced", "1 while an adaptive limit is being enforced."),
    ("sluice_unloaded_latency_seconds", "An adaptive rule's learnt latency, or 0."),
    ("sluice_waiting", "Requests waiting now."),
    ("sluice_keys", "Keys held in memory."),
    ("sluice_open_breakers", "Keys whose breaker is open or probing."),
    ("sluice_load", "The last reading of a gauge that a rule sheds on."),
    ("sluice_shed_share", "The share of requests that a rule sheds now."),
    ("sluice_in_progress", "Requests in the inner service."),
    ("sluice_store_down", "1 while a server of the store is treated as down."),
];

const HISTOGRAMS: &[(&str, &str)] = &[
    ("sluice_wait_seconds", "Waits of delayed requests."),
    ("sluice_response_seconds", "Time until a response begins."),
    ("sluice_store_seconds", "Round trips to the store."),
];
