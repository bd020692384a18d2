//! What this process knows of a rule's keys in Redis: its waiters, its leases and the tokens it has
//! taken ahead. A task looks after them for as long as there are any.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::oneshot;

use super::call::{Operation, Target};
use super::rule::RedisRule;
use super::wire::Verdict;
use crate::config::key_writer::KeyId;
use crate::config::plan_table::PlanChoice;
use crate::store::check::{Check, Receipt};
use crate::sync::lock;
use crate::time::{MILLISECOND, Nanos};

/// How often waiters for slots check, since another instance's release cannot call them.
const ROUND: Nanos = 20 * MILLISECOND;
/// Slots go first in, first out, so only the head of a queue needs to check.
const ASKING_WAITERS: usize = 16;
/// Tokens taken ahead go back after this long.
const KEEP_AHEAD: Nanos = 250 * MILLISECOND;

#[derive(Default)]
pub(super) struct Local(Mutex<State>);

#[derive(Default)]
struct State {
    keys: HashMap<KeyId, Key>,
    is_tended: bool,
}

#[derive(Default)]
struct Key {
    /// Each waiter's number and turn.
    turns: VecDeque<(u64, Nanos)>,
    /// By holder, so in order of arrival. One that still waits has its signal.
    leases: BTreeMap<u64, Option<oneshot::Sender<()>>>,
    waiting_leases: usize,
    renewed_at: Nanos,
    ahead: u64,
    ahead_since: Nanos,
    remaining_in_redis: u64,
}

impl Local {
    /// How many more may wait for this key, and how many tokens to take ahead.
    pub(super) fn room_and_shortfall(&self, target: &Target) -> (u64, u64) {
        let settings = &target.rule.settings;
        if target.check.max_wait == 0 && settings.prefetch == 0 {
            return (0, 0);
        }
        let (waiters, ahead) =
            lock(&self.0).keys.get_mut(&target.check.key).map_or((0, 0), |key| {
                key.let_go(target.rule.link.clock.now());
                (key.turns.len() + key.waiting_leases, key.ahead)
            });
        (settings.max_queue.saturating_sub(waiters) as u64, settings.prefetch.saturating_sub(ahead))
    }

    pub(super) fn join_queue(&self, target: &Target, wait: Nanos) {
        self.change(target, |key, now| key.turns.push_back((target.id, now.saturating_add(wait))));
    }

    pub(super) fn hold_lease(&self, target: &Target, grant: Option<oneshot::Sender<()>>) {
        self.change(target, |key, _| {
            key.waiting_leases += usize::from(grant.is_some());
            key.leases.insert(target.id, grant);
        });
    }

    pub(super) fn keep_ahead(&self, target: &Target, tokens: u64, remaining_in_redis: u64) {
        self.change(target, |key, now| {
            (key.ahead, key.ahead_since, key.remaining_in_redis) =
                (key.ahead.saturating_add(tokens), now, remaining_in_redis)
        });
    }

    /// Returns about how much is left in all.
    pub(super) fn spend_ahead(&self, check: &Check) -> Option<u64> {
        let mut state = lock(&self.0);
        let key = state.keys.get_mut(&check.key)?;
        key.ahead = key.ahead.checked_sub(check.cost)?;
        Some(key.ahead.saturating_add(key.remaining_in_redis))
    }

    /// Forgets a waiter or a lease, and names the waiter who may be next.
    pub(super) fn leave(&self, key: KeyId, id: u64) -> Option<u64> {
        let mut state = lock(&self.0);
        let key = state.keys.get_mut(&key)?;
        if let Some(index) = key.turns.iter().rposition(|(waiter, _)| *waiter == id) {
            key.turns.remove(index);
        }
        key.waiting_leases -= usize::from(key.leases.remove(&id)?.is_some());
        key.waiters().next()
    }

    /// A waiter whose lease is lost is hung up on, and asks anew. A holder runs on.
    pub(super) fn renewed(&self, target: &Target, verdict: Verdict) {
        if verdict != Verdict::Held
            && let Some(key) = lock(&self.0).keys.get_mut(&target.check.key)
            && let Some(grant) = key.leases.get_mut(&target.id).and_then(Option::take)
        {
            key.waiting_leases -= 1;
            if verdict == Verdict::Passed {
                let _ = grant.send(());
            }
        }
    }

    fn change(&self, target: &Target, change: impl FnOnce(&mut Key, Nanos)) {
        let now = target.rule.link.clock.now();
        let mut state = lock(&self.0);
        change(
            state
                .keys
                .entry(target.check.key)
                .or_insert_with(|| Key { renewed_at: now, ..Key::default() }),
            now,
        );
        if !std::mem::replace(&mut state.is_tended, true) {
            drop(state);
            target.rule.link.spawn(Tending(Some(Arc::clone(&target.rule))).run());
        }
    }
}

impl Key {
    fn let_go(&mut self, now: Nanos) {
        while self.turns.pop_front_if(|(_, turn)| *turn <= now).is_some() {}
    }

    fn waiters(&self) -> impl Iterator<Item = u64> {
        self.leases
            .iter()
            .filter(|(_, grant)| grant.is_some())
            .map(|(holder, _)| *holder)
            .take(self.waiting_leases)
    }

    /// Calls `send` with each operation that is due, its holder and its cost. Says whether anything is left.
    fn tend(
        &mut self,
        now: Nanos,
        lease: Nanos,
        mut send: impl FnMut(Operation, u64, u64),
    ) -> bool {
        self.let_go(now);
        if now.saturating_sub(self.renewed_at) >= lease / 3 {
            self.renewed_at = now;
            self.leases.keys().for_each(|holder| send(Operation::Renew, *holder, 0));
        } else {
            self.waiters()
                .take(ASKING_WAITERS)
                .for_each(|holder| send(Operation::Renew, holder, 0));
        }
        if self.ahead > 0 && now.saturating_sub(self.ahead_since) >= KEEP_AHEAD {
            send(Operation::Settle(Receipt::default(), 0), 0, std::mem::take(&mut self.ahead));
        }
        !self.turns.is_empty() || !self.leases.is_empty() || self.ahead > 0
    }
}

/// Marks the keys as untended if its runtime shuts down, so that another can take over.
struct Tending(Option<Arc<RedisRule>>);

impl Tending {
    async fn run(mut self) {
        while let Some(rule) = &self.0 {
            tokio::time::sleep(Duration::from_nanos(ROUND)).await;
            let (now, mut due) = (rule.link.clock.now(), Vec::new());
            let mut state = lock(&rule.local.0);
            state.keys.retain(|id, key| {
                key.tend(now, rule.link.config.lease, |operation, holder, cost| {
                    due.push((operation, *id, holder, cost))
                })
            });
            let is_tended = !state.keys.is_empty();
            if !is_tended {
                *state = State::default();
            }
            drop(state);
            for (operation, key, holder, cost) in due {
                rule.tell(
                    operation,
                    &Check { key, cost, plan: PlanChoice::OWN, max_wait: 0 },
                    0,
                    holder,
                );
            }
            if !is_tended {
                self.0 = None;
            }
        }
    }
}

impl Drop for Tending {
    fn drop(&mut self) {
        if let Some(rule) = &self.0 {
            lock(&rule.local.0).is_tended = false;
        }
    }
}
