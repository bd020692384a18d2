//! From a [`Limit`] to an [`CheckedLimit`], or to the error that says why not.

use super::limit::{Family, Kind, Limit};
use super::plan::{Plan, PlanKind};
use super::rate::{MAX_COUNT, MAX_PERIOD, Period, Rate};
use crate::algorithm::bucket::Bucket;
use crate::algorithm::checked::CheckedLimit;
use crate::algorithm::shed::Shedding;
use crate::algorithm::slots::Slots;
use crate::algorithm::warm_up::WarmUp;
use crate::algorithm::window::{Shape, Window};
use crate::error::{Error, ensure};
use crate::time::nanos;

const MAX_LOG: u64 = 100_000;
const MAX_CELLS: u32 = 1_000;

impl Limit {
    pub(crate) fn checked(&self) -> Result<CheckedLimit, Error> {
        self.check_settings_apply()?;
        match self.kind {
            Kind::Rated(family, rate) => self.rated(family, rate, self.burst),
            Kind::Concurrency(slots) => concurrency(slots),
            Kind::Breaker(ref breaker) => breaker.checked().map(CheckedLimit::from),
            Kind::Shed { from, to, .. } => ramp(from, to).map(CheckedLimit::from),
        }
    }

    /// This limit with a plan's numbers; `None` if the plan is unlimited.
    pub(crate) fn under(&self, plan: &Plan) -> Result<Option<CheckedLimit>, Error> {
        let takes_burst = matches!(plan.kind, PlanKind::Rate(_)) && self.is(Family::TokenBucket);
        ensure(plan.burst.is_none() || takes_burst, "burst", "needs a token bucket and a rate")?;
        match (&self.kind, &plan.kind) {
            (_, PlanKind::Unlimited) => Ok(None),
            (Kind::Concurrency(_), PlanKind::Concurrency(slots)) => concurrency(*slots).map(Some),
            (Kind::Rated(family, own), PlanKind::Rate(rate)) if own.period == rate.period => {
                self.rated(*family, *rate, plan.burst).map(Some)
            }
            (Kind::Rated(_, own), PlanKind::Rate(rate)) => Err(Error::expected(
                "rate",
                rate,
                format_args!("the same period as the rule's {own}"),
            )),
            (Kind::Rated(..), _) => Err(Error::new("expected a `rate`, or unlimited")),
            (Kind::Concurrency(_), _) => Err(Error::new("expected a `concurrency`, or unlimited")),
            _ => Err(Error::new("expected unlimited: shedding and breakers take no other plan")),
        }
    }

    fn is(&self, family: Family) -> bool {
        matches!(self.kind, Kind::Rated(own, _) if own == family)
    }

    fn check_settings_apply(&self) -> Result<(), Error> {
        for (setting, is_set) in [
            ("burst", self.burst.is_some()),
            ("initial", self.initial.is_some()),
            ("pay_later", self.pay_later),
            ("warm_up", self.warm_up.is_some()),
        ] {
            ensure(!is_set || self.is(Family::TokenBucket), setting, "needs a token bucket")?;
        }
        ensure(!self.aligned || self.is(Family::FixedWindow), "aligned", "needs a fixed window")?;
        ensure(
            self.cells.is_none() || self.is(Family::SlidingWindow),
            "cells",
            "needs a sliding window",
        )?;
        if let (Some(initial), Kind::Rated(_, rate)) = (self.initial, &self.kind) {
            let burst = burst_or_default(self.burst, *rate);
            if initial > burst {
                return Err(Error::expected(
                    "initial",
                    initial,
                    format_args!("at most the burst, which is {burst}"),
                ));
            }
        }
        Ok(())
    }

    fn rated(&self, family: Family, rate: Rate, burst: Option<u64>) -> Result<CheckedLimit, Error> {
        let (count, period) = rate.checked()?;
        if rate.period == Period::Month && family != Family::FixedWindow {
            return Err(Error::expected(
                "rate",
                rate,
                "a period of fixed length, such as 30d: only a fixed window follows the calendar",
            ));
        }
        let shape = match (family, self.warm_up) {
            (Family::TokenBucket, Some(time)) => {
                ensure(burst.is_none(), "burst", "does not go with `warm_up`")?;
                ensure(self.initial.is_none(), "initial", "does not go with `warm_up`")?;
                if !(1..=MAX_PERIOD).contains(&nanos(time)) {
                    return Err(Error::expected(
                        "warm_up",
                        time,
                        "a time above 0 and of at most 10 years",
                    ));
                }
                return Ok(WarmUp { count, period, warm_up: nanos(time) }.into());
            }
            (Family::TokenBucket, None) => {
                let burst = burst_or_default(burst, rate);
                if !(1..=MAX_COUNT).contains(&burst) {
                    return Err(Error::expected(
                        "burst",
                        burst,
                        "1 to 2^53 (a rate of 0 refuses everything)",
                    ));
                }
                let mut bucket = Bucket::new(count, period, burst, self.pay_later);
                bucket.initial = self.initial.unwrap_or(u64::MAX);
                return Ok(bucket.into());
            }
            (Family::LeakyBucket, _) => {
                return Ok(Bucket::new(count, period, 0, true).into());
            }
            (Family::FixedWindow, _) if rate.period == Period::Month => Shape::CalendarMonth,
            (Family::FixedWindow, _) if self.aligned => Shape::Aligned,
            (Family::FixedWindow, _) => Shape::FromFirstRequest,
            (Family::SlidingWindow, _) => match self.cells.unwrap_or(10) {
                cells @ 1..=MAX_CELLS => Shape::Cells(cells),
                cells => {
                    return Err(Error::expected("cells", cells, format_args!("1 to {MAX_CELLS}")));
                }
            },
            (Family::SlidingLog, _) if count <= MAX_LOG => Shape::Log,
            (Family::SlidingLog, _) => {
                return Err(Error::expected(
                    "rate",
                    rate,
                    format_args!(
                        "a count of at most {MAX_LOG} in a sliding log; a sliding window takes any"
                    ),
                ));
            }
        };
        if !rate.count.is_whole() {
            return Err(Error::expected(
                "rate",
                rate,
                "a whole count in a window, such as 1/5s for 0.2/s",
            ));
        }
        Ok(Window { count, period, shape }.into())
    }
}

fn burst_or_default(burst: Option<u64>, rate: Rate) -> u64 {
    burst.unwrap_or(rate.count.floor().max(1))
}

fn concurrency(slots: u64) -> Result<CheckedLimit, Error> {
    if slots > u32::MAX.into() {
        return Err(Error::expected("concurrency", slots, "less than 2^32"));
    }
    Ok(Slots { count: slots }.into())
}

fn ramp(from: f64, to: f64) -> Result<Shedding, Error> {
    if !to.is_finite() {
        Err(Error::expected("to", to, "a finite number"))
    } else if (0.0..to).contains(&from) {
        Ok(Shedding { from, to })
    } else {
        let expected = format_args!("a number below `to`, which is {to}, and not negative");
        Err(Error::expected("from", format_args!("{from}"), expected))
    }
}
