use std::cell::Cell;
use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

use crate::time::{Nanos, nanos, since_epoch};

/// Monotonic time, set to the date when the process first asked for it.
#[derive(Debug)]
pub(super) struct Monotonic {
    counter: Counter,
    /// From the counter's time to the date.
    offset: Nanos,
}

#[derive(Debug)]
enum Counter {
    /// `scale` is the nanoseconds in 2^32 of its ticks.
    Cpu {
        clock: quanta::Clock,
        scale: u64,
    },
    Os {
        started: Instant,
    },
}

impl Monotonic {
    pub(super) fn get() -> &'static Self {
        static CLOCK: LazyLock<Monotonic> = LazyLock::new(|| {
            let counter = if os_relies_on_cpu_counter() {
                let clock = quanta::Clock::new();
                Counter::Cpu { scale: clock.delta_as_nanos(0, 1 << 32), clock }
            } else {
                Counter::Os { started: Instant::now() }
            };
            let offset = since_epoch(SystemTime::now()).wrapping_sub(counter.read());
            Monotonic { counter, offset }
        });
        &CLOCK
    }

    #[inline]
    pub(super) fn now(&self) -> Nanos {
        self.counter.read().wrapping_add(self.offset)
    }
}

impl Counter {
    #[inline]
    fn read(&self) -> Nanos {
        match self {
            Self::Cpu { clock, scale } => {
                never_backwards(((u128::from(clock.raw()) * u128::from(*scale)) >> 32) as u64)
            }
            Self::Os { started } => nanos(started.elapsed()),
        }
    }
}

/// The counter is faster than `Instant`, but on some machines it differs between cores. Linux tests
/// for that before it adopts the counter, so we follow its choice.
fn os_relies_on_cpu_counter() -> bool {
    std::fs::read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource")
        .is_ok_and(|source| matches!(source.trim(), "tsc" | "arch_sys_counter"))
}

#[inline]
fn never_backwards(reading: Nanos) -> Nanos {
    thread_local!(static LATEST: Cell<Nanos> = const { Cell::new(0) });
    LATEST.with(|latest| {
        latest.set(latest.get().max(reading));
        latest.get()
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_step_back_counts_as_no_time_passing() {
        let readings = std::thread::spawn(|| [10, 50, 20, 60].map(super::never_backwards));
        assert_eq!(readings.join().unwrap(), [10, 50, 50, 60]);
    }
}
