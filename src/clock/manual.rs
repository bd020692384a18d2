use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use crate::sync::lock;
use crate::time::{Nanos, nanos, since_epoch};

/// A clock that moves only when told to. Clones share one time, and waiting on it needs no runtime.
///
/// The default starts at the Unix epoch.
#[derive(Clone, Debug, Default)]
pub struct ManualClock(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    now: AtomicU64,
    /// The date less `now`, which wraps if the date has been set back.
    date_offset: AtomicU64,
    next_sleeper: AtomicU64,
    sleepers: Mutex<BTreeMap<(Nanos, u64), Waker>>,
}

impl ManualClock {
    /// A clock that stands at the Unix epoch.
    pub fn new() -> Self {
        Self::default()
    }

    /// A clock that stands at `time`, for aligned and monthly windows.
    pub fn starting_at(time: SystemTime) -> Self {
        let clock = Self::new();
        clock.advance_to(since_epoch(time));
        clock
    }

    /// Moves the time forward and wakes the requests whose turn has come.
    pub fn advance(&self, by: Duration) {
        self.move_time(|now| now.saturating_add(nanos(by)));
    }

    /// Sets the date, as an operator or NTP might, while no time passes. Aligned windows follow the
    /// date. Waits, blocks and all other limits do not.
    pub fn set_date(&self, date: SystemTime) {
        self.0.date_offset.store(since_epoch(date).wrapping_sub(self.now()), Ordering::Release);
    }

    pub(super) fn date(&self) -> Nanos {
        self.now().wrapping_add(self.0.date_offset.load(Ordering::Acquire))
    }

    pub(crate) fn advance_to(&self, time: Nanos) {
        self.move_time(|now| now.max(time));
    }

    fn move_time(&self, to: impl FnOnce(Nanos) -> Nanos) {
        let mut due = Vec::new();
        let mut sleepers = lock(&self.0.sleepers);
        let now = to(self.now());
        self.0.now.store(now, Ordering::Release);
        while let Some(sleeper) = sleepers.first_entry().filter(|first| first.key().0 <= now) {
            due.push(sleeper.remove());
        }
        drop(sleepers);
        due.into_iter().for_each(Waker::wake);
    }

    pub(crate) fn now(&self) -> Nanos {
        self.0.now.load(Ordering::Acquire)
    }

    #[cfg(feature = "cli")]
    pub(crate) fn next_wake(&self) -> Option<Nanos> {
        lock(&self.0.sleepers).first_key_value().map(|((at, _), _)| *at)
    }

    pub(super) fn sleep_until(&self, at: Nanos) -> impl Future<Output = ()> {
        Sleep { clock: self, place: (at, self.0.next_sleeper.fetch_add(1, Ordering::Relaxed)) }
    }
}

struct Sleep<'a> {
    clock: &'a ManualClock,
    place: (Nanos, u64),
}

impl Future for Sleep<'_> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut sleepers = lock(&self.clock.0.sleepers);
        if self.clock.now() >= self.place.0 {
            return Poll::Ready(());
        }
        sleepers.insert(self.place, cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep<'_> {
    fn drop(&mut self) {
        lock(&self.clock.0.sleepers).remove(&self.place);
    }
}
