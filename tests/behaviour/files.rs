use std::fs;

use tower_sluice::{Cost, Gauge, Key, PlanSource, PolicyReader, RateLimitLayer};

use crate::harness::*;
use crate::support::example::eventually;

const RULE: &str = "[[rule]]\nname = 'a'\nkey = 'ip'\n";

fn reader() -> PolicyReader {
    let reader = PolicyReader::new()
        .key("user", Key::extension::<String>())
        .plan("plan", PlanSource::extension());
    reader
        .cost("estimate", Cost::from_fn(|_| Some(50)))
        .cost("rows", Cost::from_fn(|_| Some(3)))
        .key("tenant", Key::extension::<u64>())
        .when("partner", |_| false)
        .when("bot", |request| request.headers.contains_key("x-bot"))
        .gauge(&Gauge::new("jobs"))
}

fn app(text: &str) -> App {
    let app = App::new([]);
    app.layer.reload(reader().parse(text).unwrap()).unwrap();
    app
}

#[test]
fn a_file_as_people_save_it_means_the_same() {
    let app = app(
        "\u{feff}exempt = 'get /healthz'\r\n[[rule]]\r\nname = 'a'\r\nkey = ' Header: X-Key |IP'\r\nroute = ' get  /{*all} '\r\nalgorithm = 'Leaky_Bucket'\r\nrate = '5 PER Second'\r\nmax_wait = '0.4 S'\r\ncount_statuses = '2XX'\r\n",
    );
    assert_eq!(
        app.finish([(); 5].map(|()| app.call(get("/a")))),
        [Some(0), Some(200), Some(400), None, None]
    );
    assert_eq!(app.passing(5, || get("/healthz")), 5);
}

#[test]
fn names_stand_for_what_code_registered() {
    let app = app(
        "[[rule]]\nname = 'a'\nkey = 'custom:user'\nrate = '6/h'\ncost = 'custom:rows'\nwhen = 'custom:bot'\nplan = 'custom:plan'\nplans.pro.rate = '12/h'",
    );
    let bot = |user: &str| get("/").header("x-bot", 1).extension(user.to_owned());
    assert_eq!(
        [
            app.passing(9, || bot("a")),
            app.passing(9, || bot("b").extension(tower_sluice::Plan::named("pro"))),
            app.passing(9, || get("/"))
        ],
        [2, 4, 9]
    );
    let app = self::app(&format!("{RULE}rate = '0/s'\nwhen = 'header:X-Tier = free'"));
    assert_eq!(
        ["free", "paid"].map(|tier| app.status(get("/").header("x-tier", tier))),
        [429, 200]
    );
}

#[test]
fn errors_name_the_line_the_rule_and_the_nearest_word() {
    for (rest, expected) in [
        (
            "rate = '1/s'\nbrust = 2",
            r#"line 5: rule "a": unknown word "brust"; did you mean "burst"?"#,
        ),
        ("rate = '1/s'\nburst = 0", r#"line 5: rule "a": `burst` is 0, expected 1 to"#),
        ("rate = 100", r#"line 4: rule "a": `rate` is 100, expected a count and a period"#),
        (
            "rate = '1/s'\nmax_wait = 2",
            r#"line 5: rule "a": `max_wait` is 2, expected a time with its unit"#,
        ),
        ("rate = '1/s'\nalgorithm = 'slidng-log'", r#"did you mean "sliding-log"?"#),
        (
            "rate = '1/s'\nconcurrency = 1",
            r#"line 5: rule "a": `concurrency` does not go with `rate`"#,
        ),
        ("rate = '1/s'\nroute = []", "expected at least one route"),
        (
            "shed = { gauge = 'job', from = 1, to = 2 }",
            r#"has not registered with its PolicyReader; did you mean "jobs"?"#,
        ),
        ("\nshed = { gauge = 'jobs', from = 2, to = 2 }", r#"line 5: rule "a": `from` is 2"#),
        ("breaker = { probes = 0 }", r#"line 4: rule "a": `probes` is 0"#),
        ("", r#"line 1: rule "a": has no limit"#),
        ("rate = '1/s'\n[client_ip]\ntrusted_proxies = 'x'", "line 6: `trusted_proxies` is"),
        ("rate = '1/s'\n[[rules]]", r#"line 5: unknown word "rules"; did you mean "rule"?"#),
        ("rate = 1/s", "line 4: not valid TOML"),
    ] {
        let message = reader().parse(&format!("{RULE}{rest}")).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    assert!(reader().parse(&"#".repeat(5 << 20)).unwrap_err().to_string().contains("4 MiB"));
    assert!(reader().parse(&format!("a = {}", "[".repeat(100_000))).is_err());
}

fn pages_of_the_docs() -> impl Iterator<Item = std::path::PathBuf> {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = files.filter(|file| file.extension().is_some_and(|extension| extension == "md"));
    pages.chain(["README.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(|name| root.join(name)))
}

#[test]
fn every_link_in_the_docs_leads_to_a_page_and_a_heading() {
    let anchor_of = |line: &str| {
        let words = line.strip_prefix('#')?.trim_start_matches(['#', ' ']).to_lowercase();
        Some(words.replace(|c: char| c.is_ascii_punctuation() && c != '-', "").replace(' ', "-"))
    };
    let mut checked = 0;
    for page in pages_of_the_docs() {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = || {
                let text = fs::read_to_string(&target).unwrap();
                text.lines().any(|line| anchor_of(line).is_some_and(|it| it == anchor))
            };
            assert!(target.exists() && (anchor.is_empty() || has_anchor()), "{page:?}: {link}");
            checked += 1;
        }
    }
    assert!(checked >= 50);
}

#[test]
fn every_policy_in_the_docs_is_valid() {
    let mut checked = 0;
    for page in pages_of_the_docs() {
        for block in fs::read_to_string(&page).unwrap().split("```toml").skip(1) {
            reader()
                .parse(block.split("```").next().unwrap())
                .unwrap_or_else(|error| panic!("{}: {error}", page.display()));
            checked += 1;
        }
    }
    assert!(checked >= 2);
}

#[cfg(unix)]
#[tokio::test]
async fn a_followed_file_may_be_written_renamed_over_or_swapped() {
    use std::os::unix::fs::symlink;
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let named = |name: &str| format!("[[rule]]\nname = '{name}'\nkey = 'ip'\nrate = '1/s'");
    // As Kubernetes lays out a ConfigMap.
    for version in ["first", "swapped"] {
        fs::create_dir(at(version)).unwrap();
        fs::write(at(version).join("policy.toml"), named(version)).unwrap();
    }
    symlink("first", at("..data")).unwrap();
    symlink("..data/policy.toml", at("policy.toml")).unwrap();
    let layer = RateLimitLayer::new(policy([]).build().unwrap());
    let _follower = reader().follow(at("policy.toml"), &layer).unwrap();
    let in_force =
        async |name| eventually(name, async || layer.snapshot().rule(name).is_some()).await;
    in_force("first").await;

    symlink("swapped", at("..new")).unwrap();
    fs::rename(at("..new"), at("..data")).unwrap();
    in_force("swapped").await;
    fs::write(at("draft"), named("renamed")).unwrap();
    fs::rename(at("draft"), at("policy.toml")).unwrap();
    in_force("renamed").await;
    for (failures, bad) in [(1, "nonsense"), (2, "")] {
        fs::write(at("policy.toml"), bad).unwrap();
        eventually("the failure", async || layer.snapshot().failed_reloads == failures).await;
        assert!(layer.snapshot().rule("renamed").is_some());
    }
    fs::write(at("policy.toml"), named("written")).unwrap();
    in_force("written").await;
}
