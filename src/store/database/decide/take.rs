//! Taking and peeking, for one request at one key.

use super::counter::Counter;
use super::key::Key;
use super::tenants::Tenants;
use crate::algorithm::Booking;
use crate::store::check::MAX_DELAY_BY_HOLDS;
use crate::store::remote::command::{Command, Record, Terms, Verdict};
use crate::time::Nanos;

/// What the batch has done at a key so far. The instance has set its [`Terms`] for the batch as a whole.
#[derive(Clone, Copy, Default)]
pub(super) struct SoFar {
    joined: u64,
    has_prefetched: bool,
}

pub(super) struct Request<'a> {
    pub key: &'a mut Key,
    pub so_far: &'a mut SoFar,
    pub command: &'a Command,
    pub terms: Terms,
}

impl Request<'_> {
    /// 0 if it passes.
    pub(super) fn wait(&self, tenants: &Tenants<'_>) -> Nanos {
        let Self { key, command, .. } = self;
        // Nobody overtakes a waiter, even if a refund has made room.
        let turn =
            key.counter.turn(key.now, command.cost).max(key.turns.last.at).max(key.block.until);
        (turn - key.now).max(tenants.wait(key, command)).max(self.is_over_max_held().into())
    }

    fn is_over_max_held(&self) -> bool {
        let Counter::Slots(leases) = &self.key.counter else { return false };
        let Terms { holder, max_held, .. } = self.terms;
        match leases.held_by(holder) {
            0 => max_held == 0 && self.command.cost > 0,
            held => held.saturating_add(self.command.cost) > max_held,
        }
    }

    /// How long it would wait for the limit and for a block, if every hold were refunded.
    fn wait_without_holds(&self) -> Nanos {
        let key = &self.key;
        key.counter.turn_without(key.now, self.command.cost, key.held()).max(key.block.until)
            - key.now
    }

    /// The part of `wait` that no settlement can take away.
    fn certain_wait(&self, wait: Nanos) -> Nanos {
        if wait == 0 || self.key.held() == 0 {
            return wait;
        }
        self.wait_without_holds().max(self.key.turns.last.at.saturating_sub(self.key.now))
    }

    pub(super) fn verdict(&self, wait: Nanos) -> Verdict {
        let Terms { max_wait, max_abandoned, room, .. } = self.terms;
        let abandoned = self.key.turns.abandoned.len() as u64;
        if wait == 0 {
            Verdict::Allowed
        } else if wait > max_wait || (abandoned > 0 && abandoned >= max_abandoned) {
            Verdict::Refused
        } else if self.so_far.joined >= room {
            Verdict::NoRoom
        } else {
            Verdict::Allowed
        }
    }

    pub(super) fn peek(&self, tenants: &Tenants<'_>) -> Record {
        let (wait, key) = (self.wait(tenants), &self.key);
        // The database's clock counts microseconds, and a retry at the stated time must pass.
        let rounded = |time: Nanos| time.div_ceil(1_000).saturating_mul(1_000);
        Record {
            verdict: self.verdict(wait),
            times: 1,
            wait: rounded(wait),
            certain_wait: rounded(self.certain_wait(wait)),
            level: key.level(key.now),
            blocked_for: key.blocked_for(),
            ..Record::default()
        }
    }

    /// Blocks the key of a refused request, if its rule has `block_for`. Says whether it did.
    pub(super) fn strike(&mut self, wait: Nanos) -> bool {
        let Some(schedule) = &self.command.block_for else { return false };
        let (key, Terms { max_wait, is_room_certain, .. }) = (&self.key, self.terms);
        // Where room in the queue was kept for other takes, the request may yet be sent again and get it.
        let may_get_room = wait <= max_wait && !is_room_certain;
        let allowed = if wait > max_wait { max_wait } else { 0 };
        let is_refused_by_holds = key.held() > 0 && self.wait_without_holds() <= allowed;
        let is_only_over_share =
            matches!(&key.counter, Counter::Slots(leases) if leases.admits(self.command.cost));
        if key.blocked_for() > 0 || may_get_room || is_refused_by_holds || is_only_over_share {
            return false;
        }
        self.key.block.strike(self.key.now, schedule);
        self.key.is_changed = true;
        true
    }

    pub(super) fn pass(&mut self, tenants: &mut Tenants<'_>) -> Record {
        let (command, now, Terms { holder, prefetch, .. }) =
            (self.command, self.key.now, self.terms);
        tenants.take(self.key, command);
        let booking = self.key.take(command, now, command.cost);
        if let Counter::Slots(leases) = &mut self.key.counter {
            let held = leases.held_by(holder).saturating_add(command.cost);
            leases.set_held(holder, held, now.saturating_add(command.lease));
        }
        let mut prefetched = 0;
        if prefetch > 0 && !std::mem::replace(&mut self.so_far.has_prefetched, true) {
            prefetched = prefetch.min(self.key.counter.level(now).remaining);
            self.key.take(command, now, prefetched);
        }
        let hold_entry = self.hold(booking);
        let level = self.key.level(now);
        Record { times: 1, level, booking, hold_entry, prefetched, ..Record::default() }
    }

    /// Lists the charge as a hold, if it is one. Returns the number of its entry.
    fn hold(&mut self, booking: Booking) -> u32 {
        let Command { has_holds, cost, lease, limit, .. } = self.command;
        if !has_holds || *cost == 0 {
            return 0;
        }
        let lapses_at = self.key.now.saturating_add(*lease);
        self.key.holds.add(self.terms.holder, booking.epoch, *cost, lapses_at, limit.is_log())
    }

    /// Reserves the turn that lies `wait` ahead.
    pub(super) fn queue(&mut self, wait: Nanos) -> Record {
        let (command, now, certain_wait) = (self.command, self.key.now, self.certain_wait(wait));
        let (turn, level) = (now + wait, self.key.level(now));
        let queued = Record {
            verdict: Verdict::Queued,
            times: 1,
            wait,
            certain_wait,
            level,
            ..Record::default()
        };
        if wait.saturating_sub(certain_wait) > MAX_DELAY_BY_HOLDS {
            return queued;
        }
        self.so_far.joined += 1;
        if command.limit.has_slots() {
            // A waiter for slots is listed by its instance's next report.
            return Record { booking: Booking { turn, epoch: 0 }, ..queued };
        }
        let mut drained = 0;
        if turn == self.key.block.until && command.limit.refills {
            // The bucket fills during the block. Drain it, or its waiters would all start in one burst.
            let kept = if command.limit.takes_any_cost { 1 } else { command.cost };
            drained = self.key.counter.level(turn).remaining.saturating_sub(kept);
            self.key.take(command, turn, drained);
        }
        let booking = self.key.take(command, turn, command.cost);
        let (hold_entry, previous) = (self.hold(booking), self.key.turns.last);
        self.key.turns.last = previous.followed_by(turn, command.cost);
        // A bucket's booking has no epoch, so it carries the drained tokens there, for `give_back`.
        let booking = Booking { epoch: booking.epoch + drained, ..booking };
        Record { level: self.key.level(turn), booking, previous, hold_entry, ..queued }
    }
}
