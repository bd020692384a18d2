//! Validating a [`Limit`] into a [`CheckedLimit`].

use super::limit::{Family, Kind, Limit};
use super::plan::{Plan, PlanKind};
use super::rate::{MAX_COUNT, Period, Rate, checked_time};
use crate::algorithm::{Bucket, CheckedLimit, Shape, Shedding, Slots, WarmUp, Window};
use crate::error::{Error, ensure, require};

impl Limit {
    pub(crate) fn checked(&self) -> Result<CheckedLimit, Error> {
        self.check_settings_apply()?;
        match self.kind {
            Kind::Rated(family, rate) => self.rated(family, rate, self.burst),
            Kind::Concurrency(slots) => concurrency(slots),
            Kind::Adaptive(ref bounds) => bounds.checked().map(CheckedLimit::from),
            Kind::Breaker(ref breaker) => breaker.checked().map(CheckedLimit::from),
            Kind::Shed { from, to, .. } => shedding(from, to),
        }
    }

    /// This limit with a plan's numbers; `None` if the plan is unlimited. A plan that was made
    /// `for_this_rule` may give a bucket any period.
    pub(crate) fn with_plan(
        &self,
        plan: &Plan,
        for_this_rule: bool,
    ) -> Result<Option<CheckedLimit>, Error> {
        let takes_burst = self.is(Family::TokenBucket) && plan.kind != PlanKind::Unlimited;
        ensure(plan.burst.is_none() || takes_burst, "burst", "needs a token bucket and a rate")?;
        match (&self.kind, &plan.kind) {
            (_, PlanKind::Unlimited) => Ok(None),
            (Kind::Rated(family, rate), PlanKind::Own) => {
                self.rated(*family, *rate, plan.burst.or(self.burst)).map(Some)
            }
            (_, PlanKind::Own) => self.checked().map(Some),
            (Kind::Concurrency(_), PlanKind::Concurrency(slots)) => concurrency(*slots).map(Some),
            (Kind::Rated(family, own), PlanKind::Rate(rate)) => {
                let is_bucket = self.is(Family::TokenBucket) || self.is(Family::LeakyBucket);
                let suits = own.period == rate.period || (for_this_rule && is_bucket);
                require(suits, "rate", rate, format_args!("the same period as the rule's {own}"))?;
                self.rated(*family, *rate, plan.burst).map(Some)
            }
            (Kind::Rated(..), _) => Err(Error::new("expected a `rate`, or unlimited")),
            (Kind::Concurrency(_), _) => Err(Error::new("expected a `concurrency`, or unlimited")),
            _ => Err(Error::new(
                "expected unlimited: shedding, breakers and adaptive limits take no numbers",
            )),
        }
    }

    /// The limit of one of the rule's named plans.
    pub(super) fn with_named_plan(&self, plan: &Plan) -> Result<Option<CheckedLimit>, Error> {
        ensure(plan.anchor.is_none() || self.takes_anchor(), "anchor", "needs a fixed window")?;
        Self { anchor: plan.anchor.or(self.anchor), ..self.clone() }.with_plan(plan, false)
    }

    pub(super) fn takes_anchor(&self) -> bool {
        self.is(Family::FixedWindow)
    }

    pub(super) fn is(&self, family: Family) -> bool {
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
        ensure(self.anchor.is_none() || self.takes_anchor(), "anchor", "needs a fixed window")?;
        let is_sliding = self.is(Family::SlidingWindow);
        ensure(self.cells.is_none() || is_sliding, "cells", "needs a sliding window")?;
        if let (Some(initial), Kind::Rated(_, rate)) = (self.initial, &self.kind) {
            let burst = burst_or_default(self.burst, *rate);
            let expected = format!("at most the burst, which is {burst}");
            require(initial <= burst, "initial", initial, expected)?;
        }
        Ok(())
    }

    fn rated(&self, family: Family, rate: Rate, burst: Option<u64>) -> Result<CheckedLimit, Error> {
        let (count, period) = rate.checked()?;
        let months = if let Period::Months(months) = rate.period { months as u8 } else { 0 };
        let expected =
            "a period of fixed length, such as 30d: only a fixed window follows the calendar";
        require(months == 0 || family == Family::FixedWindow, "rate", rate, expected)?;
        if let Some(time) = self.warm_up {
            ensure(burst.is_none(), "burst", "does not go with `warm_up`")?;
            ensure(self.initial.is_none(), "initial", "does not go with `warm_up`")?;
            return Ok(WarmUp { count, period, warm_up: checked_time("warm_up", time)? }.into());
        }
        let shape = match family {
            Family::TokenBucket => {
                let burst = burst_or_default(burst, rate);
                let expected = "1 to 2^53 (a rate of 0 refuses everything)";
                require((1..=MAX_COUNT).contains(&burst), "burst", burst, expected)?;
                let mut bucket = Bucket::new(count, period, burst, self.pay_later);
                bucket.initial = self.initial.unwrap_or(u64::MAX);
                return Ok(bucket.into());
            }
            Family::LeakyBucket => return Ok(Bucket::new(count, period, 0, true).into()),
            Family::FixedWindow if months > 0 => Shape::Months(months),
            Family::FixedWindow if self.aligned || self.anchor.is_some() => Shape::Aligned,
            Family::FixedWindow => Shape::FromFirstRequest,
            Family::SlidingWindow => {
                let cells = self.cells.unwrap_or(10);
                require((1..=1_000).contains(&cells), "cells", cells, "1 to 1000")?;
                Shape::Cells(cells)
            }
            Family::SlidingLog => {
                let expected =
                    "a count of at most 100000 in a sliding log; a sliding window takes any";
                require(count <= 100_000, "rate", rate, expected)?;
                Shape::Log
            }
        };
        let expected = "a whole count in a window, such as 1/5s for 0.2/s";
        require(rate.count.is_whole(), "rate", rate, expected)?;
        Ok(Window { count, period, shape, anchor: self.anchor }.into())
    }
}

fn burst_or_default(burst: Option<u64>, rate: Rate) -> u64 {
    burst.unwrap_or(rate.count.floor().max(1))
}

fn concurrency(slots: u64) -> Result<CheckedLimit, Error> {
    require(slots <= u32::MAX.into(), "concurrency", slots, "less than 2^32")?;
    Ok(Slots { count: slots }.into())
}

fn shedding(from: f64, to: f64) -> Result<CheckedLimit, Error> {
    require(to.is_finite(), "to", to, "a finite number")?;
    let expected = format!("a number below `to`, which is {to}, and not negative");
    require((0.0..to).contains(&from), "from", format_args!("{from}"), expected)?;
    Ok(Shedding { from, to }.into())
}
