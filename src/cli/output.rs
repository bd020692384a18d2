//! What the commands write to the terminal.

use indicatif::{ProgressBar, ProgressStyle};

pub(super) type Failure = Box<dyn std::error::Error>;

/// Escapes what could move a terminal's cursor, change its colours or reorder a line.
pub(super) fn printable(text: &str) -> String {
    let escape = |c: char| {
        if matches!(c, '"' | '\'' | '\\') { c.to_string() } else { c.escape_debug().to_string() }
    };
    text.chars().map(escape).collect()
}

/// Formats `1234567` as `1,234,567`.
pub(super) fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// A progress bar for `task`. It draws on standard error, and only if that is a terminal.
pub(super) fn progress(task: String, length: Option<u64>) -> ProgressBar {
    let template = if length.is_some() { "{msg} {wide_bar} {percent}%" } else { "{msg} {bytes}" };
    let bar =
        length.map_or_else(ProgressBar::no_length, ProgressBar::new).with_message(printable(&task));
    bar.with_style(
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()),
    )
    .with_finish(indicatif::ProgressFinish::AndClear)
}
