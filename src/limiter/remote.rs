//! The part of a passage that needs Redis.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::Passage;
use super::step::Step;
use crate::store::redis::{LONGEST_ROW, Pending, Reply, Rule};
use crate::store::{Ask, Outlook};

type Row = SmallVec<[usize; 2]>;

impl Passage<'static> {
    /// Begins a round trip: through as many gates as one call can take, or after a refusal, to look
    /// at them. Returns those steps too.
    pub(super) fn ask_redis(&mut self) -> (Row, Pending) {
        let elapsed = self.elapsed();
        if self.steps.iter().any(|step| step.max_wait > 0) {
            self.note_arrival();
        }
        let row = self.row();
        for index in &row {
            let step = &mut self.steps[*index];
            step.ask.patience = step.max_wait.saturating_sub(elapsed);
        }
        let asks = row.iter().filter_map(|index| remote(&self.steps[*index]));
        let (first, _) = asks.clone().next().expect("only a gate in Redis needs a round trip");
        let pending = if self.is_refused { first.peek(asks) } else { first.take(asks) };
        (row, pending)
    }

    pub(super) fn hear_from_redis(&mut self, row: &[usize], reply: Reply) {
        match reply {
            Reply::Answers(granted) => granted.accept(|answer| self.accept(answer)),
            Reply::Outlooks(outlooks) => self.accept_outlooks(row, &outlooks),
            Reply::Unreachable(_) => self.fall_back(row),
        }
    }

    /// The steps that travel in the next call.
    fn row(&self) -> Row {
        if self.steps.len() == 1 {
            return smallvec::smallvec![0];
        }
        let all = self.steps.iter().enumerate();
        let mut row: Row = if self.is_refused {
            all.filter(|(_, step)| step.outlook.is_none() && !step.is_shadow())
                .map(|(index, _)| index)
                .collect()
        } else {
            // A shadow rule travels alone: its refusal must not stop the row.
            let joins = |step: &Step<'_>| {
                !step.is_shadow() && remote(step).is_some_and(|(rule, _)| rule.travels_in_rows())
            };
            let length = all.skip(self.next).take_while(|(_, step)| joins(step)).count();
            (self.next..self.next + length.max(1)).collect()
        };
        if row.iter().any(|index| {
            remote(&self.steps[*index]).is_some_and(|(rule, _)| !rule.travels_in_rows())
        }) {
            row.truncate(1);
        }
        row.truncate(LONGEST_ROW);
        row
    }

    fn accept_outlooks(&mut self, row: &[usize], outlooks: &[Outlook]) {
        // The script stops at the first gate that makes the request wait, and that one refused it.
        let refusing =
            outlooks.iter().position(|outlook| outlook.wait > 0).filter(|_| !self.is_refused);
        for (index, outlook) in row.iter().zip(outlooks) {
            self.steps[*index].outlook = Some(*outlook);
        }
        if let Some(position) = refusing {
            self.next = row[position];
            self.accept(crate::store::Answer::Refuse(outlooks[position]));
        }
    }

    /// Decides the whole row without Redis, so that the request pays the deadline once.
    fn fall_back(&mut self, row: &[usize]) {
        for index in row {
            let step = &self.steps[*index];
            let Some((rule, ask)) = remote(step) else { continue };
            if self.is_refused {
                self.steps[*index].outlook = Some(rule.peek_without_redis(ask));
            } else if self.next == *index {
                step.gate.tally.store_fallbacks.fetch_add(1, Relaxed);
                self.accept(rule.take_without_redis(ask));
            }
        }
    }
}

fn remote<'a>(step: &'a Step<'_>) -> Option<(&'a Arc<Rule>, &'a Ask)> {
    Some((step.gate.counts.as_redis()?, &step.ask))
}
