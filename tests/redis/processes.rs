//! Three processes hammer the same keys through the layer. Each is this test program again.

use std::convert::Infallible;
use std::process::{Command, Stdio};

use futures_util::future::join_all;
use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{PolicyReader, RateLimitLayer};

use crate::deployments::Cluster;
use crate::store;
use crate::support::redis::Server;

const NAME: &str = "processes::three_processes_admit_exactly_the_limit";

/// Prints the user of each request that passes. Half of all requests are user 0's.
#[tokio::main]
async fn hammer(url: &str, policy: &str, tasks: usize) {
    let layer = RateLimitLayer::builder(PolicyReader::new().parse(policy).unwrap())
        .store(store(url))
        .build()
        .unwrap();
    let service =
        layer.layer(service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new()))));
    let task = |task: usize| {
        let service = service.clone();
        tokio::spawn(async move {
            for number in 0..640 / tasks {
                let user = (task + number) % 2 * (1 + (task + number) / 2 % 8);
                match service
                    .clone()
                    .oneshot(
                        Request::get("/").header("user", format!("{{{user}}}")).body(()).unwrap(),
                    )
                    .await
                    .unwrap()
                    .status()
                    .as_u16()
                {
                    200 => println!("\nadmitted {user}"),
                    status => assert_eq!(status, 429),
                }
            }
        })
    };
    join_all((0..tasks).map(task)).await.into_iter().for_each(Result::unwrap);
    assert!(layer.snapshot().rules.iter().all(|rule| rule.store_fallbacks == 0));
}

/// How many passed in all, and how many of them were user 0's.
fn admitted(url: &str, policy: &str, tasks: usize) -> (usize, usize) {
    let process = |()| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args([NAME, "--exact", "--nocapture"])
            .env("SLUICE_HAMMER", format!("{url} {tasks} {policy}"))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let outputs = [(); 3].map(process).map(|process| process.wait_with_output().unwrap());
    assert!(outputs.iter().all(|output| output.status.success()));
    let all = outputs.map(|output| String::from_utf8(output.stdout).unwrap()).concat();
    (all.matches("admitted ").count(), all.matches("admitted 0").count())
}

#[test]
fn three_processes_admit_exactly_the_limit() {
    if let Ok(job) = std::env::var("SLUICE_HAMMER") {
        let words: Vec<_> = job.splitn(3, ' ').collect();
        return hammer(words[0], words[2], words[1].parse().unwrap());
    }
    let (server, cluster) = (Server::start(), Cluster::start());
    for url in [server.url(), cluster.url()] {
        let global = |name: &str, more: &str| {
            format!("[[rule]]\nname = '{name}'\nkey = 'global'\nrate = '500/week'\n{more}\n")
        };
        assert_eq!(admitted(&url, &global("plain", ""), 1).0, 500);
        assert_eq!(admitted(&url, &global("merged", ""), 64).0, 500);
        assert_eq!(admitted(&url, &global("log", "algorithm = 'sliding-log'"), 64).0, 500);
        assert_eq!(admitted(&url, &global("sharded", "shards = 8"), 64).0, 500);
        assert!(
            (500 - 3 * 20..=500).contains(&admitted(&url, &global("ahead", "prefetch = 20"), 8).0)
        );
        let both = global("both", "[[rule]]\nname = 'user'\nkey = 'header:user'\nrate = '70/week'");
        assert_eq!(admitted(&url, &both, 64), (500, 70));
    }
    assert!(cluster.0.iter().all(|node| !node.keys().is_empty()));
}
