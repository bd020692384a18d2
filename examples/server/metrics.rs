//! `/metrics`: the limiter's, and the process's CPU, memory and disk.

use axum::Router;
use axum::routing::get;
use metrics::{counter, describe_counter, describe_gauge, gauge};
use metrics_exporter_prometheus::{BuildError, PrometheusBuilder};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tower_sluice::RateLimitLayer;

const BUCKETS: [f64; 12] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

pub fn routes(layer: RateLimitLayer) -> Result<Router, BuildError> {
    let recorder = PrometheusBuilder::new().set_buckets(&BUCKETS)?.install_recorder()?;
    // The recorder keeps histograms' samples until it is told to fold them in.
    let upkeep = recorder.clone();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(std::time::Duration::from_secs(5));
            upkeep.run_upkeep();
        }
    });
    let render = async move || {
        layer.publish_metrics();
        publish_process();
        recorder.render() + &cpu_time()
    };
    Ok(Router::new().route("/metrics", get(render)))
}

fn with_process<T>(read: impl FnOnce(&sysinfo::Process) -> T) -> Option<T> {
    let (mut system, own) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[own]),
        false,
        ProcessRefreshKind::nothing().with_cpu().with_memory().with_disk_usage(),
    );
    system.process(own).map(read)
}

fn publish_process() {
    describe_gauge!("process_resident_memory_bytes", "Memory in use.");
    describe_counter!("process_disk_read_bytes_total", "Bytes read from disk.");
    describe_counter!("process_disk_written_bytes_total", "Bytes written to disk.");
    describe_gauge!("tokio_tasks", "Tasks alive in the runtime.");
    gauge!("tokio_tasks").set(tokio::runtime::Handle::current().metrics().num_alive_tasks() as f64);
    with_process(|process| {
        gauge!("process_resident_memory_bytes").set(process.memory() as f64);
        counter!("process_disk_read_bytes_total").absolute(process.disk_usage().total_read_bytes);
        counter!("process_disk_written_bytes_total")
            .absolute(process.disk_usage().total_written_bytes);
    });
}

/// Written here, since the `metrics` crate's counters are whole numbers.
fn cpu_time() -> String {
    const NAME: &str = "process_cpu_seconds_total";
    let seconds = with_process(|process| process.accumulated_cpu_time() as f64 / 1e3);
    seconds
        .map(|seconds| {
            format!("# HELP {NAME} CPU time used.\n# TYPE {NAME} counter\n{NAME} {seconds}\n")
        })
        .unwrap_or_default()
}
