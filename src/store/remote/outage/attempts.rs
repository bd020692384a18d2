//! A key's requests at this instance in an outage, passed or refused, against the whole limit.
//!
//! To be over one instance's share is no strike. A key earns one only if its requests here would have been
//! too many with the store at hand.

use crate::algorithm::{Level, Numbers, Properties};
use crate::store::check::Check;
use crate::time::{Nanos, scale_down};

#[derive(Default)]
pub(super) struct Attempts {
    /// For a window: the cost that has passed, and that was refused since the last pass.
    passed: u64,
    refused: u64,
    /// For a bucket: when the whole one would be full again, had it passed them all.
    full_at: Nanos,
}

fn time_for(tokens: u64, numbers: Numbers) -> Nanos {
    scale_down(tokens, numbers.period, numbers.count)
}

impl Attempts {
    /// Begins with the `known` level of the whole limit.
    pub(super) fn new(known: Level, now: Nanos) -> Self {
        Self { full_at: now.saturating_add(known.whole_in), ..Self::default() }
    }

    pub(super) fn note_pass(&mut self, check: &Check, now: Nanos) {
        self.refused = 0;
        self.settle(&Check { cost: 0, ..*check }, check.cost, now);
    }

    pub(super) fn settle(&mut self, check: &Check, actual: u64, now: Nanos) {
        let [estimate_time, actual_time] =
            [check.cost, actual].map(|cost| time_for(cost, check.plan.numbers));
        self.passed = self.passed.saturating_sub(check.cost).saturating_add(actual);
        self.full_at =
            self.full_at.max(now).saturating_add(actual_time).saturating_sub(estimate_time);
    }

    /// Counts a request that the share has refused at `share_level`. True if the whole limit, which was
    /// `known` to be at that level, would have refused it too.
    pub(super) fn note_refusal(
        &mut self,
        check: &Check,
        limit: &Properties,
        [known, share_level]: [Level; 2],
        now: Nanos,
    ) -> bool {
        if !limit.refills {
            self.refused = self.refused.saturating_add(check.cost);
            return self.refused
                > known.remaining.saturating_sub(self.passed.min(share_level.used));
        }
        let needed = if limit.takes_any_cost { 1 } else { check.cost };
        let may_be_missing = check.plan.numbers.capacity.saturating_sub(needed);
        let turn = self.full_at.saturating_sub(time_for(may_be_missing, check.plan.numbers));
        let is_over = turn.saturating_sub(now) > check.max_wait;
        if !is_over {
            self.note_pass(check, now);
        }
        is_over
    }
}
