//! The way to Redis: which node has a call's key.
//!
//! Each node of a cluster has its own queue, so one that is down holds up only its own keys.

use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use arc_swap::ArcSwap;
use foldhash::HashMap;

use super::background;
use super::call::Call;
use super::config::Config;
use super::context::StoreContext;
use super::driver::Driver;
use super::flight::Router;
use super::node::Node;
use super::transport::cluster::{Redirection, slot_of, slot_owners};
use super::transport::connection::within;
use super::transport::url::{Address, Topology};
use crate::monitor::snapshot::StoreSnapshot;
use crate::monitor::timings::{Distribution, Timings};
use crate::sync::lock;

/// Each range's first slot and its master, in order. Never empty.
type Owners = Vec<(u16, Arc<Node>)>;

pub(super) struct Link {
    pub context: Arc<StoreContext>,
    /// Set by the first call. Until a cluster tells otherwise, all slots count as the first node's.
    owners: OnceLock<ArcSwap<Owners>>,
    nodes: Mutex<HashMap<Address, Arc<Node>>>,
    is_refreshing: AtomicBool,
    refreshes: AtomicUsize,
    this: Weak<Self>,
}

impl Link {
    pub(super) fn new(config: Config) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            context: Arc::new(StoreContext::new(config)),
            owners: OnceLock::new(),
            nodes: Mutex::default(),
            is_refreshing: false.into(),
            refreshes: 0.into(),
            this: Weak::clone(this),
        })
    }

    pub(super) fn send(&self, call: Box<Call>) {
        let owners = self.owners().load();
        let mut index = 0;
        if owners.len() > 1 {
            let mut key = Vec::with_capacity(128);
            call.first_key_name().write(&mut key);
            let slot = slot_of(&key);
            index = owners.partition_point(|(first, _)| *first <= slot).saturating_sub(1);
        }
        owners[index].1.push(call);
    }

    pub(super) fn snapshot(&self) -> StoreSnapshot {
        let (context, nodes) = (&self.context, lock(&self.nodes));
        StoreSnapshot {
            down: nodes.values().any(|node| node.is_down()),
            errors: context.errors.load(Relaxed),
            round_trips: Timings(Distribution::of([&context.round_trips])),
            backlog: nodes.values().map(|node| node.backlog()).sum(),
            overloaded: context.overloaded.load(Relaxed),
            given_up: context.ledger.given_up(),
        }
    }

    fn owners(&self) -> &ArcSwap<Owners> {
        let seed = &self.context.config.access.url.seeds[0];
        self.owners.get_or_init(|| ArcSwap::from_pointee(vec![(0, self.node_at(seed))]))
    }

    fn node_at(&self, address: &Address) -> Arc<Node> {
        let start = || {
            let node = Arc::new(Node::new(address.clone(), Arc::clone(&self.context)));
            let is_cluster = self.context.config.access.url.topology == Topology::Cluster;
            Driver::start(Arc::clone(&node), is_cluster.then(|| Weak::clone(&self.this) as _));
            node
        };
        Arc::clone(lock(&self.nodes).entry(address.clone()).or_insert_with(start))
    }

    async fn learn_owners(&self) {
        // Healthy nodes first, and another each time, since one may be behind the news.
        let mut known: Vec<_> =
            self.owners().load().iter().map(|(_, node)| Arc::clone(node)).collect();
        let first = self.refreshes.fetch_add(1, Relaxed) % known.len();
        known.rotate_left(first);
        known.retain(|node| !node.is_down());
        let StoreContext { config, dialer, .. } = &*self.context;
        let healthy = known.into_iter().take(3).map(|node| node.address.clone());
        for asked in healthy.chain(config.access.url.seeds.clone()).collect::<Vec<_>>() {
            let owners = within(config.connect_timeout(), slot_owners(dialer, &asked))
                .await
                .unwrap_or_default();
            if !owners.is_empty() {
                return self.replace_owners(&owners);
            }
        }
    }

    fn replace_owners(&self, owners: &[(u16, Address)]) {
        self.owners().store(Arc::new(
            owners.iter().map(|(first, owner)| (*first, self.node_at(owner))).collect(),
        ));
        let is_gone =
            |address: &Address, _: &mut Arc<Node>| owners.iter().all(|(_, owner)| owner != address);
        let gone: Vec<_> = lock(&self.nodes).extract_if(is_gone).collect();
        // What was owed to a master that has failed goes to its successor.
        gone.iter().flat_map(|(_, node)| node.retire(false)).for_each(|call| self.send(call));
    }
}

impl Router for Link {
    fn redirect(&self, redirection: &Redirection, mut call: Box<Call>) {
        call.is_asking = redirection.is_temporary;
        self.node_at(&redirection.to).push(call);
        if !redirection.is_temporary {
            self.refresh();
        }
    }

    fn refresh(&self) {
        if let Some(link) = self.this.upgrade().filter(|_| !self.is_refreshing.swap(true, AcqRel)) {
            background::spawn(async move {
                link.learn_owners().await;
                link.is_refreshing.store(false, Release);
            });
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        lock(&self.nodes).values().for_each(|node| drop(node.retire(true)));
    }
}
