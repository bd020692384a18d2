//! Random policies and random events through the real layer, on a virtual clock, beside a simple model.
//!
//! Each feature has tests of its own. This one looks for what goes wrong between features, and at
//! transitions. `SIMULATION_SEEDS=N` runs more seeds, and `SIMULATION_SEED=N` begins at that one.
//!
//! | File | Has | To add a store or an event |
//! |---|---|---|
//! | `policies.rs` | valid policies, made from all the policy's words | |
//! | `traffic.rs` | requests, and which rules apply to them | |
//! | `world.rs` | the layer, its calls and the events | a variant of `Event`, and the store in `World::new` |
//! | `model.rs` | what must hold for each key | what the event excuses |

mod model;
mod policies;
mod traffic;
mod world;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use fastrand::Rng;
use tower_sluice::{PolicyReader, Store};

use crate::policies::PolicySpec;
use crate::world::{Totals, World};

const SEEDS: u64 = 400;
const EVENTS: usize = 300;

fn seeds() -> std::ops::Range<u64> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let first = number("SIMULATION_SEED");
    let count = number("SIMULATION_SEEDS").unwrap_or(if first.is_some() { 1 } else { SEEDS });
    first.unwrap_or(0)..first.unwrap_or(0) + count
}

fn run(seed: u64, store: Store, totals: &mut Totals) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _inside = runtime.enter();
    let mut world = World::new(seed, store);
    let result = catch_unwind(AssertUnwindSafe(|| {
        (0..EVENTS).for_each(|_| world.step());
        world.wind_down();
        assert_eq!(runtime.metrics().num_alive_tasks(), 0, "a task is left");
    }));
    if let Err(panic) = result {
        eprintln!("SIMULATION_SEED={seed} failed.\n\n{}", world.history());
        // Dropping its calls could panic again.
        std::mem::forget(world);
        resume_unwind(panic);
    }
    totals.add(world.totals());
}

#[test]
fn in_memory() {
    let mut totals = Totals::default();
    seeds().for_each(|seed| run(seed, Store::memory(), &mut totals));
    println!("{totals:#?}");
    if seeds().end - seeds().start >= SEEDS {
        totals.assert_nothing_is_rare();
    }
}

#[test]
fn the_policies_use_every_word() {
    let texts: String =
        (0..SEEDS).map(|seed| PolicySpec::new(&mut Rng::with_seed(seed)).to_string()).collect();
    let used: BTreeSet<_> = texts.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
    // The error for an unknown word lists the known ones.
    let rule = "[[rule]]\nname = 'a'\nkey = 'ip'\n";
    for table in [
        "@".to_owned(),
        "client_ip = { @ }".to_owned(),
        format!("{rule}@"),
        format!("{rule}breaker = {{ @ }}"),
        format!("{rule}shed = {{ @ }}"),
        format!("{rule}concurrency = {{ @ }}"),
        format!("{rule}rate = '1/s'\nplans.a = {{ @ }}"),
    ] {
        let error =
            PolicyReader::new().parse(&table.replace('@', "zzz = 1")).unwrap_err().to_string();
        let (_, known) = error.split_once("expected one of ").unwrap();
        assert_eq!(known.split(", ").find(|word| !used.contains(word)), None);
    }
}
