//! Limits as users write them.

use std::time::Duration;

use super::adaptive::Adaptive;
use super::breaker::Breaker;
use super::gauge::Gauge;
use super::rate::Rate;
use crate::algorithm::Anchor;

/// An algorithm and its numbers. The [guide](crate::guide::algorithms) helps to choose.
///
/// A setting that does not suit the algorithm is an error from `build`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Limit {
    pub(super) kind: Kind,
    pub(super) burst: Option<u64>,
    pub(super) initial: Option<u64>,
    pub(super) pay_later: bool,
    pub(super) warm_up: Option<Duration>,
    pub(super) aligned: bool,
    pub(super) anchor: Option<Anchor>,
    pub(super) cells: Option<u32>,
}

#[derive(Clone, Debug)]
pub(super) enum Kind {
    Rated(Family, Rate),
    Concurrency(u64),
    Adaptive(Adaptive),
    Shed { gauge: Gauge, from: f64, to: f64 },
    Breaker(Breaker),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    TokenBucket,
    LeakyBucket,
    FixedWindow,
    SlidingWindow,
    SlidingLog,
}

impl Limit {
    /// Holds up to [`burst`](Self::burst) tokens, gains them continuously, and starts full.
    pub fn token_bucket(rate: Rate) -> Self {
        Self::of(Kind::Rated(Family::TokenBucket, rate))
    }

    /// An even pace with no burst: a request starts when the one before it has drained.
    ///
    /// A waiter that wakes more than 10 ms late, and more than a twentieth of the interval, takes a new turn.
    /// A refund gives back no time that has drained.
    pub fn leaky_bucket(rate: Rate) -> Self {
        Self::of(Kind::Rated(Family::LeakyBucket, rate))
    }

    /// The rate's count per window. A window opens at the key's first request, unless it is
    /// [`aligned`](Self::aligned) or is counted in months.
    pub fn fixed_window(rate: Rate) -> Self {
        Self::of(Kind::Rated(Family::FixedWindow, rate))
    }

    /// Never more than the count in any span of one period, in constant memory. It may refuse for
    /// up to one of its [`cells`](Self::cells) too long.
    pub fn sliding_window(rate: Rate) -> Self {
        Self::of(Kind::Rated(Family::SlidingWindow, rate))
    }

    /// Exactly the count in any span of one period, at 16 bytes per request in that span. The count
    /// is at most 100,000, and 10,000 in a shared store.
    pub fn sliding_log(rate: Rate) -> Self {
        Self::of(Kind::Rated(Family::SlidingLog, rate))
    }

    /// At most `slots` requests in progress, each until its response body ends or is dropped.
    pub fn concurrency(slots: u64) -> Self {
        Self::of(Kind::Concurrency(slots))
    }

    /// Slots, for each key, whose number follows what the service behind can take once that shows a
    /// queue or loses calls. A slot is held until the response's first frame. It is kept in memory and
    /// refuses with 503. The [guide](crate::guide::overload) says how it decides.
    pub fn adaptive(bounds: Adaptive) -> Self {
        Self::of(Kind::Adaptive(bounds))
    }

    /// Admits everything while `gauge` is at most `from`, nothing from `to` up, and an evenly spread
    /// falling share between.
    pub fn shed(gauge: &Gauge, from: impl Into<f64>, to: impl Into<f64>) -> Self {
        Self::of(Kind::Shed { gauge: gauge.clone(), from: from.into(), to: to.into() })
    }

    /// Refuses for a while once too many calls have failed.
    pub fn breaker(settings: Breaker) -> Self {
        Self::of(Kind::Breaker(settings))
    }

    fn of(kind: Kind) -> Self {
        let (burst, initial, pay_later, warm_up, aligned, anchor, cells) = Default::default();
        Self { kind, burst, initial, pay_later, warm_up, aligned, anchor, cells }
    }

    /// The most tokens a token bucket holds. Default: the rate's count, at least 1.
    pub fn burst(mut self, tokens: u64) -> Self {
        self.burst = Some(tokens);
        self
    }

    /// Every key's token bucket counts as having held this many tokens when the limit was made, so
    /// that a restart grants no burst. In memory only. Default: full.
    pub fn initial(mut self, tokens: u64) -> Self {
        self.initial = Some(tokens);
        self
    }

    /// A request waits only for the debt of those before it, and the next one waits for its cost, so
    /// any cost fits the token bucket. Default: off.
    pub fn pay_later(mut self, pay_later: bool) -> Self {
        self.pay_later = pay_later;
        self
    }

    /// Makes a token bucket pay later and start at a third of its rate, reaching the full rate after
    /// `time` of steady use. Idleness cools it again. Takes no burst. Default: off.
    pub fn warm_up(mut self, time: Duration) -> Self {
        self.warm_up = Some(time);
        self
    }

    /// Opens fixed windows by the calendar in UTC: a day at midnight, a week on Monday, a year on
    /// 1 January. Default: off, but months are always aligned.
    pub fn aligned(mut self, aligned: bool) -> Self {
        self.aligned = aligned;
        self
    }

    /// Opens fixed windows at `anchor`, and at every whole period before and after it. A
    /// [plan](crate::Plan::anchor) can give each customer another. Default: none.
    pub fn anchor(mut self, anchor: Anchor) -> Self {
        self.anchor = Some(anchor);
        self
    }

    /// How many parts a sliding window counts in, at 16 bytes each: 1 to 1,000. Default: 10.
    pub fn cells(mut self, cells: u32) -> Self {
        self.cells = Some(cells);
        self
    }

    pub(crate) fn gauge(&self) -> Option<&Gauge> {
        if let Kind::Shed { gauge, .. } = &self.kind { Some(gauge) } else { None }
    }

    #[cfg(feature = "cli")]
    pub(crate) fn rate(&self) -> Option<Rate> {
        if let Kind::Rated(_, rate) = self.kind { Some(rate) } else { None }
    }
}
