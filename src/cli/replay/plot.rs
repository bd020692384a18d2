//! Plots offered against admitted traffic, as SVG. Nothing is escaped: the only text from outside
//! is rules' names, which cannot hold markup.

use std::fmt::Write as _;

use super::engine::Decision;
use super::timestamp;
use crate::cli::output::grouped;
use crate::config::RuleName;
use crate::config::policy::Policy;
use crate::config::units::Span;
use crate::monitor::event::Outcome;
use crate::time::{DAY, HOUR, MILLISECOND, MINUTE, Nanos, SECOND};

const MAX_BINS: u64 = 150;
const MAX_PANELS: usize = 12;
const STEPS: [Nanos; 14] = [
    100 * MILLISECOND,
    250 * MILLISECOND,
    500 * MILLISECOND,
    SECOND,
    5 * SECOND,
    15 * SECOND,
    MINUTE,
    5 * MINUTE,
    15 * MINUTE,
    HOUR,
    3 * HOUR,
    6 * HOUR,
    DAY,
    7 * DAY,
];

const LEFT: f64 = 64.0;
const WIDTH: f64 = 800.0;
const HEIGHT: f64 = 96.0;
const PANEL: f64 = HEIGHT + 34.0;
const TOP: f64 = 56.0;

/// Requests per bin of time: a panel for the policy, and one for each shadow rule as if it were enforced.
pub(super) struct Timeline {
    start: Nanos,
    bin: Nanos,
    offered: Vec<u64>,
    panels: Vec<(Option<RuleName>, Vec<u64>)>,
}

impl Timeline {
    pub(super) fn new(policy: &Policy, (first, last): (Nanos, Nanos)) -> Self {
        let fits = |bin: &Nanos| (last - first) / bin < MAX_BINS;
        let bin = STEPS
            .into_iter()
            .find(fits)
            .unwrap_or(((last - first) / MAX_BINS).next_multiple_of(DAY).max(DAY));
        let shadows: Vec<_> =
            policy.0.rules.iter().filter(|rule| rule.shadow).map(|rule| Some(rule.name)).collect();
        let enforced = (shadows.is_empty() || shadows.len() < policy.0.rules.len()).then_some(None);
        let panels = enforced
            .into_iter()
            .chain(shadows)
            .take(MAX_PANELS)
            .map(|rule| (rule, Vec::new()))
            .collect();
        Self { start: first - first % bin, bin, offered: Vec::new(), panels }
    }

    pub(super) fn add(&mut self, decision: &Decision) {
        let count = |bins: &mut Vec<u64>, time: Nanos| {
            // Waits can reach far past the log's end, so times beyond 300 bins are not plotted.
            if let index @ 0..300 = ((time - self.start) / self.bin) as usize {
                bins.resize(bins.len().max(index + 1), 0);
                bins[index] += 1;
            }
        };
        count(&mut self.offered, decision.arrived);
        for (shadow, admitted) in &mut self.panels {
            let event = decision.events.iter().find(|event| Some(event.rule) == *shadow);
            if decision.outcome != Outcome::Reject
                && event.is_none_or(|event| event.outcome() != Outcome::Reject)
            {
                count(
                    admitted,
                    (decision.arrived + decision.wait)
                        .saturating_add(event.map_or(0, |event| event.wait)),
                );
            }
        }
    }
}

pub(super) fn draw(timeline: &Timeline) -> String {
    let series = || timeline.panels.iter().map(|(_, admitted)| admitted).chain([&timeline.offered]);
    let bins = series().map(Vec::len).max().unwrap_or(1);
    let most = series().flatten().copied().max().unwrap_or(1);
    let (right, bottom) = (LEFT + WIDTH, TOP + PANEL * timeline.panels.len() as f64 - 34.0);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 {height}" font-family="sans-serif" font-size="13" fill="#333">
<title>Offered and admitted requests</title>
<rect width="900" height="{height}" fill="#fff"/>
<text x="{LEFT}" y="22">Requests per {bin}, from {start}</text>
<rect x="690" y="11" width="14" height="14" fill="#f3c9a8"/><text x="710" y="22">offered</text>
<rect x="780" y="11" width="14" height="14" fill="#1f6fb2" fill-opacity=".85"/><text x="800" y="22">admitted</text>
"##,
        height = bottom + 34.0,
        bin = Span(timeline.bin),
        start = timestamp::show(timeline.start),
    );
    for (index, (shadow, admitted)) in timeline.panels.iter().enumerate() {
        let top = TOP + PANEL * index as f64;
        let area = |counts: &[u64]| -> String {
            let step = |(bin, count): (usize, &u64)| {
                format!(
                    "V{:.1}H{:.1}",
                    top + HEIGHT * (1.0 - *count as f64 / most as f64),
                    LEFT + WIDTH * (bin + 1) as f64 / bins as f64
                )
            };
            format!(
                "M{LEFT} {0}{1}V{0}Z",
                top + HEIGHT,
                counts.iter().enumerate().map(step).collect::<String>()
            )
        };
        let _ = writeln!(
            svg,
            r##"<text x="{LEFT}" y="{}" font-weight="bold">{}</text><path d="{}" fill="#f3c9a8"/><path d="{}" fill="#1f6fb2" fill-opacity=".85"/>
<path d="M{LEFT} {top}v{HEIGHT}H{right}" fill="none" stroke="#888"/><g text-anchor="end"><text x="58" y="{}">{}</text><text x="58" y="{}">0</text></g>"##,
            top - 7.0,
            shadow.as_deref().unwrap_or("whole policy"),
            area(&timeline.offered),
            area(admitted),
            top + 10.0,
            grouped(most),
            top + HEIGHT,
        );
    }
    let span = timeline.bin.saturating_mul(bins as u64);
    let step = STEPS
        .into_iter()
        .find(|step| span / step < 12)
        .unwrap_or((span / 10).next_multiple_of(DAY).max(DAY));
    for time in (0..=span / step).map(|tick| tick * step) {
        let x = LEFT + WIDTH * time as f64 / span as f64;
        let _ = writeln!(
            svg,
            r##"<path d="M{x:.1} {bottom}v5" stroke="#888"/><text x="{x:.1}" y="{}" text-anchor="middle">{}</text>"##,
            bottom + 20.0,
            Span(time)
        );
    }
    svg + "</svg>\n"
}
