//! `sluice size`. What it prints is a policy, with the reasoning in comments.

use std::io::Write;

use super::output::{Failure, grouped};
use crate::config::limit::Limit;
use crate::config::rate::Rate;
use crate::config::units::{Span, parse_duration};
use crate::time::{Nanos, SECOND, scale_up};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Requests a second that the downstream can take
    #[arg(long, value_name = "N", value_parser = per_second())]
    capacity: u64,
    /// The share of the capacity to use as the rate, in percent, at most 80
    #[arg(long, value_name = "PERCENT", default_value_t = 70, value_parser = clap::value_parser!(u64).range(1..=80))]
    share: u64,
    /// Judge this rate, a second, instead of suggesting one
    #[arg(long, value_name = "N", value_parser = per_second(), conflicts_with = "share")]
    rate: Option<u64>,
    /// Judge this burst instead of suggesting one
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1 << 53), conflicts_with = "peak")]
    burst: Option<u64>,
    /// Requests a second in a peak that the burst should absorb
    #[arg(long, value_name = "N", value_parser = per_second())]
    peak: Option<u64>,
    /// How long that peak lasts
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = length, requires = "peak")]
    peak_for: Nanos,
}

fn per_second() -> clap::builder::RangedU64ValueParser {
    clap::value_parser!(u64).range(1..=1_000_000_000)
}

fn length(text: &str) -> Result<Nanos, &'static str> {
    parse_duration(text).ok_or("expected a time with its unit, such as 500ms, 1s or 2min")
}

pub(super) fn run(arguments: &Arguments, out: &mut impl Write) -> Result<(), Failure> {
    let Arguments { capacity, share, peak, peak_for, .. } = *arguments;
    // The rate is counted in hundredths of a request a second, so that a small capacity gets its true share.
    let hundredths = arguments.rate.map_or(capacity * share, |rate| rate * 100);
    let hundredths = if hundredths >= 1_000 { hundredths / 100 * 100 } else { hundredths };
    let rate: Rate = format!("{}.{:02}/s", hundredths / 100, hundredths % 100).parse()?;
    let (burst, why) = match (arguments.burst, peak) {
        (Some(burst), _) => (burst, "as given".to_owned()),
        (None, Some(peak)) => {
            let excess = scale_up((peak * 100).saturating_sub(hundredths), peak_for, 100 * SECOND);
            (
                excess.max(1),
                format!("enough to absorb {} a second for {}", grouped(peak), Span(peak_for)),
            )
        }
        (None, None) => ((hundredths * 3 / 200).max(1), "1.5 times the rate".to_owned()),
    };
    Limit::token_bucket(rate).burst(burst).checked()?;
    let whole_rate = hundredths.div_ceil(100);
    let worst = burst + whole_rate;

    writeln!(
        out,
        "# Rate: {rate}, which is {}% of a capacity of {} a second.",
        (hundredths + capacity / 2) / capacity,
        grouped(capacity)
    )?;
    writeln!(out, "# Burst: {}, {why}.", grouped(burst))?;
    writeln!(
        out,
        "# Worst second: the downstream can see {} requests (burst + rate).",
        grouped(worst)
    )?;
    if hundredths > capacity * 80 {
        writeln!(
            out,
            "# Warning: the rate is above 80% of the capacity, which leaves little room to catch up."
        )?;
    }
    if worst > capacity {
        writeln!(
            out,
            "# Warning: that is over capacity, so a spike of up to {} goes straight through.",
            grouped(worst)
        )?;
        if capacity > whole_rate {
            writeln!(
                out,
                "#   A burst of {} stays within it; add max_wait to delay the rest of a spike.",
                grouped(capacity - whole_rate)
            )?;
        }
    }
    Ok(writeln!(
        out,
        "\n[[rule]]\nname = \"downstream\"\nkey = \"global\"\nrate = \"{rate}\"\nburst = {burst}"
    )?)
}
