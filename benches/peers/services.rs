//! The adaptive limit beside no limiter and the best fixed limit, before the services that the tests model.

use tower_sluice::Rule;

use crate::backend::Preamble;
use crate::measure::{lowest, median};
use crate::workloads::*;

const SEEDS: u64 = 5;
const FIXED_LIMITS: [u64; 11] = [24, 36, 44, 52, 64, 96, 128, 192, 270, 330, 400];

/// The median over the seeds, and each seed's figure.
fn percent(workload: Workload, rule: Option<&Rule>, of: fn(Tally) -> f64) -> (f64, Vec<f64>) {
    let run = |seed| 100.0 * of(Traffic::new(workload, seed).run(rule.cloned()));
    let values: Vec<_> = (1..=SEEDS).map(run).collect();
    (median(values.clone()), values)
}

pub fn on_virtual_time() {
    println!("The median of {SEEDS} seeds, and the worst in brackets.\n\nRefused, in percent:");
    for (name, workload) in HEALTHY {
        let (usual, all) = percent(workload, Some(&adaptive()), |tally| tally.refused);
        println!("  {name:<52}{usual:>6.2} ({:.2})", all.into_iter().fold(0.0, f64::max));
    }

    println!(
        "\n{:<54}{:>6}{:>16}{:>14}",
        "Served promptly, in percent:", "none", "fixed (slots)", "adaptive"
    );
    for (name, _, workload) in OVERLOADED {
        let prompt = |rule: Option<Rule>| percent(workload, rule.as_ref(), |tally| tally.prompt);
        let each = FIXED_LIMITS.iter().map(|slots| (prompt(Some(fixed(*slots))).0, slots));
        let (best, slots) = each.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        let (none, (usual, all)) = (prompt(None).0, prompt(Some(adaptive())));
        println!(
            "  {name:<52}{none:>6.1}{best:>10.1} ({slots:>3}){usual:>7.1} ({:.1})",
            lowest(&all)
        );
    }

    println!("\nQuiet tenants of the LLM at 2× that are served promptly, in percent:");
    for (name, rule) in [("adaptive", adaptive()), ("with `fair_by` and `max_wait`", fair())] {
        let (usual, all) =
            percent(|t| llm_at_twice(t, Preamble::None), Some(&rule), |tally| tally.quiet_prompt);
        println!("  {name:<52}{usual:>6.1} ({:.1})", lowest(&all));
    }
}
