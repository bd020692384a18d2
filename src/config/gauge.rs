use std::fmt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::sync::{Once, lock};
use crate::time::{Nanos, SECOND, nanos};

/// A measure of load that the app feeds and [`Limit::shed`](crate::Limit::shed) reads: a queue's
/// depth, CPU use. Clones share one value.
///
/// Feed it regularly, also when the value has not changed. A gauge that is no longer fed is ignored,
/// so that a crashed feeder cannot keep a service shut.
#[derive(Clone)]
pub struct Gauge(Arc<Shared>);

struct Shared {
    name: String,
    state: Mutex<State>,
    bad_value: Once,
}

struct State {
    value: f64,
    stale_after: Nanos,
    subscribers: Vec<Weak<dyn Subscriber>>,
}

/// A subscriber to a gauge. `on_reading` is called with the current reading, and then at each [`Gauge::set`].
pub(crate) trait Subscriber: Send + Sync {
    fn on_reading(&self, value: f64, fresh_for: Nanos);
}

impl Gauge {
    /// A gauge that reads 0. Policy files and metrics know it by `name`.
    pub fn new(name: impl Into<String>) -> Self {
        let state =
            Mutex::new(State { value: 0.0, stale_after: 30 * SECOND, subscribers: Vec::new() });
        Self(Arc::new(Shared { name: name.into(), state, bad_value: Once::default() }))
    }

    /// How long after a feeding the gauge is ignored, in all its clones. Default: 30 s.
    #[must_use]
    pub fn stale_after(self, time: Duration) -> Self {
        lock(&self.0.state).stale_after = nanos(time);
        self
    }

    /// Feeds a reading, and wakes the callers it makes room for. NaN and negative numbers are
    /// ignored, with one warning.
    pub fn set(&self, value: f64) {
        if value.is_nan() || value < 0.0 {
            if self.0.bad_value.is_first() {
                tracing::warn!(gauge = ?self.0.name, value, "ignoring a gauge reading that is NaN or negative");
            }
            return;
        }
        let mut state = lock(&self.0.state);
        state.value = value;
        for subscriber in state.subscribers.iter().filter_map(Weak::upgrade) {
            subscriber.on_reading(value, state.stale_after);
        }
    }

    /// The last reading.
    pub fn value(&self) -> f64 {
        lock(&self.0.state).value
    }

    /// The name it was given.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn subscribe(&self, subscriber: &Arc<impl Subscriber + 'static>) {
        let mut state = lock(&self.0.state);
        subscriber.on_reading(state.value, state.stale_after);
        state.subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        state.subscribers.push(Arc::downgrade(subscriber) as Weak<dyn Subscriber>);
    }
}

impl fmt::Debug for Gauge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gauge").field("name", &self.name()).field("value", &self.value()).finish()
    }
}
