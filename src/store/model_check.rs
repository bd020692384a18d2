//! The memory store's own source, compiled again on loom's locks and atomics, and run under every
//! interleaving of its threads with up to three preemptions.
#![expect(dead_code, clippy::duplicate_mod, reason = "the models use a part of the second copy")]

#[path = "memory/blocks.rs"]
mod blocks;
#[path = "memory/eviction.rs"]
mod eviction;
#[path = "memory/flows.rs"]
mod flows;
#[path = "memory/holds.rs"]
mod holds;
#[path = "memory/plan_tags.rs"]
mod plan_tags;
#[path = "memory/queue.rs"]
mod queue;
#[path = "memory/request.rs"]
mod request;
#[path = "memory/shard.rs"]
mod shard;
#[path = "memory/slot_queue.rs"]
mod slot_queue;
#[path = "memory/stats.rs"]
mod stats;
#[path = "memory/store.rs"]
mod store;
#[path = "memory/table.rs"]
mod table;
#[path = "memory/turn_queue.rs"]
mod turn_queue;

mod sync {
    pub(super) use loom::sync::atomic::{AtomicU64, AtomicUsize};
    pub(super) use loom::sync::{Mutex, MutexGuard};

    pub(super) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }
}

use std::sync::Arc;

use super::check::{Check, Decision, Ending, Receipt, Until};
use crate::clock::CachedTime;
use crate::config::{CheckedPlan, CheckedRule};
use crate::time::{FOREVER, SECOND};
use crate::{Key, Limit, ManualClock, Plan, Rate, Rule};
use store::MemoryStore;

fn settings(limit: Limit, max_keys: usize) -> Arc<CheckedRule> {
    Rule::new("model", Key::manual(), limit).max_keys(max_keys).checked().unwrap().into()
}

fn bucket(per_second: u64, burst: u64) -> Limit {
    Limit::token_bucket(Rate::per_second(per_second)).burst(burst)
}

fn memory(rule: &Arc<CheckedRule>) -> Arc<MemoryStore> {
    Arc::new(MemoryStore::new(
        Arc::clone(rule),
        ManualClock::starting_at(std::time::UNIX_EPOCH + std::time::Duration::from_secs(1_000))
            .into(),
    ))
}

/// All keys belong in the first slot, so each lies behind those before it. The store finds the rule's
/// own plan by its place, whatever numbers it names.
fn ask(key: u128, cost: u64, max_wait: u64) -> Check {
    let plan = CheckedPlan::own(&bucket(1, 1).checked().unwrap());
    Check { key: key << 16, tenant: None, cost, plan, max_wait }
}

fn acquire(memory: &MemoryStore, check: Check) -> Decision {
    memory.acquire(&check, &mut CachedTime::default())
}

fn passes(memory: &MemoryStore, key: u128, cost: u64) -> bool {
    matches!(acquire(memory, ask(key, cost, 0)), Decision::Pass(..))
}

fn receipt(answer: &Decision) -> Receipt {
    match answer {
        Decision::Pass(receipt, _) | Decision::Wait(receipt, ..) => *receipt,
        other => panic!("{other:?}"),
    }
}

fn spawn<T: Send + 'static>(
    memory: &Arc<MemoryStore>,
    work: impl FnOnce(&MemoryStore) -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    let memory = Arc::clone(memory);
    loom::thread::Builder::new().stack_size(1 << 17).spawn(move || work(&memory)).unwrap()
}

fn check(model: impl Fn() + Copy + Send + Sync + 'static) {
    let mut checker = loom::model::Builder::new();
    (checker.preemption_bound, checker.max_branches) = (Some(3), 100_000);
    // On a thread with a stack of its own, since loom's first one is small.
    checker.check(move || {
        loom::thread::Builder::new().stack_size(1 << 17).spawn(model).unwrap().join().unwrap()
    });
}

#[test]
fn a_key_that_is_moved_by_an_eviction_loses_no_take() {
    check(|| {
        let memory = memory(&settings(bucket(1, 4), 2));
        assert!(passes(&memory, 1, 1) && passes(&memory, 2, 3));
        let racer = spawn(&memory, |memory| passes(memory, 2, 1));
        assert!(passes(&memory, 3, 3));
        assert_ne!(passes(&memory, 2, 1), racer.join().unwrap());
        assert!(passes(&memory, 3, 1), "a take landed on the key that moved in");
    });
}

#[test]
fn a_swap_never_lands_on_the_next_key_in_its_slot() {
    // The newcomer's word is the same as that of the key it displaces, or is not.
    for newcomer_s_cost in [1, 2] {
        check(move || {
            let memory = memory(&settings(bucket(1, 2), 1));
            assert!(passes(&memory, 1, 1));
            let racer = spawn(&memory, |memory| passes(memory, 1, 1));
            assert!(passes(&memory, 2, newcomer_s_cost) && racer.join().unwrap());
            let remaining = memory.peek(&ask(2, 1, 0)).level.remaining;
            let was_forgotten = remaining == 2;
            assert!(was_forgotten || remaining == 2 - newcomer_s_cost);
        });
    }
}

#[test]
fn a_table_that_grows_loses_no_take() {
    check(|| {
        let memory = memory(&settings(bucket(1, 3), 40));
        // The fourth key makes the table grow.
        (1..4).for_each(|key| assert!(passes(&memory, key << 45, 1)));
        let racer = spawn(&memory, |memory| passes(memory, 1 << 45, 2));
        assert!(
            passes(&memory, 4 << 45, 1) && racer.join().unwrap() && !passes(&memory, 1 << 45, 1)
        );
    });
}

#[test]
fn a_change_of_plan_loses_no_take() {
    check(|| {
        let plan = Plan::rate(Rate::per_second(700_000_001)).burst(3);
        let rule = Rule::new("model", Key::manual(), bucket(3, 3)).plans([("fast", plan)]);
        let rule = Arc::new(rule.max_keys(2).checked().unwrap());
        let memory = memory(&rule);
        assert!(passes(&memory, 1, 1));
        let racer = spawn(&memory, |memory| passes(memory, 1, 1));
        let fast = Check { plan: rule.plans.named(b"fast").unwrap().unwrap(), ..ask(1, 1, 0) };
        assert!(matches!(acquire(&memory, fast), Decision::Pass(..)));
        assert!(racer.join().unwrap() && !passes(&memory, 1, 1));
    });
}

#[test]
fn a_reload_loses_no_take() {
    check(|| {
        let (old, new) = (settings(bucket(3, 3), 2), settings(bucket(700_000_001, 3), 2));
        let memory = memory(&old);
        assert!(passes(&memory, 1, 1));
        let racer = spawn(&memory, |memory| passes(memory, 1, 1));
        let reloaded = memory.carry_over(new);
        assert!(passes(&reloaded, 1, 1) && racer.join().unwrap() && !passes(&reloaded, 1, 1));
    });
}

#[test]
fn waiters_who_race_never_share_a_turn_and_leave_no_queue() {
    check(|| {
        let memory = memory(&settings(bucket(1, 1), 2));
        assert!(passes(&memory, 1, 1));
        let racer = spawn(&memory, |memory| receipt(&acquire(memory, ask(1, 1, FOREVER))));
        let receipts = [receipt(&acquire(&memory, ask(1, 1, FOREVER))), racer.join().unwrap()];
        assert_eq!(receipts[0].booking.turn.abs_diff(receipts[1].booking.turn), SECOND);
        let leavers = receipts.map(|receipt| {
            spawn(&memory, move |memory| memory.end(&ask(1, 1, 0), receipt, Ending::Refund))
        });
        leavers.into_iter().for_each(|leaver| leaver.join().unwrap());
        assert_eq!(memory.peek(&ask(1, 1, 0)).wait, SECOND);
    });
}

#[test]
fn a_slot_handed_to_a_waiter_who_is_leaving_goes_to_the_next() {
    check(|| {
        let memory = memory(&settings(Limit::concurrency(1), 2));
        let [holder, leaver, next] = [(); 3].map(|()| acquire(&memory, ask(1, 1, FOREVER)));
        let ends = [&holder, &leaver].map(receipt).map(|receipt| {
            spawn(&memory, move |memory| memory.end(&ask(1, 1, 0), receipt, Ending::Refund))
        });
        assert!(!passes(&memory, 1, 1));
        ends.into_iter().for_each(|end| end.join().unwrap());
        let Decision::Wait(receipt, _, Until::Signalled { mut signal, .. }) = next else {
            panic!("it was to wait")
        };
        assert!(signal.try_recv().is_ok() && !passes(&memory, 1, 1));
        memory.end(&ask(1, 1, 0), receipt, Ending::Refund);
        assert!(passes(&memory, 1, 1));
    });
}
