//! Histograms of lengths of time.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::time::Nanos;

/// Upper bounds in microseconds, with Prometheus's default buckets among them.
#[rustfmt::skip]
const BOUNDS: [u64; 19] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000, 30_000_000, 60_000_000, 300_000_000,
];

/// Lengths of time, counted without a lock in fixed memory.
#[derive(Debug, Default)]
pub(crate) struct Histogram {
    /// A count and a sum for each bucket. Sums are in microseconds, because busy servers would overflow
    /// nanoseconds in weeks. The buckets are allocated at the first `record`, since most rules never wait.
    buckets: OnceLock<Box<[(AtomicU64, AtomicU64); BOUNDS.len() + 1]>>,
    longest: AtomicU64,
}

/// A histogram at one moment.
#[derive(Clone, Debug, Default)]
pub(crate) struct Distribution {
    pub buckets: [(u64, u64); BOUNDS.len() + 1],
    pub longest: Nanos,
}

impl Histogram {
    pub(crate) fn record(&self, time: Nanos) {
        let micros = time.saturating_add(500) / 1_000;
        let buckets = self.buckets.get_or_init(Box::default);
        let (count, sum) = &buckets[BOUNDS.iter().take_while(|bound| **bound < micros).count()];
        sum.fetch_add(micros, Relaxed);
        count.fetch_add(1, Relaxed);
        if time > self.longest.load(Relaxed) {
            self.longest.fetch_max(time, Relaxed);
        }
    }
}

impl Distribution {
    pub(crate) fn of<'a>(parts: impl IntoIterator<Item = &'a Histogram>) -> Self {
        let mut whole = Self::default();
        for part in parts {
            let Some(buckets) = part.buckets.get() else { continue };
            for ((count, sum), (part_count, part_sum)) in
                whole.buckets.iter_mut().zip(buckets.iter())
            {
                *count += part_count.load(Relaxed);
                *sum = sum.saturating_add(part_sum.load(Relaxed));
            }
            whole.longest = whole.longest.max(part.longest.load(Relaxed));
        }
        whole
    }
}

/// A summary of lengths of time.
#[derive(Clone, Debug, Default)]
pub struct Timings(pub(crate) Distribution);

impl Timings {
    /// The number of measurements.
    pub fn count(&self) -> u64 {
        self.0.buckets.iter().map(|(count, _)| count).sum()
    }

    /// The mean time, to the microsecond; zero if none was measured.
    pub fn mean(&self) -> Duration {
        let sum = self.0.buckets.iter().fold(0, |all: u64, (_, sum)| all.saturating_add(*sum));
        Duration::from_micros(sum / self.count().max(1))
    }

    /// The longest time that was measured.
    pub fn longest(&self) -> Duration {
        Duration::from_nanos(self.0.longest)
    }
}
