//! Two sides, interleaved, so that a noisy moment hits both alike.

use std::time::Instant;

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn geometric_mean(ratios: &[f64]) -> f64 {
    (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
}

pub fn lowest(ratios: &[f64]) -> f64 {
    ratios.iter().copied().fold(f64::MAX, f64::min)
}

/// Nanoseconds for each of `count` operations that `work` does.
pub fn time_each(count: usize, work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_nanos() as f64 / count as f64
}

/// Each side returns its nanoseconds per operation. After one round to warm up they take turns going
/// first. Prints the medians, and returns the median of the rounds' ratios: above 1, ours is faster.
pub fn compare(
    name: &str,
    rounds: usize,
    mut ours: impl FnMut() -> f64,
    mut theirs: impl FnMut() -> f64,
) -> f64 {
    let mut round = |number: usize| {
        if number.is_multiple_of(2) {
            (ours(), theirs())
        } else {
            let theirs = theirs();
            (ours(), theirs)
        }
    };
    round(1);
    let pairs: Vec<_> = (0..rounds).map(round).collect();
    let of = |value: fn(&(f64, f64)) -> f64| median(pairs.iter().map(value).collect());
    let ratio = of(|(ours, theirs)| theirs / ours);
    println!(
        "{name:<46} {:>9.1} ns against {:>9.1} ns  {ratio:>6.2}x",
        of(|pair| pair.0),
        of(|pair| pair.1)
    );
    ratio
}

/// Resident bytes.
pub fn memory_of(process: u32) -> u64 {
    let (mut system, process) = (sysinfo::System::new().unwrap(), sysinfo::Pid::from_u32(process));
    let memory = sysinfo::ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(sysinfo::ProcessesToUpdate::Some(&[process]), false, memory);
    system.process(process).map_or(0, sysinfo::Process::memory)
}
