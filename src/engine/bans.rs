//! How an [`Acquisition`] meets bans. They are looked up each time that it advances, so also after every wait.
//!
//! A request that may wait for a ban's end reserves nothing, and asks again each second. So when the ban is lifted,
//! it goes on, and leaves no turn behind that would hold up others.

use std::sync::Arc;

use super::acquisition::Acquisition;
use super::charge::{Charge, RuleRef};
use super::rule::ActiveRule;
use crate::config::KeyId;
use crate::store::{Check, Decision, Ending, Receipt, RuleStore, Status, Until};
use crate::time::{Nanos, SECOND};

const RETRY_INTERVAL: Nanos = SECOND;
/// For this last part of a ban, a bucket's waiters are left to the block in the key's own state. They then reserve
/// turns, and leave at the rule's pace and not in a burst.
const HANDOVER: Nanos = SECOND;

impl<R: RuleRef> Acquisition<R> {
    /// Adds a rule that does not count the request, as under an unlimited plan. Only its bans apply.
    pub(crate) fn push_unlimited(&mut self, rule: R, key: KeyId) {
        if !rule.borrow().shadow {
            self.unlimited.push((rule, key));
        }
    }

    #[inline(always)]
    pub(super) fn may_meet_bans(&self) -> bool {
        self.charges.iter().any(|charge| charge.rule().blocks.may_have_bans())
            || !self.unlimited.is_empty()
    }

    /// A rule whose bans have not been read from its store yet. The request must not pass before that.
    #[cold]
    pub(super) fn rule_without_its_bans(&self) -> Option<&Arc<ActiveRule>> {
        let unlimited = self.unlimited.iter().map(|(rule, _)| rule.borrow());
        self.charges.iter().map(Charge::rule).chain(unlimited).find(|rule| rule.blocks.is_loading())
    }

    /// Refuses the request if it may not wait for the end of a ban. If it may, and has passed that rule
    /// already, it goes back there.
    #[cold]
    pub(super) fn apply_bans(&mut self) {
        if self.is_refused || self.wait.is_some() {
            return;
        }
        self.charge_banned_unlimited();
        let waited = self.time_waited();
        for index in 0..self.charges.len() {
            let (charge, has_passed) = (&self.charges[index], index < self.current);
            let (rule, left) = (charge.rule(), charge.banned_for());
            if self.is_refused
                || left == 0
                || charge.status.refusal.is_some()
                || (rule.shadow && has_passed)
            {
                continue;
            }
            let may_wait = rule.limit.can_wait && left <= charge.max_wait.saturating_sub(waited);
            if !may_wait {
                self.refuse_banned(index, left);
            } else if has_passed && !is_handed_over(rule, left) {
                self.charges[index..]
                    .iter_mut()
                    .rev()
                    .for_each(|charge| _ = charge.end(Ending::Refund));
                self.current = index;
            }
        }
    }

    fn refuse_banned(&mut self, index: usize, left: Nanos) {
        let charge = &mut self.charges[index];
        charge.end(Ending::Refund);
        charge.set_status(charge.rule().status_under_ban(&charge.check, left));
        if !charge.rule().shadow {
            (self.current, self.is_refused) = (index, true);
        }
    }

    /// An unlimited request never waits at its rule, so a ban there refuses it.
    fn charge_banned_unlimited(&mut self) {
        let ban_of = |(index, (rule, key)): (usize, &(R, KeyId))| {
            Some((index, rule.borrow().blocks.banned_for(*key))).filter(|(_, left)| *left > 0)
        };
        let Some((index, left)) = self.unlimited.iter().enumerate().find_map(ban_of) else {
            return;
        };
        let (rule, key) = self.unlimited.swap_remove(index);
        let check = Check::plain(rule.borrow(), key, 1);
        let mut charge = Charge::new(rule, check);
        charge.set_status(Status::default().banned_for(left));
        (self.current, self.is_refused) = (self.charges.len(), true);
        self.charges.push(charge);
    }
}

impl<R: RuleRef> Charge<R> {
    pub(super) fn banned_for(&self) -> Nanos {
        self.rule().blocks.banned_for(self.check.key)
    }

    /// The wait of a request that `apply_bans` has not refused. `None` if the store is to decide.
    #[cold]
    pub(super) fn wait_for_ban(&self) -> Option<Decision> {
        let (rule, left) = (self.rule(), Some(self.banned_for()).filter(|left| *left > 0)?);
        if is_handed_over(rule, left) {
            // A shared store got its copy when the ban was set. One in memory could not be lifted from elsewhere.
            if let RuleStore::Memory(memory) = &rule.store {
                memory.block(&self.check, left);
            }
            return None;
        }
        let status = rule.status_under_ban(&self.check, left);
        if left > self.check.max_wait {
            return Some(Decision::Refuse(status));
        }
        let until_handover = if rule.limit.refills { left - HANDOVER } else { left };
        let until = Until::Retry(until_handover.min(RETRY_INTERVAL));
        Some(Decision::Wait(Receipt::UNCOUNTED, status.level, until))
    }
}

impl ActiveRule {
    /// For a key whose ban has this much `time` left. It needs no round trip, so a banned flood costs the store nothing.
    pub(crate) fn status_under_ban(&self, check: &Check, time: Nanos) -> Status {
        self.store.estimate(&Check { max_wait: 0, ..*check }).banned_for(time)
    }
}

fn is_handed_over(rule: &ActiveRule, left: Nanos) -> bool {
    rule.limit.refills && left <= HANDOVER
}
