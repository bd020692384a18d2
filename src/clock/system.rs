//! The system's steady time, read from the CPU's counter where that is safe.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};
use std::time::{Instant, SystemTime};

use crate::sync::lock;
use crate::time::{Nanos, SECOND, nanos, since_epoch};

/// A reading that is not within this much after its thread's last one is checked against `Instant`.
const MAX_UNCHECKED_STEP: Nanos = SECOND;

/// Monotonic time, set to the date when the process first asked for it.
#[derive(Debug)]
pub(super) struct Monotonic {
    /// The counter, and the nanoseconds in 2^32 of its ticks. `None` if it cannot be trusted.
    cpu: Option<(quanta::Clock, u64)>,
    /// From the counter's time to ours.
    offset: AtomicU64,
    started: Instant,
    /// The time since `started`, and our time, when they were last compared.
    checked: Mutex<(Nanos, Nanos)>,
}

impl Monotonic {
    pub(super) fn get() -> &'static Self {
        static CLOCK: LazyLock<Monotonic> = LazyLock::new(|| {
            let cpu = os_relies_on_cpu_counter().then(quanta::Clock::new);
            let cpu = cpu.map(|clock| (clock.clone(), clock.delta_as_nanos(0, 1 << 32)));
            let (started, date) = (Instant::now(), since_epoch(SystemTime::now()));
            let clock = Monotonic { cpu, offset: 0.into(), started, checked: (0, date).into() };
            clock.offset.store(date.wrapping_sub(clock.counter()), Relaxed);
            clock
        });
        &CLOCK
    }

    #[inline]
    pub(super) fn now(&self) -> Nanos {
        self.time_of(|| self.counter(), || nanos(self.started.elapsed()))
    }

    #[inline]
    fn counter(&self) -> Nanos {
        match &self.cpu {
            Some((clock, scale)) => ((u128::from(clock.raw()) * u128::from(*scale)) >> 32) as u64,
            None => nanos(self.started.elapsed()),
        }
    }

    /// Never goes back on one thread.
    #[inline(always)]
    fn time_of(&self, counter: impl Fn() -> Nanos, uptime: impl Fn() -> Nanos) -> Nanos {
        thread_local!(static LATEST: Cell<Nanos> = const { Cell::new(0) });
        let mut now = counter().wrapping_add(self.offset.load(Relaxed));
        if now.wrapping_sub(LATEST.get()) > MAX_UNCHECKED_STEP {
            now = self.checked_time(&counter, &uptime).max(LATEST.get());
        }
        LATEST.with(|latest| latest.set(now));
        now
    }

    /// Some CPUs restart their counter after a suspend. Time then goes on from where `Instant` puts it.
    #[cold]
    fn checked_time(&self, counter: &dyn Fn() -> Nanos, uptime: &dyn Fn() -> Nanos) -> Nanos {
        let mut checked = lock(&self.checked);
        let (uptime, counter) = (uptime(), counter());
        let expected = checked.1 + uptime.saturating_sub(checked.0);
        let mut now = counter.wrapping_add(self.offset.load(Relaxed));
        if expected.wrapping_sub(now).cast_signed() > MAX_UNCHECKED_STEP.cast_signed() {
            self.offset.store(expected.wrapping_sub(counter), Relaxed);
            now = expected;
        }
        *checked = (uptime, now);
        now
    }
}

/// The counter is faster than `Instant`, but on some machines it differs between cores. Linux tests
/// for that before it adopts the counter, so we follow its choice.
fn os_relies_on_cpu_counter() -> bool {
    std::fs::read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource")
        .is_ok_and(|source| matches!(source.trim(), "tsc" | "arch_sys_counter"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::HOUR;

    /// The times of these readings of the counter and the uptime, on a thread of their own.
    fn times<const N: usize>(clock: &Monotonic, readings: [(Nanos, Nanos); N]) -> [Nanos; N] {
        let read = || readings.map(|(counter, uptime)| clock.time_of(|| counter, || uptime));
        std::thread::scope(|scope| scope.spawn(read).join().unwrap())
    }

    fn clock() -> Monotonic {
        Monotonic { cpu: None, offset: 0.into(), started: Instant::now(), checked: (0, 0).into() }
    }

    #[test]
    fn a_small_step_back_counts_as_no_time_passing() {
        assert_eq!(times(&clock(), [(10, 10), (50, 50), (20, 55), (60, 60)]), [10, 50, 50, 60]);
    }

    #[test]
    fn time_runs_on_after_the_counter_has_restarted() {
        let readings = [(HOUR, HOUR), (5, HOUR + 20), (15, HOUR + 30)];
        assert_eq!(times(&clock(), readings), [HOUR, HOUR + 20, HOUR + 30]);
    }

    #[test]
    fn a_new_thread_notices_the_restart_too() {
        let clock = clock();
        assert_eq!(times(&clock, [(HOUR, HOUR)]), [HOUR]);
        assert_eq!(times(&clock, [(2 * SECOND, HOUR + 20)]), [HOUR + 20]);
    }
}
