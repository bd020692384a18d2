//! This crate beside its peers, through public APIs only. docs/performance.md has the method.
//!
//! `--quick` measures the headline rows. Other arguments choose sections by name.
#![expect(clippy::disallowed_methods, reason = "a benchmark measures real time")]

#[path = "peers/adaptive.rs"]
mod adaptive;
#[path = "../tests/support/backend.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod backend;
#[path = "peers/databases.rs"]
mod databases;
#[path = "peers/decisions.rs"]
mod decisions;
#[path = "peers/layers.rs"]
mod layers;
#[path = "peers/load.rs"]
mod load;
#[path = "peers/measure.rs"]
mod measure;
#[path = "peers/memory.rs"]
mod memory;
#[path = "../tests/support/ports.rs"]
mod ports;
#[path = "../tests/support/postgres.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod postgres;
#[path = "peers/programs.rs"]
mod programs;
#[path = "../tests/support/proxy.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod proxy;
#[path = "peers/scale.rs"]
mod scale;
#[path = "../tests/support/redis.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod server;
#[path = "peers/services.rs"]
mod services;
#[path = "peers/shared.rs"]
mod shared;
#[path = "peers/sockets.rs"]
mod sockets;
#[path = "../tests/support/workloads.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod workloads;

/// A section prints its details, and returns its headline rows.
type Section = fn(bool) -> Vec<(&'static str, f64)>;

const HEADLINES: [(&str, Section); 5] = [
    ("decisions", decisions::headline),
    ("memory", memory::headline),
    ("layers", layers::headline),
    ("redis", shared::headline),
    ("databases", databases::headline),
];
const DETAILS: [(&str, fn()); 15] = [
    ("hasher", decisions::against_fast_hasher),
    ("algorithms", decisions::other_algorithms),
    ("bans", decisions::bans),
    ("check", programs::check),
    ("stalls", scale::slowest_call),
    ("waiters", scale::waiters_apart),
    ("requests", layers::details),
    ("adaptive", adaptive::simulations),
    ("adaptive-services", services::on_virtual_time),
    ("adaptive-sockets", sockets::run),
    ("adaptive-cost", adaptive::cost),
    ("round-trips", shared::details),
    ("disk", databases::bytes_on_disk),
    ("replay", programs::replay),
    ("wrk", programs::server_under_wrk),
];

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [flag, case] = &arguments[..]
        && flag == "--fill"
    {
        return memory::fill(case);
    }
    if arguments == ["--waiters"] {
        return scale::waiters();
    }
    let is_quick = arguments.iter().any(|argument| argument == "--quick");
    let names: Vec<_> = arguments.iter().filter(|argument| !argument.starts_with("--")).collect();
    let is_chosen = |name: &str| names.is_empty() || names.iter().any(|chosen| *chosen == name);

    let mut rows = Vec::new();
    for (name, section) in HEADLINES.into_iter().filter(|(name, _)| is_chosen(name)) {
        println!("\n== {name}");
        rows.extend(section(is_quick));
    }
    for (name, section) in DETAILS.into_iter().filter(|(name, _)| !is_quick && is_chosen(name)) {
        println!("\n== {name}");
        section();
    }
    println!();
    rows.iter().for_each(|(name, value)| println!("{name}={value:.2}"));
}
