//! Each example does what it says it will.

mod flood;
mod overload;

use std::io::Write;
use std::process::{Command, Stdio};

use futures_util::future::join_all;
use http::Request;

use crate::harness::header;
use crate::support::example::{Example, eventually, program, send};

fn start(name: &str) -> Example {
    Example::start(name, &["127.0.0.1:0"])
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|cause| {
        panic!("{command:?}: {cause}; scripts/test installs what is missing")
    });
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn hyper_and_grpc_refuse_the_fourth() {
    let hyper = start("hyper");
    assert_eq!(
        join_all((0..4).map(|_| hyper.get("/")))
            .await
            .iter()
            .filter(|response| response.status() == 429)
            .count(),
        1
    );
    let grpc = start("grpc");
    assert!(
        output(Command::new(program("grpc")).args(["call", &grpc.url]))
            .starts_with("Serving\nServing\nServing\nResourceExhausted")
    );
}

#[tokio::test]
async fn login_counts_failures_and_a_success_clears_them() {
    let login = start("login");
    let mut statuses = Vec::new();
    for password in ["a", "b", "wonderland", "c", "d", "e", "wonderland"] {
        let request = Request::post(format!("{}/login", login.url))
            .header("content-type", "application/x-www-form-urlencoded");
        statuses.push(
            send(request.body(format!("user=Alice&password={password}")).unwrap()).await.status(),
        );
    }
    assert_eq!(statuses, [401, 401, 200, 401, 401, 401, 429]);
}

#[tokio::test]
async fn login_s_lock_outs_grow() {
    let login = Example::start("login", &["127.0.0.1:0", "1000"]);
    for seconds in ["1", "10"] {
        let guess = async || {
            let request = Request::post(format!("{}/login", login.url))
                .header("content-type", "application/x-www-form-urlencoded");
            send(request.body("user=bob&password=guess".to_owned()).unwrap()).await
        };
        // The first guess that passes again is the first of three.
        eventually("the end of the lock-out", async || guess().await.status() == 401).await;
        // One after the other, since guesses that are still being checked lock nobody out.
        let answers = [guess().await, guess().await, guess().await, guess().await];
        assert_eq!(
            answers.each_ref().map(|answer| header(answer, "retry-after")),
            ["", "", seconds, seconds]
        );
    }
}

#[test]
fn one_429_pauses_all_the_client_s_workers() {
    let report = output(&mut Command::new(program("client")));
    assert!(report.ends_with("succeeded: 40, refused: 1\n"), "{report}");
}

#[test]
fn the_pipeline_s_queue_stays_short_only_when_protected() {
    let last_depth = |flags: &[&str]| {
        let table = output(Command::new(program("pipeline")).args(["--seconds", "2"]).args(flags));
        table.lines().last().unwrap().split_whitespace().nth(1).unwrap().parse::<u32>().unwrap()
    };
    assert!(last_depth(&[]) < 200 && last_depth(&["--unprotected"]) > 200);
}

#[tokio::test]
async fn the_server_s_metrics_equal_what_clients_saw() {
    let mut policy = tempfile::NamedTempFile::new().unwrap();
    let rules = "[[rule]]\nname = 'quota'\nroute = '/status/{code}'\nkey = 'ip'\nrate = '25/d'\n\
                 [[rule]]\nname = 'queue'\nroute = '/sleep/{ms}'\nkey = 'ip'\nconcurrency = 2\nmax_queue = 5\n";
    policy.write_all(rules.as_bytes()).unwrap();
    let server = Example::server(&["--policy", policy.path().to_str().unwrap()]);
    let paths = ["/status/200", "/status/500", "/sleep/50"];
    let seen = join_all(
        (0..90).map(async |number| (number % 3 == 2, server.get(paths[number % 3]).await.status())),
    )
    .await;
    for (rule, is_queue) in [("quota", false), ("queue", true)] {
        let count = |is_refused| {
            seen.iter()
                .filter(|(queue, status)| *queue == is_queue && (*status == 429) == is_refused)
                .count() as f64
        };
        let outcome = async |outcome| {
            server
                .metric(&format!(r#"sluice_requests_total{{rule="{rule}",outcome="{outcome}","#))
                .await
        };
        assert_eq!(
            (outcome("pass").await + outcome("delay").await, outcome("reject").await),
            (count(false), count(true))
        );
        assert_eq!(
            outcome("delay").await,
            server.metric(&format!(r#"sluice_wait_seconds_count{{rule="{rule}","#)).await
        );
    }
    assert_eq!(
        server.metric("sluice_response_failures_total").await,
        seen.iter().filter(|(_, status)| *status == 500).count() as f64
    );
    assert_eq!(
        server.metric("sluice_response_seconds_count").await,
        seen.iter().filter(|(_, status)| *status != 429).count() as f64
    );

    let gauges_read = async |expected| {
        eventually("the gauges", async || {
            (server.metric("sluice_in_progress").await, server.metric("sluice_waiting").await)
                == expected
        })
        .await
    };
    tokio::select! {
        _ = join_all((0..5).map(|_| server.get("/sleep/60000"))) => panic!("they were to hang"),
        () = gauges_read((2.0, 3.0)) => {}
    }
    gauges_read((0.0, 0.0)).await;
    assert!(
        server.metric("process_resident_memory_bytes").await > 1e6
            && server.metric("process_cpu_seconds_total").await > 0.0
    );

    let mut page = tempfile::NamedTempFile::new().unwrap();
    page.write_all(server.get("/metrics").await.body().as_bytes()).unwrap();
    output(
        Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(Stdio::from(page.reopen().unwrap())),
    );

    std::fs::write(policy.path(), "# no limits").unwrap();
    eventually("the reload", async || server.get("/status/201").await.status() == 201).await;
}

#[test]
fn the_alerts_fire_and_stay_quiet_where_they_should() {
    assert!(
        output(Command::new("promtool").args([
            "test",
            "rules",
            concat!(env!("CARGO_MANIFEST_DIR"), "/monitoring/alerts.test.yml")
        ]))
        .contains("SUCCESS")
    );
}
