//! The part of a acquisition that needs Redis.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::acquisition::Acquisition;
use super::charge::Charge;
use crate::store::check::{Check, Decision, Status};
use crate::store::redis::MAX_ROW;
use crate::store::redis::call::Reply;
use crate::store::redis::link::Pending;
use crate::store::redis::rule::RedisRule;

type Row = SmallVec<[usize; 2]>;

impl Acquisition<'static> {
    /// Begins a round trip: through as many gates as one call can take, or after a refusal, to look
    /// at them. Returns those charges too.
    pub(crate) fn ask_redis(&mut self) -> (Row, Pending) {
        let elapsed = self.elapsed();
        if self.charges.iter().any(|charge| charge.max_wait > 0) {
            self.note_arrival();
        }
        let row = self.row();
        for index in &row {
            let charge = &mut self.charges[*index];
            charge.check.max_wait = charge.max_wait.saturating_sub(elapsed);
        }
        let checks = row.iter().filter_map(|index| remote(&self.charges[*index]));
        let (first, _) = checks.clone().next().expect("only a gate in Redis needs a round trip");
        let pending = if self.is_refused { first.peek(checks) } else { first.take(checks) };
        (row, pending)
    }

    pub(crate) fn hear_from_redis(&mut self, row: &[usize], reply: Reply) {
        match reply {
            Reply::Answers(granted) => granted.accept(|answer| self.accept(answer)),
            Reply::Statuses(statuses) => self.accept_outlooks(row, &statuses),
            Reply::Unreachable(_) => self.fall_back(row),
        }
    }

    /// The charges that travel in the next call.
    fn row(&self) -> Row {
        if self.charges.len() == 1 {
            return smallvec::smallvec![0];
        }
        let all = self.charges.iter().enumerate();
        let mut row: Row = if self.is_refused {
            all.filter(|(_, charge)| charge.status.is_none() && !charge.is_shadow())
                .map(|(index, _)| index)
                .collect()
        } else {
            // A shadow rule travels alone: its refusal must not stop the row.
            let joins = |charge: &Charge<'_>| {
                !charge.is_shadow()
                    && remote(charge).is_some_and(|(rule, _)| rule.travels_in_rows())
            };
            let length = all.skip(self.next).take_while(|(_, charge)| joins(charge)).count();
            (self.next..self.next + length.max(1)).collect()
        };
        if row.iter().any(|index| {
            remote(&self.charges[*index]).is_some_and(|(rule, _)| !rule.travels_in_rows())
        }) {
            row.truncate(1);
        }
        row.truncate(MAX_ROW);
        row
    }

    fn accept_outlooks(&mut self, row: &[usize], statuses: &[Status]) {
        // The script stops at the first gate that makes the request wait, and that one refused it.
        let refusing =
            statuses.iter().position(|status| status.wait > 0).filter(|_| !self.is_refused);
        for (index, status) in row.iter().zip(statuses) {
            self.charges[*index].status = Some(*status);
        }
        if let Some(position) = refusing {
            self.next = row[position];
            self.accept(Decision::Refuse(statuses[position]));
        }
    }

    /// Decides the whole row without Redis, so that the request pays the deadline once.
    fn fall_back(&mut self, row: &[usize]) {
        for index in row {
            let charge = &self.charges[*index];
            let Some((rule, check)) = remote(charge) else { continue };
            if self.is_refused {
                self.charges[*index].status = Some(rule.peek_without_redis(check));
            } else if self.next == *index {
                charge.gate.counters.store_fallbacks.fetch_add(1, Relaxed);
                self.accept(rule.take_without_redis(check));
            }
        }
    }
}

fn remote<'a>(charge: &'a Charge<'_>) -> Option<(&'a Arc<RedisRule>, &'a Check)> {
    Some((charge.gate.counts.as_redis()?, &charge.check))
}
