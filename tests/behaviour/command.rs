//! The `sluice` program.

mod logs;

use std::io::Write;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::traces;

const POLICY: &str = "[[rule]]\nname = 'r'\nkey = 'ip'\nrate = '1/2s'\nmax_wait = '2s'";
const DECISIONS: &str = "pass,0.000000, delay,1.500000,r reject,0.000000,r";

struct Run {
    succeeded: bool,
    out: String,
    err: String,
    folder: tempfile::TempDir,
}

/// Runs in a folder that holds the files `policy` and `log`. The log is standard input too.
fn sluice(arguments: &str, policy: &str, log: impl AsRef<[u8]>) -> Run {
    sluice_with(&arguments.split(' ').collect::<Vec<_>>(), policy, log)
}

fn sluice_with(arguments: &[&str], policy: &str, log: impl AsRef<[u8]>) -> Run {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("policy"), policy).unwrap();
    std::fs::write(folder.path().join("log"), log).unwrap();
    let input = std::fs::File::open(folder.path().join("log")).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_sluice"))
        .args(arguments)
        .current_dir(&folder)
        .stdin(input)
        .output()
        .unwrap();
    assert!(matches!(output.status.code(), Some(0..=2)));
    Run {
        succeeded: output.status.success(),
        out: String::from_utf8(output.stdout).unwrap(),
        err: String::from_utf8(output.stderr).unwrap(),
        folder,
    }
}

fn decisions(policy: &str, log: impl AsRef<[u8]>) -> String {
    let run = sluice("replay --policy policy --decisions log", policy, log);
    assert_eq!(run.err, "");
    run.out.lines().skip(1).map(|row| row.split_once(',').unwrap().1).collect::<Vec<_>>().join(" ")
}

pub fn summary(policy: &str, log: impl AsRef<[u8]>) -> Value {
    serde_json::from_str(&sluice("replay --policy policy --json", policy, log).out).unwrap()
}

#[test]
fn the_traces_pass_through_replay() {
    for name in traces::NAMES {
        let [policy, log] = ["toml", "csv"]
            .map(|extension| std::fs::read_to_string(traces::path(name, extension)).unwrap());
        let wait = |row: &str| {
            (!row.starts_with("reject")).then(|| row.split(',').nth(1).unwrap().parse().unwrap())
        };
        traces::assert_matches(
            name,
            &decisions(&policy, log).split(' ').map(wait).collect::<Vec<_>>(),
        );
    }
}

#[test]
fn csv_as_people_save_it_gives_the_same_decisions() {
    let clean = "time,ip\n1800000000,192.0.2.1\n1800000000.5,192.0.2.1\n1800000001,192.0.2.1\n";
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(clean.as_bytes()).unwrap();
    for log in [
        clean.into(),
        gzip.finish().unwrap(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).into(),
        format!("\u{feff}{}", clean.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect(),
        "Traffic by time;\n;\n TIME ;IP\n1800000000;192.0.2.1;\n\n1800000000,5;192.0.2.1\n;;\n1800000001;192.0.2.1:80".into(),
        "ip,note,time\n192.0.2.1,\"two\nlines\",2027-01-15T09:00:01+01:00\n192.0.2.1,5\" disk,2027-01-15 08:00:00\nip,note,time\n192.0.2.1,,\"2027/01/15 08:00:00,5 UTC\"".into(),
    ] as [Vec<u8>; 6] {
        assert_eq!(decisions(POLICY, &log), DECISIONS, "{}", String::from_utf8_lossy(&log));
    }
}

#[test]
fn access_logs_are_sorted_and_bad_lines_shown() {
    let log = concat!(
        "192.0.2.1 - - [17/May/2015:10:05:04 +0000] \"GET /a?token=secret HTTP/1.1\" 200 5 \"-\" \"cut off\n",
        "nonsense with a secret\n",
        "site:80 192.0.2.1 - b [ob] [17/May/2015:12:05:03 +0200] \"GET /\\\"b HTTP/1.1\" 200 - \"-\" \"curl\" 0.003 extra\n",
        "192.0.2.1 - - [17/May/2015:10:05:04 +0000] \"GET /c\" 404 0\n",
    );
    let run = sluice("replay --policy policy --decisions", POLICY, log);
    assert_eq!(
        run.out,
        "line,outcome,wait,rule\n3,pass,0.000000,\n1,delay,1.000000,r\n4,reject,0.000000,r\n"
    );
    assert_eq!(
        run.err,
        "1 unreadable line was skipped:\n  standard input, line 2: has no [time]\n"
    );
    let report = summary(POLICY, log);
    assert_eq!(
        report["rules"][0]["most_rejected"],
        json!([{ "key": "192.0.2.1", "rejected": 1, "delayed": 1 }])
    );
    assert_eq!(
        [
            &report["busiest_second_offered"]["requests"],
            &report["busiest_second_admitted"]["requests"]
        ],
        [2, 1]
    );
    assert_eq!(
        report["rules"][0]["wait_seconds"],
        json!({ "median": 1.0, "p99": 1.0, "longest": 1.0 })
    );
    assert!(sluice("replay --policy policy log log", POLICY, log).out.starts_with("6 requests"));
}

#[test]
fn what_cannot_be_read_is_an_error_that_names_the_cause() {
    let long = "x".repeat(300_000);
    for (log, expected) in [
        ("", "no readable line"),
        ("time\n01/02/2024 10:00", "starts with the year"),
        ("time\n20250304100000", "Unix seconds"),
        ("time,ip\n1,5,192.0.2.1", "3 fields"),
        ("time,duration\n1,\"1,500\"", "`duration` is"),
        ("time,time\n1,2", "twice"),
        (&long, "longer than 256 KiB"),
    ] {
        let run = sluice("replay --policy policy log", POLICY, log);
        assert!(!run.succeeded && run.err.contains(expected), "{}", run.err);
    }
    assert!(sluice("replay --policy policy", POLICY, "time\n45730.5").out.contains("spreadsheet"));
    assert_eq!(summary(POLICY, "time,ip\n1,\"192.0.2.1\n2,192.0.2.1\n3,192.0.2.1")["requests"], 2);
}

#[test]
fn durations_statuses_and_gauges_drive_their_rules() {
    let rule = |limit: &str| format!("[[rule]]\nname = 'r'\nkey = 'global'\n{limit}");
    assert_eq!(
        decisions(&rule("concurrency = 1\nmax_queue = 1"), "time,duration\n0,2\n0.5,5e-05\n1,1"),
        DECISIONS
    );
    assert_eq!(
        decisions(
            &rule("shed = { gauge = 'g', from = 0, to = 1 }\nmax_wait = '9s'"),
            "time,custom:g\n0,5\n2,0"
        ),
        "delay,2.000000,r pass,0.000000,"
    );
    assert_eq!(
        summary(
            &rule("rate = '1/h'\ncount_statuses = 401"),
            "time,status\n0,200\n1,200\n2,401.0\n3,200"
        )["rejected"],
        1
    );
}

#[test]
fn it_says_which_rules_the_log_lacks_the_data_for() {
    let report = summary(
        &format!(
            "{POLICY}\n[[rule]]\nname = 'keys'\nkey = 'bearer'\nrate = '0/s'\ncost = 'header:n'"
        ),
        "time,ip\n0,192.0.2.1",
    );
    let reason =
        "the log lacks authorization (if a field has it, pass --field header:authorization=FIELD)";
    assert_eq!(
        (&report["missing_data"], &report["passed"]),
        (
            &json!([{ "rule": "keys", "lacks": "authorization", "left_out": true, "reason": reason }]),
            &json!(1)
        )
    );
}

#[test]
fn text_from_logs_stays_text() {
    let policy = "[[rule]]\nname = 'r'\nkey = ['custom:user', 'bearer']\nrate = '0/s'";
    let run = sluice(
        "replay --policy policy --plot plot.svg",
        policy,
        "time,custom:user,Authorization\n0,\"<script>\x1b[2J\n=1\",Bearer secret",
    );
    assert!(
        run.out.contains(r"<script>\u{1b}[2J\n=1 #2bb80d53") && !run.out.contains("secret"),
        "{}",
        run.out
    );
    let plot = std::fs::read_to_string(run.folder.path().join("plot.svg")).unwrap();
    assert!(plot.starts_with("<svg") && !plot.contains("script") && !plot.contains("NaN"));
}

#[test]
fn check_explains_warns_and_fails() {
    let run = sluice("check policy", POLICY, "");
    assert_eq!(
        run.out,
        "r: A token bucket allows 1/2s with a burst of 1 for each client address. The rest may wait up to 2s.\npolicy is valid: 1 rule.\n"
    );
    let by_network = format!("[client_ip]\nipv4_prefix = 24\n{POLICY}");
    assert!(
        sluice("check policy", &by_network, "").out.contains("An IPv4 /24 counts as one client")
    );
    let risky = "[client_ip]\ntrusted_proxies = '0.0.0.0/0'\n[[rule]]\nname = 'r'\nkey = 'bearer'\nrate = '9/s'\ncost = 'header:c'\nplan = 'header:p'";
    let run = sluice("check policy", risky, "");
    assert!(
        run.succeeded
            && [2, 5, 7, 8]
                .iter()
                .all(|line| run.out.contains(&format!("warning: policy:{line}: "))),
        "{}",
        run.out
    );
    assert!(
        !sluice(
            "check policy",
            &format!("{POLICY}\n[[rule]]\nname = 'k'\nkey = 'bearer'\nrate = '9/s'"),
            ""
        )
        .out
        .contains("warning")
    );
    let unwise = "[[rule]]\nname = 'r'\nkey = 'ip'\nconcurrency = 9\nmax_wait = '1s'\nroute = 'PSOT /'\ncost = 'content-length'\ndefault_cost = 10";
    assert!(sluice("check policy", unwise, "").out.ends_with("with 3 warnings.\n"));
    let run = sluice("check policy", &POLICY.replace("'ip'", "'ips'"), "");
    assert!(
        !run.succeeded
            && run.err.starts_with(r#"error: policy:3: rule "r": `key` is "ips""#)
            && run.err.contains(r#"did you mean "ip"?"#),
        "{}",
        run.err
    );
}

#[test]
fn size_prints_a_rule_and_the_worst_second() {
    for (flags, rule, worst, warns) in [
        ("--capacity 1000", "rate = \"700/s\"\nburst = 1050", "1,750", true),
        ("--capacity 1", "rate = \"0.7/s\"\nburst = 1", "2", true),
        (
            "--capacity 4000 --rate 500 --peak 3000 --peak-for 1s",
            "rate = \"500/s\"\nburst = 2500",
            "3,000",
            false,
        ),
        (
            "--capacity 3000 --share 80 --burst 7200",
            "rate = \"2400/s\"\nburst = 7200",
            "9,600",
            true,
        ),
    ] {
        let out = sluice(&format!("size {flags}"), "", "").out;
        assert!(
            out.contains(rule)
                && out.contains(&format!("can see {worst} requests"))
                && out.contains("over capacity") == warns,
            "{out}"
        );
        assert!(sluice("check policy", &out, "").succeeded);
    }
    assert!(!sluice("size --capacity 10 --share 81", "", "").succeeded);
}

#[test]
fn check_and_replay_know_hosts_conditions_anchors_and_blocks() {
    let policy = "[[rule]]\nname = 'r'\nkey = ['host', 'ip']\nhost = '*.example'\nunless = 'custom:partner'\n\
                  algorithm = 'fixed-window'\nrate = '1/10s'\nanchor = 2027-01-01T00:00:05Z\nblock_for = ['20s', '1h']";
    let check = sluice("check policy", policy, "").out;
    for words in [
        "for each host and client address",
        "counted from 2027-01-01T00:00:05Z",
        "only to the host *.example",
        "does not apply when custom:partner holds",
        "blocks the key for 20s, then 1h, starting again after 1d",
    ] {
        assert!(check.contains(words), "{check}");
    }
    let rows = [
        "4,a.example,",
        "5,A.example:80,",
        "6,a.example,",
        "7,other,",
        "8,a.example,yes",
        "25,a.example,",
        "26,a.example,",
    ];
    let log = rows
        .iter()
        .fold("time,host,custom:partner,ip\n".to_owned(), |log, row| log + row + ",192.0.2.1\n");
    let outcomes: Vec<_> =
        decisions(policy, log).split(' ').map(|row| row.starts_with("pass")).collect();
    assert_eq!(outcomes, [true, true, false, true, true, false, true]);
    let gap = &summary(policy, "time,ip\n1,192.0.2.1")["missing_data"][0];
    assert_eq!((&gap["lacks"], &gap["left_out"]), (&json!("host"), &json!(true)));
}

#[test]
fn replay_shares_a_bucket_fairly_and_leaves_an_adaptive_rule_out() {
    let policy = "[[rule]]\nname = 'backend'\nkey = 'global'\nconcurrency = 'adaptive'\n\
                  [[rule]]\nname = 'shared'\nkey = 'global'\nrate = '10/h'\nfair_by = 'custom:tenant'";
    let check = sluice("check policy", policy, "").out;
    assert!(
        check.contains("An adaptive limit admits up to 1000000")
            && check.contains("gets a fair share"),
        "{check}"
    );
    let log = format!("time,custom:tenant\n{}1,quiet\n", "1,noisy\n".repeat(20));
    let run = sluice("replay --policy policy --decisions log", policy, log);
    assert!(run.err.contains("rule backend was left out: an adaptive limit learns"), "{}", run.err);
    assert!(run.out.ends_with("reject,0.000000,shared\n22,pass,0.000000,\n"), "{}", run.out);
}

#[test]
fn the_user_agent_is_found_after_other_fields() {
    let line = |agent| {
        format!(
            "192.0.2.1 - - [17/May/2015:10:05:03 +0000] \"GET / HTTP/1.1\" 200 5 \"r\" 7 x \"{agent}\"\n"
        )
    };
    let policy = "[[rule]]\nname = 'r'\nkey = 'header:user-agent'\nrate = '1/h'";
    let log = ["a", "b", "a"].map(line).concat();
    assert_eq!(decisions(policy, log), "pass,0.000000, pass,0.000000, reject,0.000000,r");
}

#[test]
fn check_and_a_reader_both_refuse_an_empty_file() {
    for text in ["", " \r\n", "\u{feff}"] {
        let run = sluice("check policy", text, "");
        let error =
            tower_sluice::PolicyReader::new().read(run.folder.path().join("policy")).unwrap_err();
        assert!(!run.succeeded && run.err.contains("policy: is empty"), "{}", run.err);
        assert!(error.to_string().contains("leave a comment in it"), "{error}");
    }
    assert!(sluice("check policy", "# no limits", "").succeeded);
}

#[test]
fn check_and_replay_know_calendars() {
    let window = |lines| {
        format!("[[rule]]\nname = 'r'\nkey = 'global'\nalgorithm = 'fixed-window'\n{lines}")
    };
    for (lines, words, edge) in [
        ("rate = '1/week'\naligned = true", "from Monday, allows 1/week", "2027-06-13T23:59:59Z"),
        ("rate = '1/3 months'", "from 1 January, allows 1/3 months", "2027-06-30T23:59:59Z"),
        (
            "rate = '1/d'\nanchor = '2027-01-01T00:00[Europe/Berlin]'",
            "[Europe/Berlin]",
            "2027-06-30T21:59:59Z",
        ),
    ] {
        let check = sluice("check policy", &window(lines), "").out;
        assert!(check.contains(words), "{check}");
        let last = edge.parse::<jiff::Timestamp>().unwrap().as_second();
        let log = format!("time\n{}\n{last}\n{}\n", last - 9, last + 1);
        assert_eq!(
            decisions(&window(lines), log),
            "pass,0.000000, reject,0.000000,r pass,0.000000,"
        );
    }
    for (lines, fix) in [
        ("rate = '1/1.5 months'", "in whole months"),
        ("rate = '1/0 months'", "above 0 and of at most 10 years"),
        ("rate = '1/121 months'", "above 0 and of at most 10 years"),
    ] {
        let error = sluice("check policy", &window(lines), "").err;
        assert!(error.contains("policy:5: ") && error.contains(fix), "{error}");
    }
}

#[test]
fn replay_holds_a_charge_while_its_request_lasts() {
    let rule = "[[rule]]\nname = 'r'\nkey = 'ip'\nalgorithm = 'sliding-log'\nrate = '1/min'\n";
    let log = |rows: [&str; 4]| {
        rows.iter()
            .fold("time,status,duration,ip\n".to_owned(), |log, row| log + row + ",192.0.2.1\n")
    };
    let outcomes = |policy: String, log: String| {
        let run = sluice("replay --policy policy --decisions log", &policy, log);
        run.out.lines().skip(1).map(|row| row.contains("pass")).collect::<Vec<_>>()
    };
    let logins = log(["1,200,2s", "2,200,2s", "4,401,1s", "6,200,1s"]);
    assert_eq!(
        outcomes(format!("{rule}count_statuses = 401\nblock_for = '1h'"), logins),
        [true, false, true, false]
    );
    let replies = log(["1,415,0s", "2,200,0s", "3,200,0s", "70,200,0s"]);
    assert_eq!(
        outcomes(format!("{rule}settle = true\nblock_for = '1h'"), replies),
        [true, true, false, false]
    );
}
