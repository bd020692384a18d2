//! Several processes on one server, and on one cluster.

use crate::deployments::Cluster;
use crate::support::processes;
use crate::support::redis::Server;

#[test]
fn three_processes_admit_exactly_the_limit() {
    processes::work_if_asked();
    let (server, cluster) = (Server::start(), Cluster::start());
    processes::assert_three_admit_exactly_the_limit(&server.url());
    processes::assert_three_admit_exactly_the_limit(&cluster.url());
    assert!(cluster.0.iter().all(|node| !node.keys().is_empty()));
}
