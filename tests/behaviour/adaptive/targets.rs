//! What the defaults must achieve in the simulation. The benchmark's `adaptive` section runs more seeds.

use super::layer_gate::LayerGate;
use super::simulation::*;

fn run(scenario: Scenario) -> Outcome {
    // The spans would drown the figures in a failure's message.
    Outcome { spans: Vec::new(), ..scenario.run(1, LayerGate::new) }
}

#[track_caller]
fn assert_meets_targets(scenario: Scenario) -> Outcome {
    let outcome = run(scenario);
    assert!(outcome.goodput >= 0.95, "{outcome:?}");
    // The limit waits for evidence, so a queue builds at the start of an overload.
    let p99 = if scenario.measured_from == 0.0 { 3.5 } else { 1.4 };
    assert!(outcome.median <= 1.6 && outcome.p99 <= p99, "{outcome:?}");
    assert!(outcome.settled_in <= 15.0, "{outcome:?}");
    outcome
}

/// For a backend of 20 workers, whose limit may fall to 1.
#[track_caller]
fn assert_stays_off_the_floor(scenario: Scenario, goodput: f64) {
    let outcome = run(scenario);
    assert!(outcome.lowest_limit >= 5, "{outcome:?}");
    assert!(outcome.goodput >= goodput && outcome.median <= 1.6, "{outcome:?}");
}

#[test]
fn a_cold_start_under_overload_finds_the_capacity() {
    assert_meets_targets(A);
}

#[test]
fn so_it_does_where_requests_share_the_processor() {
    assert_meets_targets(A_SHARED);
}

#[test]
fn the_limit_follows_workers_that_go_and_come_back() {
    assert_meets_targets(B);
}

#[test]
fn work_that_becomes_three_times_slower_is_learnt() {
    assert_meets_targets(C);
}

#[test]
fn work_that_becomes_a_third_slower_is_not_taken_for_a_queue() {
    assert_meets_targets(Scenario { changes: &[(60.0, 20, 1.35)], ..WARM });
}

#[test]
fn a_mix_of_quick_and_slow_requests_is_not_taken_for_overload() {
    let outcome = run(D);
    assert!(outcome.refused <= 0.001, "{outcome:?}");
}

#[test]
fn a_service_at_85_percent_is_left_alone() {
    let outcome = run(NEARLY_FULL);
    assert!(outcome.refused <= 0.003, "{outcome:?}");
}

#[test]
fn a_large_pool_is_filled_quickly() {
    assert_meets_targets(E);
}

#[test]
fn a_small_slow_pool_settles_within_120_latencies() {
    // The first two minutes of waiting for evidence are 3% of the hour, so they set the 99th percentile.
    let outcome = run(F);
    assert!(outcome.goodput >= 0.95 && outcome.median <= 1.6 && outcome.p99 <= 5.0, "{outcome:?}");
    assert!(outcome.settled_in <= 120.0 * F.work, "{outcome:?}");
}

#[test]
fn four_instances_share_a_backend_with_no_messages() {
    // The one that joins late never sees latency rise, so it refuses nothing and the others make room.
    let outcome = run(G);
    assert!(outcome.goodput >= 0.95 && outcome.median <= 3.5, "{outcome:?}");
    assert!(outcome.least_share >= 0.2, "{outcome:?}");
}

#[test]
fn initial_limits_that_add_up_to_a_queue_do_not_make_it_usual() {
    let gate = |date| LayerGate::within(tower_sluice::Adaptive::new().initial(20), date);
    // The fourth instance joins as this ends.
    let outcome = Scenario { duration: 60.0, measured_from: 30.0, ..G }.run(1, gate);
    assert!(
        outcome.goodput >= 0.95 && outcome.median <= 2.0,
        "{}, {}",
        outcome.goodput,
        outcome.median
    );
}

#[test]
fn an_hour_of_overload_does_not_become_normal() {
    assert_meets_targets(H);
}

#[test]
fn retries_other_traffic_and_hang_ups_cost_nothing() {
    for scenario in [RETRIES, OTHER_TRAFFIC, HANG_UPS] {
        assert!(assert_meets_targets(scenario).lowest_limit >= 5);
    }
}

#[test]
fn a_steady_share_of_errors_costs_nothing() {
    for scenario in [STEADY_500, STEADY_503] {
        assert!(assert_meets_targets(scenario).lowest_limit >= 5);
    }
}

#[test]
fn a_steady_share_of_errors_hardly_holds_up_a_light_load() {
    for status in [429, 500, 503, 504] {
        let outcome = run(Scenario { load: 0.5, faults: (0.3, status), ..WARM });
        assert!(outcome.refused <= 0.001 && outcome.lowest_limit >= 20, "{status}: {outcome:?}");
    }
}

#[test]
fn streamed_bodies_and_slow_readers_cost_nothing() {
    assert_stays_off_the_floor(STREAMS, 0.95);
    assert_stays_off_the_floor(SLOW_READERS, 0.95);
}

#[test]
fn gaps_between_bursts_do_not_pull_the_limit_down() {
    assert_stays_off_the_floor(BURSTS, 0.88);
    assert_eq!(run(Scenario { load: 0.5, ..BURSTS }).refused, 0.0);
}

#[test]
fn a_backend_that_sheds_its_excess_is_spared_most_of_it() {
    let outcome = run(SHEDDING);
    // With no limit it would turn away two requests in three.
    assert!(outcome.failed <= 0.1 && outcome.goodput >= 0.88, "{outcome:?}");
}

#[test]
fn an_outage_closes_the_limit_and_its_end_opens_it() {
    let outcome = OUTAGE.run(1, LayerGate::new);
    assert_eq!(outcome.spans[58].limit, 1);
    assert!(outcome.settled_in <= 15.0, "{}", outcome.settled_in);
}

#[test]
fn a_single_worker_is_found_from_a_cold_start() {
    let outcome =
        run(Scenario { workers: 1, work: 0.1, duration: 240.0, measured_from: 90.0, ..A });
    assert!(outcome.goodput >= 0.9 && outcome.median <= 2.5, "{outcome:?}");
}
