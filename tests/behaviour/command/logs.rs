//! The logs that `sluice replay` reads.

use serde_json::{Value, json};

use super::{Run, sluice_with};

const ONE_EACH: &str = "[[rule]]\nname = 'r'\nkey = 'ip'\nrate = '1/h'";
/// Refuses everything, so that the summary lists every key.
const BEHIND_PROXY: &str =
    "[client_ip]\ntrusted_proxies = '10.0.0.0/8'\n[[rule]]\nname = 'r'\nkey = 'ip'\nrate = '0/s'";
const ONE_AT_A_TIME: &str = "[[rule]]\nname = 'r'\nkey = 'global'\nconcurrency = 1\nmax_queue = 9";
const REST: &str = r#"- - [04/Mar/2025:10:00:00 +0000] "GET /a HTTP/1.1" 200 5"#;

fn replay(flags: &[&str], policy: &str, log: &str) -> Run {
    sluice_with(&[&["replay", "--policy", "policy"], flags].concat(), policy, log)
}

fn report(flags: &[&str], policy: &str, log: &str) -> Value {
    let run = replay(&[flags, &["--json"]].concat(), policy, log);
    assert!(run.succeeded, "{log}\n{}", run.err);
    serde_json::from_str(&run.out).unwrap()
}

fn refused(report: &Value) -> Vec<&str> {
    let rules = report["rules"].as_array().unwrap();
    let clients = rules.iter().flat_map(|rule| rule["most_rejected"].as_array().unwrap());
    clients.map(|client| client["key"].as_str().unwrap()).collect()
}

fn refuse_all_by(key: &str) -> String {
    format!("[[rule]]\nname = 'r'\nkey = {key}\nrate = '0/s'")
}

fn sample(name: &str) -> String {
    std::fs::read_to_string(format!("{}/tests/logs/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[test]
fn every_sample_gives_six_requests_and_one_refusal() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/logs")).unwrap();
    let mut names: Vec<_> =
        folder.map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
    names.retain(|name| name != "policy.toml" && name != "README.md");
    assert_eq!(names.len(), 23);
    let policy = sample("policy.toml");
    for name in names {
        let fits = |format: &&str| name.contains(format) && name.ends_with(".log");
        let format = ["alb", "envoy", "haproxy", "istio"].into_iter().find(fits);
        let flags = format.map_or(Vec::new(), |format| vec!["--format", format]);
        let report = report(&flags, &policy, &sample(&name));
        assert_eq!([&report["requests"], &report["rejected"]], [6, 1], "{name}");
        assert_eq!(refused(&report), ["192.0.2.10"], "{name}");
        assert_eq!([&report["warnings"], &report["missing_data"]], [&json!([]); 2], "{name}");
        if let Some(format) = format {
            let run = replay(&[], &policy, &sample(&name));
            assert!((run.out + &run.err).contains(&format!("--format {format}")), "{name}");
        }
    }
}

/// Each log has one request that begins at 10:00:00 and takes 1.5 s.
#[test]
fn durations_have_their_unit_and_requests_their_start() {
    let iis = "#Software: IIS\n#Fields: date time s-ip c-ip time-taken\n";
    let cloudfront = "#Fields: date time x-edge-location c-ip time-taken\n";
    let combined = r#"192.0.2.1 - - [04/Mar/2025:10:00:0@ +0000] "GET / HTTP/1.1" 200 5 "-" "-""#;
    for (flags, header, line) in [
        ("", "", r#"{"ts":1741082401.5,"request":{"proto":"HTTP/2.0","uri":"/"},"duration":1.5}"#),
        (
            "",
            "",
            r#"{"time":"2025-03-04T10:00:01Z","StartUTC":"2025-03-04T10:00:00Z","RequestPath":"/","Duration":1500000000}"#,
        ),
        ("", "", r#"{"msec":"1741082401.500","request":"GET / HTTP/1.1","request_time":"1.500"}"#),
        (
            "",
            "",
            r#"{"ClientIP":"::1","EdgeStartTimestamp":"2025-03-04T10:00:00Z","EdgeEndTimestamp":1741082401500000000}"#,
        ),
        ("", "", r#"{"start_time":1741082400000,"path":"/","response_flags":"-","duration":1500}"#),
        ("--field=duration_us=took", "", r#"{"time":1741082400000000,"path":"/","took":1500000}"#),
        (
            "",
            "",
            r#"{"start_time":1741082400000,"downstream_remote_address":"[::1]:5","duration":1500}"#,
        ),
        (
            "",
            "",
            r#"{"timestamp":"2025-03-04T10:00:00Z","httpRequest":{"status":200,"latency":"1.500s"}}"#,
        ),
        (
            "",
            "",
            r#"{"timeStamp":1741082400,"properties":{"httpStatus":200,"transactionId":"a","timeTaken":1.5}}"#,
        ),
        (
            "",
            "",
            r#"{"date":"2025-03-04","time":"10:00:01","timestamp(ms)":"1741082401500","c-ip":"::1","x-edge-location":"a","time-taken":"1.500"}"#,
        ),
        (
            "",
            "",
            r#"{"time":"2025-03-04T10:00:01Z","msec":"1741082401.500","status":200,"request_time":"1.500"}"#,
        ),
        ("--field=duration_s=event.duration", "@timestamp,event.duration\n", "1741082400,1.5"),
        ("--field=duration_ms=event.duration", "@timestamp,event.duration\n", "1741082400,1500.0"),
        (
            "--format=istio",
            "",
            r#"[2025-03-04T10:00:00.000Z] "GET / HTTP/2" 503 UF reset - "TLS error: a b" 0 5 1500 - "-" "a b" "a" "b" "c" d - [::1]:80 [::1]:5 - -"#,
        ),
        ("", iis, "2025-03-04 10:00:01.5 10.0.0.1 192.0.2.1 1500"),
        ("", cloudfront, "2025-03-04\t10:00:01.5\tAMS1\t192.0.2.1\t1.500"),
        ("", "@timestamp,event.duration\n", r#""Mar 4, 2025 @ 10:00:00.000","1,500,000,000""#),
        ("", "Time,Latency (ms)\n", "2025-03-04 10:00:00,1500"),
        ("", "", &(combined.replace('@', "1.5") + " 9 1.500 [web] [] 10.0.0.1:80 5 1.500 200 a")),
        ("", "", &(combined.replace('@', "0") + r#" 9 "web" "http://10.0.0.1" 1500ms"#)),
        (
            "--format=envoy",
            "",
            r#"[2025-03-04T10:00:00.000Z] "GET / HTTP/2" 200 - 0 5 1500 9 "-" "-" "a" "b" "c""#,
        ),
        (
            "--format=haproxy",
            "",
            r#"::1:5 [04/Mar/2025:10:00:00.000] a b/c 0/0/1/9/1500 200 5 - - ---- 1/1/0/0/0 0/0 {a b} "GET / HTTP/1.1""#,
        ),
        (
            "--format=alb",
            "",
            r#"h2 2025-03-04T10:00:01.5Z a 192.0.2.1:5 - -1 -1 -1 460 - 9 0 "GET https://a:443/ HTTP/2.0" "-" - - - "-" "-" "-" 0 2025-03-04T10:00:00Z "-""#,
        ),
    ] {
        let flags: Vec<_> = flags.split_terminator(' ').collect();
        let report = report(&flags, ONE_AT_A_TIME, &format!("{header}{line}\n{line}"));
        assert_eq!(report["from"], "2025-03-04T10:00:00Z", "{line}");
        assert_eq!(report["rules"][0]["wait_seconds"]["longest"], 1.5, "{line}");
    }
}

#[test]
fn a_duration_with_no_known_unit_is_not_guessed() {
    let log = r#"{"time":1,"ip":"192.0.2.1","duration":20}"#;
    assert!(replay(&[], ONE_AT_A_TIME, log).err.contains("--field duration_ms=duration"));
    assert_eq!(report(&[], ONE_EACH, log)["passed"], 1);

    for shown in [",12.3", ",12", ",1500.5", ";12,3"] {
        let log = format!("@timestamp{}event.duration\n1741082400{shown}", &shown[..1]);
        let err = replay(&[], ONE_AT_A_TIME, &log).err;
        assert!(
            err.contains("line 2") && err.contains("--field duration_ms=event.duration"),
            "{err}"
        );
    }
    let log = "@timestamp,event.duration\n1741082400,12.3";
    assert!(
        replay(&["--field=duration=event.duration"], ONE_AT_A_TIME, log)
            .err
            .contains("duration_s=")
    );
    for nanoseconds in ["0", "\"250,000\"", "12300000.0"] {
        let log = format!("@timestamp,event.duration\n1741082400,{nanoseconds}");
        assert_eq!(report(&[], ONE_AT_A_TIME, &log)["passed"], 1);
    }
}

#[test]
fn only_a_finer_copy_of_the_same_moment_is_used() {
    let second = r#"{"time":1741082401.001,"status":200,"duration_ms":800}"#;
    for times in [
        r#""time":1741082400,"msec":12.5"#,
        r#""time":1741082400,"@timestamp":1741082400.9"#,
        r#""start_time":1741082400,"msec":1741082400.9"#,
    ] {
        let log = format!("{{{times},\"status\":200,\"duration_ms\":800}}\n{second}");
        let report = report(&[], ONE_AT_A_TIME, &log);
        assert_eq!(
            [&report["from"], &report["passed"]],
            [&json!("2025-03-04T10:00:00Z"), &json!(2)],
            "{times}"
        );
    }
}

#[test]
fn envoy_s_json_for_a_tcp_connection_is_no_request() {
    let tcp = r#"{"start_time":1741082399,"downstream_remote_address":"192.0.2.10:5","method":null,"response_code":0}"#;
    let report = report(&[], ONE_EACH, &format!("{tcp}\n{}", sample("envoy-gateway.jsonl")));
    assert_eq!([&report["requests"], &report["unreadable_lines"]], [6, 1]);
}

#[test]
fn an_istio_log_is_told_from_envoy_s_and_its_tcp_lines_are_no_requests() {
    let tcp = r#"[2025-03-04T10:00:00.000Z] "- - -" 0 - - - "-" 9 9 20 - "-" "-" "-" "-" "a" b c d 192.0.2.10:5 - -"#;
    let log = format!("{}{tcp}", sample("istio.log"));
    let report = report(&["--format=istio"], ONE_EACH, &log);
    assert_eq!([&report["requests"], &report["unreadable_lines"]], [6, 1]);
    assert!(replay(&["--format=envoy"], ONE_EACH, &log).out.contains("--format istio"));
}

#[test]
fn a_quote_that_a_client_sent_does_not_hide_an_iis_line() {
    let log = "#Fields: time cs(User-Agent) c-ip cs(Referer)\n1 \"a 192.0.2.1 b\"\n2 \"a \"\"b\"\"\" 192.0.2.1 -";
    assert_eq!(report(&[], ONE_EACH, log)["rejected"], 1);
    let policy = refuse_all_by("'global'") + "\nwhen = 'header:user-agent=a \"b\"'";
    assert_eq!(report(&[], &policy, log)["rejected"], 1);
}

#[test]
fn hosts_queries_and_headers_reach_their_keys() {
    let policy = refuse_all_by("['host', 'query:q']") + "\nwhen = 'header:user-agent=a b'";
    for log in [
        r#"{"ts":1,"request":{"host":"h.example","uri":"/?q=1","headers":{"User-Agent":["a b"]}}}"#,
        r#"{"StartUTC":1,"RequestHost":"h.example","RequestPath":"/?q=1","request_User-Agent":"a b"}"#,
        r#"{"msec":1,"http_host":"h.example","uri":"/","args":"q=1","http_user_agent":"a b"}"#,
        r#"{"EdgeStartTimestamp":1,"ClientRequestHost":"h.example","ClientRequestURI":"/?q=1","ClientRequestUserAgent":"a b"}"#,
        "#Fields: time cs-host cs-uri-stem cs-uri-query cs(User-Agent)\n1 h.example / q=1 a+b",
        "#Fields: time cs(Host) x-host-header cs-uri-stem cs-uri-query cs(User-Agent)\n1\tcdn\th.example\t/\tq=1\ta%20b",
        r#"{"msec":1,"host":"10.0.0.5","http_host":"h.example","request_uri":"/?q=1","http_user_agent":"a b"}"#,
        "time,vhost,host,path,user-agent\n1,_,h.example,/?q=1,a b",
        "time,host,http_host,path,user-agent\n1,10.0.0.5,h.example,/?q=1,a b",
        r#"{"start_time":1,":authority":"h.example","x-envoy-origin-path":"/?q=1","user-agent":"a b"}"#,
        r#"{"timestamp":1,"httpRequest":{"requestUrl":"https://h.example/?q=1","userAgent":"a b"}}"#,
        r#"{"timeStamp":1,"properties":{"host":"10.0.0.5","originalHost":"h.example","requestUri":"/b","originalRequestUriWithArgs":"/?q=1","userAgent":"a b"}}"#,
        "#Fields: time cs-host cs-uri-stem cs-uri-query cs(User-Agent)\n1 \"h.example\" \"/\" q=1 \"a b\"",
        "Timestamp,URL,User Agent\n1,https://h.example/?q=1,a b",
        r#"h.example:80 ::1 - - [04/Mar/2025:10:00:00 +0000] "GET /?q=1 HTTP/1.1" 200 5 - "a b""#,
    ] {
        let expected =
            report(&[], &policy, "time,host,path,user-agent\n1,h.example,/?q=1,a b\n2,h,/?q=2,c");
        assert_eq!(refused(&expected).len(), 1);
        assert_eq!(refused(&report(&[], &policy, log)), refused(&expected), "{log}");
    }
}

#[test]
fn wrappers_are_taken_off() {
    let json = r#"{"time":1741082400,"remote_addr":"192.0.2.1"}"#;
    for line in [&format!("192.0.2.1 {REST}"), json] {
        let (start, end) = line.split_at(20);
        let padded = format!("{line}{}", " ".repeat(16 << 10));
        let docker = |text: &str| json!({ "stream": "stdout", "log": text }).to_string();
        let time = "2025-03-04T10:00:00.5Z";
        for log in [
            format!("<190>Mar  4 10:00:00 web1 nginx[7]: {line}"),
            format!("2025-03-04T10:00:00.123456+01:00 10.0.0.1 nginx: {line}"),
            format!("<190>1 {time} web1 nginx 7 - [a b=\"c\"] {line}"),
            format!("\x1b[36mweb-1  |\x1b[0m {time} {line}"),
            format!("<6>{line}"),
            format!("<6>{time} {line}"),
            format!("nginx[7]: {line}"),
            format!("1741082400500\t{time}\t{line}"),
            format!("1741082400500\t{time}\t{time} stdout F {line}"),
            format!("2025-03-04 11:00:00.500\t{line}"),
            format!("[pod/web-5d/nginx] {line}"),
            format!("{time} stdout F {line}"),
            format!("{time} stdout P {start}\n{time} stdout F {end}"),
            docker(&format!("{line}\n")),
            format!("{}\n{}", docker(&padded), docker(" \n")),
            format!("Time,Line\n2025-03-04 10:00:00,\"{}\"", line.replace('"', "\"\"")),
        ] {
            let report = report(&[], BEHIND_PROXY, &log);
            assert_eq!(refused(&report), ["192.0.2.1"], "{log}");
            assert_eq!([&report["requests"], &report["unreadable_lines"]], [1, 0], "{log}");
        }
    }
}

#[test]
fn a_server_s_other_messages_are_no_requests() {
    let access = sample("caddy.jsonl");
    let error = access.lines().next().unwrap().replace("log.access", "log.error");
    let log = format!("{{\"ts\":1741082400,\"msg\":\"serving\"}}\n{error}\n{access}");
    let report = report(&[], ONE_EACH, &log);
    assert_eq!([&report["requests"], &report["unreadable_lines"]], [6, 2]);
}

#[test]
fn forwarded_lists_go_through_the_policy_s_settings() {
    let list = "203.0.113.9, 192.0.2.1, 10.0.0.9";
    let with = |settings: &str| format!("[client_ip]\n{settings}\n{}", refuse_all_by("'ip'"));
    for log in [
        format!(r#"10.0.0.5 {REST} "-" "-" "{list}""#),
        format!("{list} {REST}"),
        json!({ "time": 1, "remote_addr": "10.0.0.5", "http_x_forwarded_for": list }).to_string(),
    ] {
        assert_eq!(refused(&report(&[], BEHIND_PROXY, &log)), ["192.0.2.1"], "{log}");
        assert_eq!(refused(&report(&[], &with("proxy_hops = 3"), &log)), ["203.0.113.9"], "{log}");
        let out = replay(&[], ONE_EACH, &log).out;
        assert!(out.lines().next().unwrap().contains("`trusted_proxies`"), "{out}");
    }
    let rfc_7239 = with("trusted_proxies = '10.0.0.0/8'\nheader = 'forwarded'");
    assert_eq!(refused(&report(&[], &rfc_7239, &format!("{list} {REST}"))), ["192.0.2.1"]);
    let forged = format!(r#"198.51.100.7 {REST} "-" "-" "{list}""#);
    assert_eq!(refused(&report(&[], BEHIND_PROXY, &forged)), ["198.51.100.7"]);
}

#[test]
fn brackets_before_the_time_do_not_hide_the_client() {
    let rest = REST.trim_start_matches("- - ");
    for start in ["[::ffff:192.0.2.1]:80 - -", "[::1]:80 192.0.2.1 - -", "192.0.2.1 - a [1] b"] {
        let report = report(&[], BEHIND_PROXY, &format!("{start} {rest}"));
        assert_eq!(refused(&report), ["192.0.2.1"], "{start}");
    }
}

#[test]
fn the_user_agent_is_found_in_relatives_of_the_combined_format() {
    let policy = refuse_all_by("'global'") + "\nwhen = 'header:user-agent=curl'";
    for end in [
        r#" 200 5 - "curl""#,
        r#" 200 - - "curl" 1 "web" "-" 2ms"#,
        r#" 200 - "r" "curl" "site.example""#,
        r#" 200 5 - 0.2 - "r" "curl""#,
        r#" 200 "r" "curl"#,
        "\t200\t5\t\"r\"\t\"curl\"",
    ] {
        let log = format!("192.0.2.1 {}{end}", REST.trim_end_matches(" 200 5"));
        assert_eq!(report(&[], &policy, &log)["rejected"], 1, "{log}");
    }
}

#[test]
fn host_names_are_a_client_each() {
    let log = ["a.example", "192.0.2.1", "b.example", "A.example", "site:80 c.example"]
        .map(|client| format!("{client} {REST}\n"));
    let report = report(&[], BEHIND_PROXY, &log.concat());
    assert_eq!(refused(&report), ["a.example", "192.0.2.1", "b.example", "c.example"]);
    let by_network = BEHIND_PROXY.replace("[client_ip]", "[client_ip]\nipv4_prefix = 24");
    let report = self::report(&[], &by_network, &log.concat());
    assert_eq!(refused(&report), ["a.example", "192.0.2.0/24", "b.example", "c.example"]);
}

#[test]
fn doubts_come_first_with_what_settles_them() {
    let by_cost = format!("{ONE_EACH}\ncost = 'custom:n'");
    for (policy, log, expected) in [
        (ONE_EACH, "time,peer\n1,192.0.2.1", "rule r was left out: the log lacks ip"),
        (ONE_EACH, "time,client.ip,source.ip\n1,192.0.2.1,10.0.0.1", "--field ip=source.ip"),
        (ONE_EACH, "time,ip\n1,192.0.2.1\n2,", "1 of 2 requests have no address"),
        (ONE_EACH, &format!("10.0.0.5 {REST}\n").repeat(20), "every request comes from 10.0.0.5"),
        (BEHIND_PROXY, &format!("10.0.0.5 {REST}"), "--field header:x-forwarded-for=FIELD"),
        (&by_cost, "time,ip,custom:n\n1,::1,many", "first in `custom:n` on line 2"),
        (ONE_AT_A_TIME, "time,duration\n1,2\n2,", "1 of 2 requests have no duration"),
        (
            ONE_EACH,
            "time,ip,method\n1,::1,GET\n2,::1,POST.\nTotal,,",
            "most lines could not be read",
        ),
        (
            &format!("{ONE_EACH}\nhost = 'a.example'"),
            "time,ip,host\n1,::1,10.0.0.5",
            "--field host=FIELD",
        ),
        (ONE_AT_A_TIME, "time,duration\n1,0.02", "whole seconds"),
    ] {
        let out = replay(&[], policy, log).out;
        assert!(out.lines().next().unwrap().contains(expected), "{out}");
    }
}

#[test]
fn costs_with_separators_are_read_or_refused() {
    let policy =
        "[[rule]]\nname = 'r'\nkey = 'global'\nrate = '2999/h'\nburst = 2999\ncost = 'custom:n'";
    let log = |separator: char, cost: &str| {
        format!("time{separator}custom:n\n{}", format!("1{separator}\"{cost}\"\n").repeat(2))
    };
    for (separator, cost) in
        [(',', "1,500"), (',', "1 500"), (';', "1\u{a0}500"), (';', "1.500,00")]
    {
        let report = report(&[], policy, &log(separator, cost));
        assert_eq!([&report["passed"], &report["rejected"]], [1, 1], "{cost}");
    }
    for (separator, cost) in [(',', "1.500"), (';', "1.500"), (';', "1,500")] {
        let run = replay(&[], policy, &log(separator, cost));
        assert!(!run.succeeded && run.err.contains("line 2: the cost `custom:n`"), "{}", run.err);
    }
}

#[test]
fn field_and_format_describe_any_other_log() {
    let policy = refuse_all_by("['ip', 'custom:user']");
    let fields = ["--field=time=at", "--field=ip=who.from", "--field=custom:user=who.name"];
    let format = "log_format own '$time_iso8601 $remote_addr '\n '\"$request\" u=${remote_user};';";
    for (flags, log) in [
        (&fields[..], r#"{"at":1,"ip":"10.0.0.1","who":{"from":"192.0.2.1","name":"ann"}}"#),
        (&fields[..], "at,who.from,who.name\n1,192.0.2.1,ann"),
        (
            &["--format", format, "--field=custom:user=remote_user"],
            r#"2025-03-04T10:00:00+00:00 192.0.2.1 "GET / HTTP/1.1" u=ann;"#,
        ),
    ] {
        assert_eq!(refused(&report(flags, &policy, log)), ["192.0.2.1 ann"], "{log}");
    }
    for (flag, expected) in [
        ("--field=ip=nowhere", "no log has such a field"),
        ("--field=addres=ip", "expected one of time, ip"),
        ("--format=%h %t", "expected alb, envoy, haproxy"),
        ("--format=$remote_addr $status", "has no time"),
        ("--format=$msec$status", "nothing between $msec and $status"),
        ("--format=$msec|$status", "stops fitting --format after $msec"),
    ] {
        let run = replay(&[flag], ONE_EACH, "time,ip\n1,192.0.2.1");
        assert!(!run.succeeded && run.err.contains(expected), "{}", run.err);
    }
}

#[test]
fn an_unreadable_log_is_explained_without_its_secrets() {
    for (log, expected) in [
        ("when,who\n1,hunter", "when,who"),
        (
            r#"{"when":1,"url":"/a?t=hunter&pin=4711","auth":"Bearer hunter"}"#,
            r#"{"when":1,"url":"#,
        ),
        ("GET /reset/hunter?pin=4711 Cookie: s=hunter", "GET /xxxxx/xxxxxx?xxx=0000"),
        ("time,ip\nhunter,192.0.2.1", "`time` is"),
    ] {
        let err = replay(&[], ONE_EACH, log).err;
        for words in [expected, "first line", "tried: ", "--field", "--format"] {
            assert!(err.contains(words), "{err}");
        }
        assert!(!err.contains("hunter") && !err.contains("4711"), "{err}");
    }
    assert!(replay(&[], ONE_EACH, "[\n{\"time\":1,\"ip\":\"::1\"}\n]").err.contains("jq -c '.[]'"));
}

#[test]
fn json_may_nest_127_levels_deep() {
    let nested = |depth: usize| {
        format!(r#"{{"time":1,"ip":"::1","a":{}{}}}"#, "[".repeat(depth - 1), "]".repeat(depth - 1))
    };
    assert_eq!(report(&[], ONE_EACH, &nested(127))["requests"], 1);
    for depth in [128, 100_000] {
        assert!(replay(&[], ONE_EACH, &nested(depth)).err.contains("over 127 levels"));
    }
}
