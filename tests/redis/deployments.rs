//! A cluster, and a master with its replica and Sentinel.

use crate::support::ports::wait_for;
use crate::support::redis::Server;

pub struct Cluster(pub Vec<Server>);

fn reports(server: &Server, command: &str, text: &str) {
    wait_for(text, || server.run::<String>(command).contains(text));
}

pub fn id(node: &Server) -> String {
    node.run("CLUSTER MYID")
}

impl Cluster {
    pub fn start() -> Self {
        Self::with(Default::default(), [0; 3])
    }

    /// Each node gets its further settings, and is met at its port if that is not 0.
    pub fn with(configs: [String; 3], ports: [u16; 3]) -> Self {
        let mut cluster = Self(Vec::new());
        for third in 0..3 {
            let slots: Vec<usize> = (16_384 * third / 3..16_384 * (third + 1) / 3).collect();
            let node = cluster.add_node(&configs[third], ports[third]);
            redis::cmd("CLUSTER").arg("ADDSLOTS").arg(slots).exec(&mut node.connect()).unwrap();
        }
        for node in &cluster.0 {
            reports(node, "CLUSTER INFO", "cluster_slots_ok:16384");
            reports(node, "CLUSTER INFO", "cluster_state:ok");
        }
        cluster
    }

    fn add_node(&mut self, config: &str, port: u16) -> &Server {
        let node = Server::with(&format!(
            "cluster-enabled yes\ncluster-node-timeout 2000\ncluster-require-full-coverage no\n{config}"
        ));
        node.run::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", self.0.len() + 1));
        let port = if port == 0 { node.port } else { port };
        self.0.iter().for_each(|other| other.run(&format!("CLUSTER MEET 127.0.0.1 {port}")));
        self.0.push(node);
        &self.0[self.0.len() - 1]
    }

    pub fn add_replica_of(&mut self, master: usize) {
        let master = id(&self.0[master]);
        let replica = self.add_node("", 0);
        // A replica that has not yet heard of its master's slots would take over none.
        reports(replica, "CLUSTER INFO", "cluster_slots_ok:16384");
        replica.run::<()>(&format!("CLUSTER REPLICATE {master}"));
        reports(replica, "INFO replication", "master_link_status:up");
        self.0.iter().for_each(|node| reports(node, "CLUSTER NODES", &format!("slave {master}")));
    }

    pub fn url(&self) -> String {
        format!(
            "redis+cluster://{}",
            self.0
                .iter()
                .map(|node| format!("127.0.0.1:{}", node.port))
                .collect::<Vec<_>>()
                .join(",")
        )
    }
}

pub struct Watched {
    pub master: Server,
    pub replica: Server,
    pub sentinel: Server,
}

impl Watched {
    pub fn start() -> Self {
        let master = Server::start();
        let replica = Server::with(&format!("replicaof 127.0.0.1 {}", master.port));
        reports(&replica, "INFO replication", "master_link_status:up");
        let sentinel = Server::with(&format!(
            "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 1500",
            master.port
        ));
        wait_for("the Sentinel to see the replica", || {
            sentinel
                .run::<Vec<Vec<String>>>("SENTINEL replicas main")
                .concat()
                .contains(&"ok".to_owned())
        });
        Self { master, replica, sentinel }
    }
}
