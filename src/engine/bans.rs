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
use crate::time::{FOREVER, MINUTE, Nanos, SECOND};

const RETRY_INTERVAL: Nanos = SECOND;
/// For this last part of a ban, a bucket's waiters are left to the block in the key's own state. They then reserve
/// turns, and leave at the rule's pace and not in a burst.
const HANDOVER: Nanos = SECOND;
/// A rule with only `max_queue` sets no time, and must not keep a banned client's connection open for days.
const LONG_BAN: Nanos = MINUTE;

impl<R: RuleRef> Acquisition<R> {
    /// Adds a rule that does not count the request, as under an unlimited plan. Only its bans apply.
    pub(crate) fn push_unlimited(&mut self, rule: R, key: KeyId) {
        if !rule.borrow().shadow {
            self.may_meet_bans |= rule.borrow().blocks.may_have_bans();
            self.unlimited.get_or_insert_default().push((rule, key));
        }
    }

    /// For a request that has waited, since a ban may have come meanwhile.
    #[inline]
    pub(super) fn look_for_bans(&mut self) {
        let any = self.rules().any(|rule| rule.blocks.may_have_bans());
        self.may_meet_bans = any;
    }

    /// A rule whose bans have not been read from its store yet. The request must not pass before that.
    #[cold]
    pub(super) fn rule_without_its_bans(&self) -> Option<&Arc<ActiveRule>> {
        self.rules().find(|rule| rule.blocks.is_loading())
    }

    #[inline]
    fn rules(&self) -> impl Iterator<Item = &Arc<ActiveRule>> {
        let unlimited = self.unlimited.iter().flatten().map(|(rule, _)| rule.borrow());
        self.charges.iter().map(Charge::rule).chain(unlimited)
    }

    /// Refuses the request if it may not wait for the end of a ban. If it may, and has passed that rule
    /// already, it goes back there. A refused request learns of all its bans, for its retry time.
    #[cold]
    pub(super) fn apply_bans(&mut self) {
        if self.wait.is_some() {
            return;
        }
        self.charge_banned_unlimited();
        let waited = self.time_waited();
        for index in 0..self.charges.len() {
            let (charge, has_passed) = (&self.charges[index], index < self.current);
            let (rule, left) = (charge.rule(), charge.banned_for());
            let is_moot = rule.shadow && (has_passed || self.is_refused);
            if left == 0 || charge.status.refusal.is_some() || is_moot {
                continue;
            }
            let longest_wait = match charge.max_wait {
                FOREVER if self.needs.refuses_long_bans => LONG_BAN,
                max_wait => max_wait.saturating_sub(waited),
            };
            let may_wait = rule.limit.can_wait && left <= longest_wait;
            if !may_wait || self.is_refused {
                self.charges[index].end(Ending::Refund);
                let status =
                    self.charges[index].rule().status_under_ban(&self.charges[index].check, left);
                self.refuse_at(index, status);
            } else if has_passed {
                self.charges[index..]
                    .iter_mut()
                    .rev()
                    .for_each(|charge| _ = charge.end(Ending::Refund));
                // The key's state may lack its copy of the ban, as after a change of algorithm.
                (self.current, self.may_hand_over_bans) = (index, false);
            }
        }
    }

    fn refuse_at(&mut self, index: usize, status: Status) {
        self.charges[index].set_status(status);
        if !self.is_refused && !self.charges[index].rule().shadow {
            (self.current, self.is_refused) = (index, true);
        }
    }

    /// An unlimited request never waits at its rule, so a ban there refuses it.
    fn charge_banned_unlimited(&mut self) {
        for (rule, key) in self.unlimited.take().into_iter().flatten() {
            match rule.borrow().blocks.banned_for(key) {
                0 => self.push_unlimited(rule, key),
                left => {
                    let check = Check::plain(rule.borrow(), key, 1);
                    self.charges.push(Charge::new(rule, check));
                    self.refuse_at(self.charges.len() - 1, Status::default().banned_for(left));
                }
            }
        }
    }
}

impl<R: RuleRef> Charge<R> {
    pub(super) fn banned_for(&self) -> Nanos {
        self.rule().blocks.banned_for(self.check.key)
    }

    /// The wait of a request that `apply_bans` has not refused. `None` if the store is to decide.
    #[cold]
    pub(super) fn wait_for_ban(&self, may_hand_over: bool) -> Option<Decision> {
        let (rule, left) = (self.rule(), Some(self.banned_for()).filter(|left| *left > 0)?);
        let handover = if may_hand_over && rule.limit.refills { HANDOVER } else { 0 };
        if left <= handover {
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
        let until = Until::Retry((left - handover).min(RETRY_INTERVAL));
        Some(Decision::Wait(Receipt::UNCOUNTED, status.level, until))
    }
}

impl ActiveRule {
    /// For a key whose ban has this much `time` left. It needs no round trip, so a banned flood costs the store nothing.
    pub(crate) fn status_under_ban(&self, check: &Check, time: Nanos) -> Status {
        self.store.estimate(&Check { max_wait: 0, ..*check }).banned_for(time)
    }
}
