//! What must hold for one key of one rule, judged only by what a client and the service can see.
//!
//! The model decides nothing. It keeps a list of what has passed, and checks each limit's guarantee on
//! it. Where an event leaves the right answer open, as a new period does, the list starts again.

use std::rc::Rc;
use std::time::Duration;

use jiff::{Timestamp, ToSpan, ZonedDateTime};
use tower_sluice::{Reason, Refusal};

use crate::policies::{Kind, PRO, RuleSpec};
use crate::traffic::Ask;

/// A point in the simulation.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    /// Orders the events of one instant.
    pub step: usize,
    pub time: Duration,
    pub date: Timestamp,
}

/// One request at this key.
#[derive(Clone)]
pub struct Entry {
    pub call: usize,
    pub rule: Rc<RuleSpec>,
    pub ask: Ask,
    pub arrived: Moment,
    /// What it is charged at least: its estimate, or less once that is settled.
    amount: u64,
    /// The highest count that it may have been judged by.
    limit: u64,
    is_admitted: bool,
    is_over: bool,
    is_settled: bool,
}

#[derive(Default)]
pub struct KeyModel {
    entries: Vec<Entry>,
    /// When tokens went back, and how many. They come on top of a bucket's guarantee.
    refunds: Vec<(Duration, u64)>,
    /// Requests that arrived up to this step are excused.
    excused_until: usize,
    reset_at: usize,
    /// Of the latest request: the numbers that a key's count cannot be carried between exactly.
    shape: String,
    /// Whether a plan or an earlier policy may have moved the window's edges.
    may_be_off_calendar: bool,
    may_have_final_charge: bool,
    /// The highest count that a plan or a reload has given the key since it last had no requests.
    most_slots: u64,
    /// Each lock-out's step and end.
    blocks: Vec<(usize, Duration)>,
    may_be_blocked_until: Duration,
}

impl Entry {
    pub fn new(call: usize, rule: Rc<RuleSpec>, ask: Ask, arrived: Moment) -> Self {
        let (amount, is_admitted, is_over, is_settled) = (ask.cost, false, false, false);
        Self {
            call,
            rule,
            limit: ask.count,
            ask,
            arrived,
            amount,
            is_admitted,
            is_over,
            is_settled,
        }
    }

    fn shape(&self) -> String {
        let rule = &self.rule;
        let words = ["pay_later", "aligned", "anchor", "cells"].map(|word| rule.get(word));
        match rule.kind {
            Kind::TokenBucket | Kind::WarmUp | Kind::LeakyBucket => {
                format!("{:?}", (rule.period, words, self.ask.count, self.ask.burst))
            }
            Kind::FixedWindow | Kind::SlidingWindow | Kind::SlidingLog => {
                format!("{:?}", (rule.period, words))
            }
            _ => String::new(),
        }
    }
}

impl KeyModel {
    pub fn arrive(&mut self, entry: Entry) {
        let (rule, now) = (&entry.rule, entry.arrived);
        self.may_have_final_charge |= !rule.settles() || rule.has("initial") || rule.has("shadow");
        self.may_be_off_calendar |= entry.ask.has_plan_anchor;
        let is_idle = self.entries.iter().all(|other| other.is_over);
        self.most_slots = entry.ask.count.max(if is_idle { 0 } else { self.most_slots });
        self.follow(&entry, now);
        self.entries.push(entry);
    }

    /// The request may have changed the key's numbers, or earned a strike unseen, at any time up to `now`.
    fn follow(&mut self, entry: &Entry, now: Moment) {
        let old = std::mem::replace(&mut self.shape, entry.shape());
        if old != self.shape && !old.is_empty() {
            self.excuse_new_numbers(&entry.rule, now);
        }
        if let Some([_, longest]) = entry.rule.lock_outs().filter(|_| entry.rule.has("shadow")) {
            self.may_be_blocked_until = self.may_be_blocked_until.max(now.time + longest);
        }
    }

    fn entry(&mut self, call: usize) -> &mut Entry {
        self.entries.iter_mut().rfind(|entry| entry.call == call).unwrap()
    }

    /// The request was not decided at once. A turn that it reserves may stay charged if it leaves, and
    /// keeps other requests' surplus from going back.
    pub fn wait(&mut self, call: usize) {
        self.may_have_final_charge |= self.entry(call).rule.waits();
    }

    /// Says whether there was a limit to check.
    pub fn admit(&mut self, call: usize, now: Moment) -> bool {
        self.entry(call).is_admitted = true;
        let entry = self.entry(call).clone();
        self.follow(&entry, now);
        if entry.rule.has("shadow") {
            self.entry(call).amount = 0;
            return false;
        }
        for (step, until) in &self.blocks {
            assert!(
                entry.arrived.step <= *step || now.time >= *until,
                "it passed a block that lasts until {until:?}"
            );
        }
        let is_waiting = |other: &&Entry| !other.is_admitted && !other.is_over;
        let may_change_shape =
            self.entries.iter().filter(is_waiting).any(|other| other.shape() != self.shape);
        if !may_change_shape {
            self.check_limit(&entry, now);
        }
        !may_change_shape
    }

    /// A request was charged at some time between its arrival and its admission, so a span surely holds
    /// those that have arrived in it.
    fn check_limit(&self, latest: &Entry, now: Moment) {
        let rule = &latest.rule;
        let period = Duration::from_secs(rule.period.1);
        let passed = || {
            self.entries
                .iter()
                .filter(|entry| entry.is_admitted && entry.arrived.step > self.excused_until)
        };
        let check = |is_in_span: &dyn Fn(&Entry) -> bool, windows: u64| {
            let (sum, count) = passed()
                .filter(|entry| is_in_span(entry))
                .fold((0, 0), |(sum, count), entry| (sum + entry.amount, entry.limit.max(count)));
            assert!(sum <= windows * count, "{sum} passed under a limit of {count}");
        };
        let within = |span: Duration| move |entry: &Entry| entry.arrived.time + span > now.time;
        match rule.kind {
            Kind::SlidingLog | Kind::SlidingWindow => check(&within(period), 1),
            Kind::FixedWindow => match start_of_window(rule, now.date)
                .filter(|_| !self.may_be_off_calendar)
            {
                Some(start) => check(
                    &within(
                        now.date.duration_since(start).unsigned_abs() + Duration::from_nanos(1),
                    ),
                    1,
                ),
                // A plan's anchor can cut one window short, between two others.
                None => {
                    check(&within(period * 9 / 10), if self.may_be_off_calendar { 3 } else { 2 })
                }
            },
            Kind::Slots | Kind::Adaptive => {
                let most = self.most_slots;
                let running: u64 =
                    passed().filter(|entry| !entry.is_over).map(|entry| entry.amount).sum();
                assert!(running <= most, "{running} run under a limit of {most}");
            }
            Kind::TokenBucket | Kind::WarmUp | Kind::LeakyBucket => {
                let burst = if rule.kind == Kind::TokenBucket { latest.ask.burst } else { 0 };
                let pays_later = rule.kind != Kind::TokenBucket || rule.has("pay_later");
                for start in passed().map(|first| first.arrived.time) {
                    let span = || {
                        passed()
                            .filter(|entry| entry.arrived.time >= start)
                            .map(|entry| entry.amount)
                    };
                    let refunded: u64 = self
                        .refunds
                        .iter()
                        .filter(|(at, _)| *at >= start)
                        .map(|(_, amount)| amount)
                        .sum();
                    let on_top = if pays_later { span().max().unwrap_or(0) } else { 0 };
                    let earned =
                        (now.time - start).div_duration_f64(period) * latest.ask.count as f64;
                    let (sum, allowed) =
                        (span().sum::<u64>(), (burst + on_top + refunded) as f64 + earned);
                    assert!(
                        sum as f64 <= allowed + 1e-6,
                        "{sum} passed since {start:?}, of {allowed}"
                    );
                }
            }
            Kind::Breaker | Kind::Shed => {}
        }
    }

    /// This rule has refused the request. Says whether only holds can have caused that.
    /// The retry time satisfies all of a request's rules, so it is judged only if it `is_own`.
    pub fn refuse(&mut self, call: usize, refusal: &Refusal, is_own: bool, now: Moment) -> bool {
        let Entry { rule, arrived, .. } = self.entry(call).clone();
        match (refusal.reason(), rule.lock_outs()) {
            (Reason::Blocked, _) => {
                assert!(now.time < self.may_be_blocked_until, "it is blocked for no reason")
            }
            (Reason::OverLimit, _) if !self.may_have_final_charge => {
                assert!(
                    !is_own || refusal.retry_after() <= Some(Duration::from_secs(1)),
                    "holds alone gave {refusal:?}"
                );
                return true;
            }
            (Reason::OverLimit, Some([shortest, longest])) => {
                self.may_be_blocked_until = self.may_be_blocked_until.max(now.time + longest);
                let has_holds = self
                    .entries
                    .iter()
                    .any(|entry| entry.rule.settles() && !entry.is_over && entry.call != call);
                // One that has waited for a slot in vain is no strike.
                if !has_holds && arrived.step == now.step {
                    self.blocks.push((now.step, now.time + shortest));
                }
            }
            _ => {}
        }
        false
    }

    /// Only the first settlement counts, unless that was the refund of an error, which `is_final` is not.
    pub fn settle(&mut self, call: usize, cost: u64, is_final: bool, now: Moment) {
        self.excuse_stale_refund(call, now);
        let entry = self.entry(call);
        if !entry.is_settled {
            let surplus = entry.ask.cost.saturating_sub(cost);
            (entry.amount, entry.is_settled) = (entry.amount.min(cost), is_final);
            self.refunds.push((now.time, surplus));
            self.may_have_final_charge |= cost > 0;
        }
    }

    /// The request is refused, cancelled or finished.
    pub fn end(&mut self, call: usize, now: Moment) {
        self.entry(call).is_over = true;
        let entry = self.entry(call).clone();
        if entry.is_admitted {
            self.may_have_final_charge |= !entry.is_settled && entry.amount > 0;
            return;
        }
        self.follow(&entry, now);
        if entry.arrived.step < now.step {
            self.excuse_stale_refund(call, now);
            self.refunds.push((now.time, entry.ask.cost));
        }
    }

    /// Only holds are listed by a store. If a reset has erased any other charge, its refund comes out of
    /// later ones.
    fn excuse_stale_refund(&mut self, call: usize, now: Moment) {
        let (reset_at, entry) = (self.reset_at, self.entry(call));
        if !entry.rule.settles() && entry.arrived.step <= reset_at {
            self.excused_until = now.step;
        }
    }

    pub fn unblock(&mut self) {
        self.may_be_blocked_until = Duration::ZERO;
        self.blocks.clear();
    }

    pub fn reset(&mut self, now: Moment) {
        (self.excused_until, self.may_be_blocked_until) = (now.step, Duration::ZERO);
        self.reset_at = now.step;
        self.blocks.clear();
    }

    /// The key may have been evicted.
    pub fn excuse_eviction(&mut self, now: Moment) {
        (self.excused_until, self.reset_at) = (now.step, now.step);
        self.blocks.clear();
    }

    /// A reload converts every key, with no request.
    pub fn reload(&mut self, old: &RuleSpec, new: &RuleSpec, now: Moment) {
        let had_plan = old.has("plans") && self.most_slots > old.count;
        self.most_slots = self.most_slots.max(new.count * if had_plan { PRO } else { 1 });
        for waiting in self.entries.iter_mut().filter(|entry| !entry.is_admitted) {
            waiting.limit = waiting.limit.max(new.count);
        }
        if !old.keeps_guarantee_in(new) {
            self.excuse_new_numbers(new, now);
        }
    }

    fn excuse_new_numbers(&mut self, rule: &RuleSpec, now: Moment) {
        (self.excused_until, self.may_be_off_calendar) = (now.step, true);
        // A leaky bucket refunds no time that has drained, and counts that at the rate it has now.
        self.may_have_final_charge |= rule.kind == Kind::LeakyBucket;
    }

    /// A calendar's window may end with a step of the date, or last longer than its period.
    pub fn step_date(&mut self, rule: &RuleSpec, old: Timestamp, now: Moment) {
        let starts = [old, now.date].map(|date| start_of_window(rule, date));
        if rule.kind == Kind::FixedWindow && (self.may_be_off_calendar || starts[0].is_some()) {
            self.may_be_off_calendar |= starts[0] != starts[1];
            self.excused_until = now.step;
        }
    }
}

/// `None` for a window that its first request opens.
fn start_of_window(rule: &RuleSpec, date: Timestamp) -> Option<Timestamp> {
    let (unit, seconds) = (rule.period.0, rule.period.1.cast_signed());
    let is_aligned = rule.has("aligned") || unit.contains("month");
    let default = if unit == "week" { "2027-01-04[UTC]" } else { "2027-01-01[UTC]" };
    let anchor: ZonedDateTime =
        rule.get("anchor").or(is_aligned.then_some(default))?.parse().unwrap();
    let step = match unit {
        "d" => 1.day(),
        "week" => 1.week(),
        "month" => 1.month(),
        "3 months" => 3.months(),
        "year" => 1.year(),
        _ => seconds.seconds(),
    };
    let edge = |number: i64| (&anchor + step * number).timestamp();
    let mut number = date.duration_since(anchor.timestamp()).as_secs() / seconds;
    while edge(number) <= date {
        number += 1;
    }
    (i64::MIN..number).rev().map(edge).find(|edge| *edge <= date)
}
