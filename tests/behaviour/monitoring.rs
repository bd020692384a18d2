use std::sync::{Arc, Mutex};

use tower_sluice::{Key, Outcome, Rule};

use crate::harness::*;

#[test]
fn the_snapshot_counts_each_outcome_and_its_gauges_return_to_zero() {
    let app =
        App::with(policy([per_ip(bucket(2)).max_queue(3)]), |layer| layer.time_responses(true));
    let mut calls: Vec<_> = (0..7).map(|_| app.call(get("/").header("x-status", 500))).collect();
    assert_eq!((app.layer.snapshot().in_progress, app.layer.snapshot().rules[0].waiting), (2, 3));
    drop(calls.remove(4));
    app.clock.advance(ms(100));
    app.finish(calls);
    let snapshot = app.layer.snapshot();
    let rule = &snapshot.rules[0];
    assert_eq!(
        (rule.passed, rule.delayed, rule.rejected, rule.cancelled, rule.waiting, rule.keys),
        (2, 2, 2, 1, 0, 1)
    );
    assert_eq!((rule.waits.mean(), rule.waits.longest()), (ms(750), ms(1000)));
    assert_eq!(
        (
            snapshot.in_progress,
            snapshot.failures,
            snapshot.response_times.mean(),
            snapshot.response_times.longest()
        ),
        (0, 4, ms(50), ms(100))
    );
}

#[test]
fn events_show_addresses_and_hide_secrets() {
    let events = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&events);
    let rules = [
        Rule::new("wait", Key::ip(), bucket(1)).max_queue(1),
        once(Key::bearer().and(Key::extension::<String>())).shadow(true),
    ];
    let log = logged(|| {
        let app = App::with(policy(rules), |layer| {
            layer.on_event(move |event| {
                seen.lock().unwrap().push((
                    event.key().to_owned(),
                    event.outcome(),
                    event.is_shadow(),
                ))
            })
        });
        app.finish([(); 2].map(|()| {
            app.call(
                from("2001:db8::1")
                    .header("authorization", "Bearer secret")
                    .extension("<b>\nERROR forged".to_owned()),
            )
        }));
    });
    let expected = [
        ("2001:db8::/56".to_owned(), Outcome::Delay, false),
        ("#2bb80d53 \"<b>\nERROR forged\"".to_owned(), Outcome::Reject, true),
    ];
    assert_eq!(*events.lock().unwrap(), expected);
    assert!(
        log.lines().count() == 1 && log.contains(r"<b>\nERROR") && !log.contains("secret"),
        "{log}"
    );
}

#[test]
fn the_most_rejected_key_survives_a_flood_of_others() {
    let app = App::with(policy([per_ip(bucket(0))]), |layer| layer.most_rejected(2));
    for other in 0..3000 {
        app.status(from(&format!("10.0.{}.{}", other / 250, other % 250)));
        app.passing(usize::from(other % 5 == 0), || get("/"));
    }
    let most_rejected = &app.layer.snapshot().rules[0].most_rejected;
    assert_eq!(
        (most_rejected.len(), &*most_rejected[0].key, most_rejected[0].rejected),
        (2, "192.0.2.1", 600)
    );
}

#[test]
fn reaching_the_key_cap_is_logged_once() {
    let log = logged(|| {
        let (limiter, _) = limiter(manual(bucket(1)).max_keys(4));
        (0..100).for_each(|key| drop(limiter.try_acquire_sync(key, 1)));
    });
    assert_eq!(log.matches("max_keys").count(), 1);
}

#[cfg(feature = "metrics")]
#[test]
fn a_recorder_installed_late_still_gets_the_totals() {
    let app = App::with(policy([per_ip(bucket(2)), once(Key::ip()).shadow(true)]), |layer| {
        layer.metrics("api")
    });
    app.volley(5);
    app.layer.publish_metrics();
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || app.layer.publish_metrics());
    let page = recorder.handle().render();
    for sample in [
        r#"{rule="per-ip",outcome="pass",layer="api"} 2"#,
        r#"{rule="per-ip",outcome="reject",layer="api"} 3"#,
        r#"{rule="once",outcome="shadow_reject",layer="api"} 1"#,
    ] {
        assert!(page.contains(&format!("sluice_requests_total{sample}\n")), "{page}");
    }
}

#[cfg(feature = "metrics")]
#[test]
fn counters_keep_layers_apart_and_go_on_when_a_rule_comes_back() {
    let rules = || policy([per_ip(bucket(9))]);
    let [first, second] =
        ["first", "second"].map(|name| App::with(rules(), |layer| layer.metrics(name)));
    first.volley(5);
    second.volley(3);
    for policy in [policy([]), rules()] {
        first.layer.publish_metrics();
        first.layer.reload(policy.build().unwrap()).unwrap();
    }
    first.volley(2);
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    for (app, sample) in [(first, r#"layer="first"} 7"#), (second, r#"layer="second"} 3"#)] {
        metrics::with_local_recorder(&recorder, || app.layer.publish_metrics());
        let page = recorder.handle().render();
        assert!(page.contains(&format!("outcome=\"pass\",{sample}\n")), "{page}");
    }
}

#[test]
fn a_wait_that_would_not_help_is_none() {
    let (sender, waits) = std::sync::mpsc::channel();
    let app = App::with(policy([per_ip(bucket(0))]), |layer| {
        layer.on_event(move |event| sender.send(event.wait()).unwrap())
    });
    app.volley(1);
    let usage = now(app.layer.limiter("per-ip").unwrap().usage("192.0.2.1")).unwrap();
    assert_eq!((waits.try_recv(), usage.wait()), (Ok(None), None));
}

#[test]
fn no_count_is_lost_among_more_threads_than_stripes() {
    let (limiter, _) = limiter(manual(bucket(100_000)));
    std::thread::scope(|scope| {
        for _ in 0..300 {
            scope.spawn(|| (0..500).for_each(|_| drop(limiter.try_acquire_sync((), 1))));
        }
    });
    let rule = &limiter.snapshot().rules[0];
    assert_eq!((rule.passed, rule.rejected), (100_000, 50_000));
}
