//! Whole programs: `sluice check` and `replay`, and the example server under `wrk`.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::decisions::address;
use crate::measure::{compare, memory_of, time_each};

const BY_ADDRESS: &str = r#"
[[rule]]
name = "per-ip"
key = "ip"
rate = "1/2s"
burst = 10
"#;
const WAITING_ROUTE: &str = r#"
[[rule]]
name = "search"
route = "GET /search/{*rest}"
key = "ip"
rate = "1/5s"
max_wait = "10s"
"#;

/// Each ratio is how much longer ten times the policy takes.
pub fn check() {
    fn each(count: usize, line: impl Fn(usize) -> String) -> String {
        (0..count).map(line).collect()
    }
    const RULE: &str = "[[rule]]\nname = 'a'\nrate = '9/s'\n";
    let rules = |count| {
        each(count, |number| {
            let key = ["ip", "bearer"][number % 2];
            format!(
                "[[rule]]\nname = 'r{number}'\nkey = '{key}'\nrate = '9/s'\nroute = '/r{number}'\n"
            )
        })
    };
    let routes = |count: usize| {
        let routes = each(5 * count, |number| format!("'/r{number}-{{id}}',\n"));
        format!("{RULE}key = 'ip'\nroute = [{routes}]")
    };
    let plans = |count: usize| {
        let plans =
            each(5 * count, |number| format!("plans.p{number} = {{ rate = '{number}/s' }}\n"));
        format!("{RULE}key = 'manual'\n{plans}")
    };
    let checking = |text: String| {
        let policy = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&policy, text).unwrap();
        move || {
            let mut sluice = Command::new(env!("CARGO_BIN_EXE_sluice"));
            sluice.arg("check").arg(policy.path()).stdout(Stdio::null());
            time_each(1, || assert!(sluice.status().unwrap().success()))
        }
    };
    for (name, small, large) in [
        ("1,000 rules against 10,000", rules(1000), rules(10_000)),
        ("5,000 routes against 50,000", routes(1000), routes(10_000)),
        ("5,000 plans against 50,000", plans(1000), plans(10_000)),
    ] {
        compare(name, 3, checking(small), checking(large));
    }
}

/// Each log is replayed at two sizes, to show that time and memory grow in step.
pub fn replay() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    for lines in [1_000_000, 10_000_000] {
        write_log(&log, lines, access_line);
        time_replay("one rule by address", BY_ADDRESS, &log, lines);
        time_replay("and a route that waits", &[BY_ADDRESS, WAITING_ROUTE].concat(), &log, lines);
    }
    for lines in [300_000, 3_000_000] {
        write_log(&log, lines, caddy_line);
        time_replay("Caddy's JSON, one rule by address", BY_ADDRESS, &log, lines);
    }
}

fn access_line(client: &str, second: usize, path: &str) -> String {
    let (hour, minute, second) = (second / 3600, second / 60 % 60, second % 60);
    format!(
        r#"{client} - - [17/May/2025:{hour:02}:{minute:02}:{second:02} +0000] "GET {path} HTTP/1.1" 200 5123 "-" "Mozilla/5.0 (X11; Linux x86_64)""#
    )
}

fn caddy_line(client: &str, second: usize, path: &str) -> String {
    let time = 1_747_440_000 + second;
    format!(
        r#"{{"level":"info","ts":{time}.524,"logger":"http.log.access.log0","msg":"handled request","request":{{"remote_ip":"{client}","remote_port":"50000","client_ip":"{client}","proto":"HTTP/1.1","method":"GET","host":"www.example.com","uri":"{path}","headers":{{"User-Agent":["Mozilla/5.0 (X11; Linux x86_64)"],"Accept":["*/*"]}}}},"bytes_read":0,"user_id":"","duration":0.0213,"size":5123,"status":200,"resp_headers":{{"Server":["Caddy"]}}}}"#
    )
}

/// A day of traffic, out of order by up to a minute, from a few heavy and many light clients.
fn write_log(log: &Path, lines: usize, layout: fn(&str, usize, &str) -> String) {
    let mut file = BufWriter::new(std::fs::File::create(log).unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    for line in 0..lines {
        let second = line * 86_000 / lines + random.usize(..60);
        let clients = if random.usize(..10) == 0 { 20 } else { 200_000 };
        let client = address(random.usize(..clients)).to_string();
        let section = ["search", "articles", "images", "users"][line % 4];
        let path = format!("/{section}/2025/item-{line}.html");
        writeln!(file, "{}", layout(&client, second, &path)).unwrap();
    }
    file.flush().unwrap();
}

fn time_replay(name: &str, rules: &str, log: &Path, lines: usize) {
    let policy = log.with_file_name("policy.toml");
    std::fs::write(&policy, rules).unwrap();
    let started = Instant::now();
    let mut sluice = Command::new(env!("CARGO_BIN_EXE_sluice"))
        .args(["replay", "--json", "--policy"])
        .args([&policy, log])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut peak = 0;
    while sluice.try_wait().unwrap().is_none() {
        peak = peak.max(memory_of(sluice.id()));
        std::thread::sleep(Duration::from_millis(50));
    }
    let seconds = started.elapsed().as_secs_f64();
    let report: serde_json::Value =
        serde_json::from_slice(&sluice.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(report["requests"], lines);
    println!(
        "{name}, {lines} lines: {:.0} a second, {} MB at most",
        lines as f64 / seconds,
        peak / 1_000_000
    );
}

pub fn server_under_wrk() {
    assert!(Command::new("wrk").arg("--version").output().is_ok(), "this section needs wrk");
    let build = ["build", "--profile", "bench", "--example", "server", "--all-features"];
    // Build scripts watch these, which cargo has set for us, and would run again.
    let is_ours = |name: &str| name.starts_with("CARGO_PKG") || name.starts_with("CARGO_MANIFEST");
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .env_clear()
        .envs(std::env::vars_os().filter(|(name, _)| !is_ours(&name.to_string_lossy())));
    assert!(cargo.args(build).stderr(Stdio::null()).status().unwrap().success());
    let program = Path::new(env!("CARGO_BIN_EXE_sluice")).with_file_name("examples").join("server");
    let policy = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/server/twenty-rules.toml");
    let clients = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/clients.lua");

    let per_request = |flags: &[&str]| {
        let mut server = Command::new(&program)
            .args(["--listen", "127.0.0.1:0"])
            .args(flags)
            .env("TOKIO_WORKER_THREADS", "1")
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
        let greeting = lines.next().unwrap().unwrap();
        let output = Command::new("wrk")
            .args([
                "-t1",
                "-c32",
                "-d2s",
                "-s",
                clients,
                greeting.split_whitespace().last().unwrap(),
            ])
            .output();
        server.kill().unwrap();
        server.wait().unwrap();
        let output = String::from_utf8(output.unwrap().stdout).unwrap();
        assert!(!output.contains("Non-2xx"), "{output}");
        1e9 / output
            .split("Requests/sec:")
            .nth(1)
            .unwrap()
            .split_whitespace()
            .next()
            .unwrap()
            .parse::<f64>()
            .unwrap()
    };
    compare(
        "twenty rules, against no layer",
        5,
        || per_request(&["--policy", policy]),
        || per_request(&["--no-layer"]),
    );
}
