//! Random policies. Words are drawn freely, and a rule is drawn again until the reader accepts it.

use std::fmt::{self, Write};
use std::time::Duration;

use fastrand::Rng;
use tower_sluice::{Gauge, Key, PlanSource, PolicyReader};

/// Each with its shortest length in seconds.
const PERIODS: [(&str, u64); 9] = [
    ("s", 1),
    ("10s", 10),
    ("min", 60),
    ("h", 3600),
    ("d", 86_400),
    ("week", 7 * 86_400),
    ("month", 28 * 86_400),
    ("3 months", 89 * 86_400),
    ("year", 365 * 86_400),
];
const KEYS: [&str; 15] = [
    "'global'",
    "'global'",
    "'ip'",
    "'ip'",
    "'route'",
    "'host'",
    "'bearer'",
    "'header:user'",
    "'cookie:user'",
    "'query:user'",
    "'param:page'",
    "'custom:user'",
    "'manual'",
    "['ip', 'header:user']",
    "'header:user | ip'",
];
pub const ANCHORS: [&str; 2] =
    ["2027-01-31T02:30:07[Europe/Berlin]", "2026-03-17T00:00:00[+09:00]"];
/// How many times the rule's own count the plan `pro` gets.
pub const PRO: u64 = 4;

pub fn reader(gauge: &Gauge) -> PolicyReader {
    PolicyReader::new()
        .key("user", Key::extension::<String>())
        .plan("plan", PlanSource::extension())
        .gauge(gauge)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    TokenBucket,
    WarmUp,
    LeakyBucket,
    FixedWindow,
    SlidingWindow,
    SlidingLog,
    Slots,
    Adaptive,
    Breaker,
    Shed,
}

/// A rule's text, with what the model needs to know of it.
#[derive(Clone)]
pub struct RuleSpec {
    pub name: String,
    pub key: &'static str,
    pub kind: Kind,
    pub count: u64,
    pub period: (&'static str, u64),
    /// The optional words, with their values as they are written.
    words: Vec<(&'static str, String)>,
}

#[derive(Clone)]
pub struct PolicySpec {
    head: &'static str,
    pub rules: Vec<RuleSpec>,
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl PolicySpec {
    pub fn new(random: &mut Rng) -> Self {
        let head = pick(
            random,
            &[
                "headers = 'both'\nclient_ip = { trusted_proxies = '10.0.0.1', ipv4_prefix = 32, ipv6_prefix = 64 }",
                "headers = 'none'\nclient_ip = { proxy_hops = 1, header = 'x-forwarded-for' }",
            ],
        );
        Self {
            head,
            rules: (0..random.usize(1..=3)).map(|number| RuleSpec::new(random, number)).collect(),
        }
    }

    /// The same policy with one rule changed, replaced, added or removed.
    pub fn changed(&self, random: &mut Rng) -> Self {
        let (mut next, number) = (self.clone(), random.usize(..self.rules.len()));
        let rule = &self.rules[number];
        match random.u8(..10) {
            0 => next.rules[number] = RuleSpec::new(random, number),
            1 if self.rules.len() < 4 => next.rules.push(RuleSpec::new(random, self.rules.len())),
            2 if self.rules.len() > 1 => drop(next.rules.pop()),
            3..6 => {
                next.rules[number] =
                    valid(|| RuleSpec { words: rule.draw_words(random), ..rule.clone() })
            }
            6 => {
                next.rules[number] =
                    valid(|| RuleSpec { period: pick(random, &PERIODS), ..rule.clone() })
            }
            _ => {
                next.rules[number] = valid(|| RuleSpec { count: random.u64(3..9), ..rule.clone() })
            }
        }
        next
    }
}

fn valid(mut draw: impl FnMut() -> RuleSpec) -> RuleSpec {
    let reader = reader(&Gauge::new("load"));
    std::iter::repeat_with(&mut draw).find(|rule| reader.parse(&rule.to_string()).is_ok()).unwrap()
}

impl RuleSpec {
    fn new(random: &mut Rng, number: usize) -> Self {
        use Kind::*;
        let kinds = [
            TokenBucket,
            TokenBucket,
            TokenBucket,
            WarmUp,
            LeakyBucket,
            FixedWindow,
            FixedWindow,
            FixedWindow,
            SlidingWindow,
            SlidingLog,
            SlidingLog,
            Slots,
            Slots,
            Adaptive,
            Adaptive,
            Breaker,
            Shed,
        ];
        let kind = pick(random, &kinds);
        valid(|| {
            let (key, period) = (pick(random, &KEYS), pick(random, &PERIODS));
            let name = format!("r{number}");
            let bare = Self { name, key, kind, count: random.u64(3..9), period, words: Vec::new() };
            Self { words: bare.draw_words(random), ..bare }
        })
    }

    fn draw_words(&self, random: &mut Rng) -> Vec<(&'static str, String)> {
        let is = |kinds: &[Kind]| kinds.contains(&self.kind);
        let has_rate = !is(&[Kind::Slots, Kind::Adaptive, Kind::Breaker, Kind::Shed]);
        let (is_bucket, is_fixed) = (is(&[Kind::TokenBucket]), is(&[Kind::FixedWindow]));
        let has_quota = has_rate || is(&[Kind::Slots]);
        let can_be_fair = is_bucket || is(&[Kind::Slots, Kind::Adaptive]);
        let needs_route = ["'route'", "'param:page'"].contains(&self.key);
        let anchors = ANCHORS.map(|anchor| format!("'{anchor}'"));
        // Each word with where it suits, its chance in percent, and its values.
        let table: [(&str, bool, u8, &[&str]); 30] = [
            ("route", true, if needs_route { 100 } else { 10 }, &["'GET /a/{page}'"]),
            ("except", true, 5, &["'/a/1'"]),
            ("host", true, 5, &["'x.example'"]),
            ("when", true, 5, &["'header:flag'"]),
            ("unless", true, 5, &["'header:flag'"]),
            ("burst", is_bucket, 40, &["3", "6", "12"]),
            ("initial", is_bucket, 8, &["0", "2"]),
            ("pay_later", is_bucket, 15, &["true"]),
            ("aligned", is_fixed, 50, &["true"]),
            ("anchor", is_fixed, 30, &[&anchors[0], &anchors[1]]),
            ("cells", is(&[Kind::SlidingWindow]), 50, &["1", "4", "60"]),
            ("cost", has_quota, 40, &["2", "3", "'header:cost'"]),
            ("default_cost", has_quota, 15, &["2"]),
            ("max_cost", has_quota, 30, &["3"]),
            ("max_wait", true, 30, &["'500ms'", "'5s'", "'2h'"]),
            ("max_queue", true, 20, &["1", "4"]),
            ("fair_by", can_be_fair, 40, &["'header:tenant'", "'ip'", "'manual'"]),
            ("settle", has_rate, 40, &["true"]),
            ("count_statuses", has_rate, 25, &["401", "['4xx']"]),
            ("plan", true, 40, &["'custom:plan'", "'custom:plan'", "'header:plan'"]),
            ("plans", true, 40, &["plain", "with more"]),
            ("on_missing_key", true, 10, &["'share'", "'skip'", "'reject'"]),
            ("block_for", has_quota, 45, &["'2s'", "['1min', '1h']"]),
            ("block_memory", has_quota, 10, &["'10min'"]),
            ("max_keys", true, 30, &["40"]),
            ("shadow", true, 5, &["true"]),
            ("show_key", true, 10, &["true"]),
            ("local", true, 5, &["true"]),
            ("on_store_error", has_quota, 5, &["'local'", "'allow'", "'deny'"]),
            (pick(random, &["prefetch", "shards"]), is_bucket, 50, &["2"]),
        ];
        let mut words = Vec::new();
        for (word, suits, chance, values) in table {
            if suits && random.u8(..100) < chance {
                words.push((word, pick(random, values).to_owned()));
            }
        }
        words
    }

    /// The word's value as it is written, without its quotes.
    pub fn get(&self, word: &str) -> Option<&str> {
        self.words
            .iter()
            .find(|(known, _)| *known == word)
            .map(|(_, value)| value.trim_matches('\''))
    }

    pub fn has(&self, word: &str) -> bool {
        self.get(word).is_some()
    }

    pub fn number(&self, word: &str) -> Option<u64> {
        self.get(word)?.parse().ok()
    }

    pub fn is_manual(&self) -> bool {
        self.key == "'manual'" || self.get("fair_by") == Some("manual")
    }

    pub fn is_bucket(&self) -> bool {
        matches!(self.kind, Kind::TokenBucket | Kind::WarmUp | Kind::LeakyBucket)
    }

    pub fn settles(&self) -> bool {
        self.has("settle") || self.has("count_statuses")
    }

    pub fn waits(&self) -> bool {
        self.has("max_wait") || self.has("max_queue")
    }

    /// The shortest and the longest lock-out.
    pub fn lock_outs(&self) -> Option<[Duration; 2]> {
        Some(
            if self.get("block_for")? == "2s" { [2, 2] } else { [60, 3600] }
                .map(Duration::from_secs),
        )
    }

    /// Whether a reload from `self` to `next` keeps the counts.
    pub fn is_continued_by(&self, next: &Self) -> bool {
        (&self.name, self.key, self.kind, self.has("fair_by"))
            == (&next.name, next.key, next.kind, next.has("fair_by"))
    }

    /// Whether what has passed under `self` still counts in full under `next`. A window keeps its count
    /// under a new one, and a bucket only its share.
    pub fn keeps_guarantee_in(&self, next: &Self) -> bool {
        let numbers = |rule: &Self| {
            let words = ["burst", "pay_later", "aligned", "anchor", "cells", "plans"]
                .map(|word| rule.get(word).map(str::to_owned));
            (rule.is_bucket().then_some(rule.count), rule.period, words)
        };
        numbers(self) == numbers(next)
    }

    /// Whether the plan `pro` also has a burst or an anchor.
    pub fn pro_has_more(&self) -> bool {
        self.get("plans") == Some("with more")
    }

    fn plans(&self) -> String {
        let rate = format!("rate = '{}/{}'", PRO * self.count, self.period.0);
        let pro = match self.kind {
            Kind::TokenBucket if self.has("fair_by") => "weight = 3".to_owned(),
            _ if self.has("fair_by") => "weight = 3, priority = 1".to_owned(),
            Kind::Slots => format!("concurrency = {}", PRO * self.count),
            Kind::Adaptive | Kind::Breaker | Kind::Shed => {
                return "{ staff = 'unlimited' }".to_owned();
            }
            Kind::TokenBucket if self.pro_has_more() => format!("{rate}, burst = 5"),
            Kind::FixedWindow if self.pro_has_more() => {
                format!("{rate}, anchor = '{}'", ANCHORS[1])
            }
            _ => rate,
        };
        format!("{{ pro = {{ {pro} }}, staff = 'unlimited' }}")
    }
}

impl fmt::Display for RuleSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, rate) = (self.count, format!("rate = '{}/{}'", self.count, self.period.0));
        let limit = match self.kind {
            Kind::TokenBucket => rate,
            Kind::WarmUp => format!("{rate}\nwarm_up = '5s'"),
            Kind::LeakyBucket => format!("{rate}\nalgorithm = 'leaky-bucket'"),
            Kind::FixedWindow => format!("{rate}\nalgorithm = 'fixed-window'"),
            Kind::SlidingWindow => format!("{rate}\nalgorithm = 'sliding-window'"),
            Kind::SlidingLog => format!("{rate}\nalgorithm = 'sliding-log'"),
            Kind::Slots => format!("concurrency = {count}"),
            Kind::Adaptive => format!("concurrency = {{ initial = 2, min = 1, max = {count} }}"),
            Kind::Breaker => format!(
                "breaker = {{ failure_share = 0.5, min_calls = {count}, window = '1min', open_for = '2s', probes = 2, slow_call = '1s' }}"
            ),
            Kind::Shed => format!("shed = {{ gauge = 'load', from = 1, to = {count} }}"),
        };
        writeln!(f, "[[rule]]\nname = '{}'\nkey = {}\n{limit}", self.name, self.key)?;
        self.words.iter().try_for_each(|(word, value)| match *word {
            "plans" => writeln!(f, "plans = {}", self.plans()),
            _ => writeln!(f, "{word} = {value}"),
        })
    }
}

impl fmt::Display for PolicySpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "exempt = '/health'\nexempt_ips = '192.0.2.9'\n{}", self.head)?;
        self.rules.iter().try_for_each(|rule| f.write_char('\n').and(rule.fmt(f)))
    }
}
