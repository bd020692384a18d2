//! Processes that hammer the same keys through the layer. Each is this test program again, running the test
//! that has started it. That test must begin with [`work_if_asked`].

use std::convert::Infallible;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use futures_util::future::join_all;
use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{PolicyReader, RateLimitLayer, Store};

/// In a process from [`start`], does its job and exits.
pub fn work_if_asked() {
    let Ok(job) = std::env::var("SLUICE_HAMMER") else { return };
    let words: Vec<_> = job.splitn(4, '\n').collect();
    hammer(words[0], words[3], words[1].parse().unwrap(), words[2].parse().unwrap());
    std::process::exit(0);
}

/// Prints the user of each request that passes. Half of all requests are user 0's.
#[tokio::main]
async fn hammer(url: &str, policy: &str, tasks: usize, requests: usize) {
    // A deadline that a busy test machine does not miss.
    let store = Store::from_url(url).unwrap().deadline(Duration::from_secs(10));
    let policy = PolicyReader::new().parse(policy).unwrap();
    let layer = RateLimitLayer::builder(policy).store(store).build().unwrap();
    let service =
        layer.layer(service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new()))));
    let task = |task: usize| {
        let service = service.clone();
        tokio::spawn(async move {
            for number in 0..requests / tasks {
                let user = (task + number) % 2 * (1 + (task + number) / 2 % 8);
                let request = Request::get("/").header("user", format!("{{{user}}}"));
                let response = service.clone().oneshot(request.body(()).unwrap()).await;
                match response.unwrap().status().as_u16() {
                    200 => println!("\nadmitted {user}"),
                    status => assert_eq!(status, 429),
                }
            }
        })
    };
    join_all((0..tasks).map(task)).await.into_iter().for_each(Result::unwrap);
    assert!(layer.snapshot().rules.iter().all(|rule| rule.store_fallbacks == 0));
}

pub fn start(url: &str, policy: &str, tasks: usize, requests: usize) -> Child {
    // The test runner names each thread after its test.
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([&test, "--exact", "--nocapture"]).stdout(Stdio::piped());
    command.env("SLUICE_HAMMER", format!("{url}\n{tasks}\n{requests}\n{policy}")).spawn().unwrap()
}

/// How many passed in three processes, and how many of them were user 0's.
fn admitted(url: &str, policy: &str, tasks: usize) -> (usize, usize) {
    let processes = [(); 3].map(|()| start(url, policy, tasks, 640));
    let outputs = processes.map(|process| process.wait_with_output().unwrap());
    assert!(outputs.iter().all(|output| output.status.success()));
    let all = outputs.map(|output| String::from_utf8(output.stdout).unwrap()).concat();
    (all.matches("admitted ").count(), all.matches("admitted 0").count())
}

pub fn assert_three_admit_exactly_the_limit(url: &str) {
    let global = |name: &str, more: &str| {
        format!("[[rule]]\nname = '{name}'\nkey = 'global'\nrate = '500/week'\n{more}\n")
    };
    assert_eq!(admitted(url, &global("plain", ""), 1).0, 500);
    assert_eq!(admitted(url, &global("merged", ""), 64).0, 500);
    assert_eq!(admitted(url, &global("log", "algorithm = 'sliding-log'"), 64).0, 500);
    assert_eq!(admitted(url, &global("sharded", "shards = 8"), 64).0, 500);
    let prefetching = admitted(url, &global("ahead", "prefetch = 20"), 8).0;
    assert!((500 - 3 * 20..=500).contains(&prefetching));
    let both = global("both", "[[rule]]\nname = 'user'\nkey = 'header:user'\nrate = '70/week'");
    assert_eq!(admitted(url, &both, 64), (500, 70));
}
