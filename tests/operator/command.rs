//! What `sluice keys` prints, and how it fails.

use std::net::TcpListener;

use crate::support::example::eventually;
use crate::support::redis::Server;
use crate::{POLICY, instance, keys, status, store};

#[tokio::test]
async fn it_prints_for_people_and_never_repeats_a_token() {
    let server = Server::start();
    let (url, app) = (server.url(), instance(POLICY, store(&server.url())));
    let say = |arguments: &[&str]| {
        let run = keys(POLICY, &url, arguments);
        assert_eq!(run.err, "");
        run.succeeds()
    };
    app.limiter("monthly").unwrap().raise_used("test", 1200).await.unwrap();
    assert_eq!(say(&["blocked"]), "No key is blocked.\n");
    assert!(
        keys(POLICY, &url, &["block", "monthly", "tset", "1h"])
            .err
            .contains("no count for this key")
    );
    say(&["unblock", "monthly", "tset"]);
    assert_eq!(
        say(&["usage", "monthly", "test", "--plan", "pro"]),
        "monthly: 1,200 of 5,000 used.\nA request passes now.\n"
    );
    let spent = say(&["usage", "monthly", "test"]);
    assert!(
        spent.contains("Without a plan: It is at its limit. A request passes in")
            && spent.contains("`--plan NAME`"),
        "{spent}"
    );
    let spent = keys(POLICY, &url, &["usage", "monthly", "test", "--json"]).json();
    assert!(spent["warnings"][0].to_string().contains("`--plan NAME`"), "{spent}");
    say(&["block", "monthly", "test", "1h"]);
    let lifted = keys(POLICY, &url, &["unblock", "monthly", "test"]);
    assert!(lifted.code == 0 && !lifted.err.contains("reset"), "{lifted:?}");
    assert!(
        say(&["block", "monthly", "test", "36h 30min"])
            .starts_with("monthly: the key is banned for 1d 12h.")
    );
    let shorter = keys(POLICY, &url, &["block", "monthly", "test", "5s", "--json"]).json();
    assert!(
        shorter["banned_seconds"].as_u64() > Some(86_400)
            && shorter["warnings"][0].to_string().contains("unblock it first")
    );
    assert_eq!(
        say(&["blocked"]),
        "RULE     BLOCK     TIME LEFT   KEY\nmonthly  ban       1d 12h      #9f86d081\n"
    );
    assert_eq!(
        say(&["usage", "monthly", "#9f86d081", "--plan", "staff"]),
        "monthly: the plan has no limit.\nIt is banned by hand for another 1d 12h.\n"
    );
    assert_eq!(
        say(&["reset", "monthly", "#9f86d081"]),
        "monthly: the count is forgotten, and any block is lifted.\n"
    );
    assert!(
        say(&["usage", "monthly", "test"])
            .starts_with("monthly: 0 of 100 used.\nWithout a plan: A request passes now.\n")
    );
    assert_eq!(app.snapshot().store.unwrap().instances, 1);
}

#[tokio::test]
async fn a_key_s_text_puts_no_control_character_on_the_terminal_and_can_be_pasted_back() {
    let server = Server::start();
    let (url, app) = (server.url(), instance(POLICY, store(&server.url())));
    let path = "/login/%1b%5b2J%0a%c2%9b%7f%e2%80%aex";
    assert_eq!([status(&app, path, "").await, status(&app, path, "").await], [200, 429]);
    let list = || keys(POLICY, &url, &["blocked", "login"]).succeeds();
    eventually("the label", async || list().contains("lock-out")).await;
    let (table, json) = (list(), keys(POLICY, &url, &["blocked", "--json"]).succeeds());
    for (text, lines) in [(&table, 2), (&json, 1)] {
        assert!(
            text.lines().count() == lines && text.chars().all(|c| matches!(c, ' '..='~' | '\n')),
            "{text:?}"
        );
    }
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!(json["blocked"][0]["key"], "\u{1b}[2J\n\u{9b}\u{7f}\u{202e}x");
    let lifted =
        keys(POLICY, &url, &["unblock", "login", table.trim_end().rsplit(' ').next().unwrap()]);
    assert!(lifted.code == 0 && lifted.err.contains("still at its limit"), "{lifted:?}");
    assert_eq!(list(), "No key is blocked.\n");
}

#[test]
fn each_mistake_is_named_with_exit_status_1() {
    let server = Server::start();
    for (arguments, expected) in [
        (&["blocked", "montly"][..], "did you mean \"monthly\"?"),
        (&["block", "secret", "monthly", "1h"], "no such rule"),
        (&["usage", "monthly", "secret", "--plan", "por"], "has no plan \"por\""),
        (&["block", "monthly", "secret", "60"], "a time with its unit"),
        (&["block", "monthly", "2h", "secret"], "a time with its unit"),
        (&["block", "monthly", "#00000000", "1h"], "give the key itself"),
        (&["unblock", "monthly", "secret"], "the key is not blocked"),
        (&["reset", "monthly", "secret"], "no count and no block"),
        (&["usage", "guard", "secret"], "it is local"),
    ] {
        let error = keys(POLICY, &server.url(), arguments).fails_with(expected);
        assert!(!error.contains("secret"), "{error}");
    }
    let alone = keys(POLICY, &server.url(), &["blocked", "--prefix", "typo:"]);
    assert!(alone.code == 0 && alone.err.contains("check `--store` and `--prefix`"), "{alone:?}");
    assert_eq!(server.run::<Vec<String>>("KEYS *"), [""; 0]);
}

#[test]
fn a_store_that_cannot_be_used_fails_and_shows_no_password() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, folder) = (silent.local_addr().unwrap().port(), tempfile::tempdir().unwrap());
    let mut stopped = Server::start();
    stopped.kill();
    let cases = [
        (format!("redis://:hunter2@127.0.0.1:{}", stopped.port), "refused"),
        (format!("redis://:hunter2@127.0.0.1:{port}"), "no answer within"),
        (format!("postgres://app:hunter2@127.0.0.1:{port}/shop"), "no answer within"),
        (format!("sqlite://{}/typo.db", folder.path().display()), "there is no such file"),
        ("memory".to_owned(), "only from inside its app"),
    ];
    std::thread::scope(|scope| {
        for (url, expected) in &cases {
            scope.spawn(move || {
                let error =
                    keys(POLICY, url, &["block", "monthly", "a", "1h"]).fails_with(expected);
                assert!(!error.contains("hunter2"), "{error}");
            });
        }
    });
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}
