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
    readers: Vec<Weak<dyn Reader>>,
}

/// A subscriber to a gauge. `fed` is called with the current reading, and then at each [`Gauge::set`].
pub(crate) trait Reader: Send + Sync {
    fn fed(&self, value: f64, fresh_for: Nanos);
}

impl Gauge {
    /// A gauge that reads 0. Policy files and metrics know it by `name`.
    pub fn new(name: impl Into<String>) -> Self {
        let state = Mutex::new(State { value: 0.0, stale_after: 30 * SECOND, readers: Vec::new() });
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
        for reader in state.readers.iter().filter_map(Weak::upgrade) {
            reader.fed(value, state.stale_after);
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

    pub(crate) fn add_reader(&self, reader: &Arc<impl Reader + 'static>) {
        let mut state = lock(&self.0.state);
        reader.fed(state.value, state.stale_after);
        state.readers.retain(|reader| reader.strong_count() > 0);
        state.readers.push(Arc::downgrade(reader) as Weak<dyn Reader>);
    }
}

impl fmt::Debug for Gauge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gauge").field("name", &self.name()).field("value", &self.value()).finish()
    }
}
