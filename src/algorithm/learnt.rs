//! What an adaptive limit tells its rule's snapshot and the log.

use std::fmt;
use std::time::Duration;

use crate::time::Nanos;

/// What a key adds to its rule's snapshot. Each field is 0 for a key of any other kind of limit.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Learnt {
    pub slots: u64,
    /// The unloaded latency, or 0 until it has been measured.
    pub latency: Nanos,
    /// When enforcement ends unless the limit delays or refuses more requests. 0 if it is not being enforced.
    pub enforced_until: Nanos,
}

/// Why a limit is being enforced. Latencies are in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Evidence {
    /// The user's `initial` limit has delayed or refused a request.
    Initial,
    Queue {
        from: f64,
        to: f64,
        in_flight: u64,
    },
    Losses {
        share: f64,
        in_flight: u64,
    },
    /// A sudden overload has come back.
    Relapse {
        in_flight: u64,
    },
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |nanos: f64| Duration::from_nanos(nanos as u64);
        match *self {
            Self::Initial => f.write_str("all of its `initial` slots are in use"),
            Self::Queue { from, to, in_flight } => {
                let (from, to) = (time(from), time(to));
                write!(
                    f,
                    "latency rose from {from:.1?} to {to:.1?} with {in_flight} calls in flight, and goodput did not rise"
                )
            }
            Self::Losses { share, in_flight } => {
                let percent = 100.0 * share;
                write!(
                    f,
                    "{percent:.0}% of calls timed out or were turned away, with {in_flight} in flight"
                )
            }
            Self::Relapse { in_flight } => {
                write!(
                    f,
                    "{in_flight} calls are in flight, which made a long queue in the last overload"
                )
            }
        }
    }
}
