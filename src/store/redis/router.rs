//! The way to Redis: which node has a key, and how to connect to it.

use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use arc_swap::ArcSwap;
use foldhash::HashMap;

use super::config::Config;
use super::connection::{Cluster, RedisConnection};
use super::transport::cluster::{Redirection, slot_of, slot_owners};
use super::transport::connection::within;
use super::transport::dialer::Dialer;
use super::transport::sentinel::Sentinels;
use super::transport::url::{Address, Topology};
use crate::error::Error;
use crate::store::remote::backend::{Backend, BoxFuture, Connection, Server};
use crate::store::remote::background;
use crate::store::remote::context::StoreContext;
use crate::store::remote::driver::Driver;
use crate::store::remote::key_name::KeyName;
use crate::store::remote::queue::Queue;
use crate::store::remote::store::RemoteStore;
use crate::sync::lock;

/// Each range's first slot, and its master's address and queue, in order. Never empty.
type Owners = Vec<(u16, Address, Arc<Queue>)>;

pub(super) struct Router {
    config: Arc<Config>,
    context: Arc<StoreContext>,
    dialer: Arc<Dialer>,
    /// Set by the first call. Until a cluster tells otherwise, all slots count as the first node's.
    owners: OnceLock<ArcSwap<Owners>>,
    queues: Mutex<HashMap<Address, Arc<Queue>>>,
    is_refreshing: AtomicBool,
    refreshes: AtomicUsize,
    this: Weak<Self>,
}

/// One server. With Sentinels it is whichever they name, and not the one at `address`.
struct Node {
    address: Address,
    config: Arc<Config>,
    context: Arc<StoreContext>,
    dialer: Arc<Dialer>,
    sentinels: Option<Arc<Sentinels>>,
    /// Present in a cluster.
    cluster: Option<Weak<dyn Cluster>>,
}

impl Router {
    /// A store on the servers of `config`. It does not connect yet.
    pub(super) fn open(config: Config) -> Arc<RemoteStore> {
        let context = Arc::new(StoreContext::new(config.settings.clone()));
        let is_cluster = config.access.url.topology == Topology::Cluster;
        context.has_one_key_per_batch.store(is_cluster, Relaxed);
        let router = Arc::new_cyclic(|this| Self {
            dialer: Arc::new(Dialer::new(config.access.clone())),
            config: Arc::new(config),
            context: Arc::clone(&context),
            owners: OnceLock::new(),
            queues: Mutex::default(),
            is_refreshing: false.into(),
            refreshes: 0.into(),
            this: Weak::clone(this),
        });
        RemoteStore::new(context, router)
    }

    fn owners(&self) -> &ArcSwap<Owners> {
        let seed = &self.config.access.url.seeds[0];
        let first = || ArcSwap::from_pointee(vec![(0, seed.clone(), self.queue_at(seed))]);
        self.owners.get_or_init(first)
    }

    fn queue_at(&self, address: &Address) -> Arc<Queue> {
        let start = || {
            let queue = Arc::new(Queue::new(address.to_string(), Arc::clone(&self.context)));
            Driver::start(Arc::clone(&queue), Arc::new(self.node_at(address)));
            queue
        };
        Arc::clone(lock(&self.queues).entry(address.clone()).or_insert_with(start))
    }

    fn node_at(&self, address: &Address) -> Node {
        let (topology, dialer) = (&self.config.access.url.topology, Arc::clone(&self.dialer));
        let sentinels = match topology {
            Topology::Sentinel { master } => {
                let timeout = self.config.sentinel_timeout();
                Some(Arc::new(Sentinels::new(Arc::clone(&dialer), master.clone(), timeout)))
            }
            _ => None,
        };
        Node {
            address: address.clone(),
            config: Arc::clone(&self.config),
            context: Arc::clone(&self.context),
            cluster: (*topology == Topology::Cluster).then(|| Weak::clone(&self.this) as _),
            dialer,
            sentinels,
        }
    }

    async fn learn_owners(&self) {
        // Healthy nodes first, and another each time, since one may be behind the news.
        let mut known = Owners::clone(&self.owners().load());
        let first = self.refreshes.fetch_add(1, Relaxed) % known.len();
        known.rotate_left(first);
        known.retain(|(.., queue)| !queue.is_down());
        let healthy = known.into_iter().take(3).map(|(_, address, _)| address);
        let Config { settings, access, .. } = &*self.config;
        for asked in healthy.chain(access.url.seeds.clone()).collect::<Vec<_>>() {
            let owners = within(settings.connect_timeout(), slot_owners(&self.dialer, &asked))
                .await
                .unwrap_or_default();
            if !owners.is_empty() {
                return self.replace_owners(&owners);
            }
        }
    }

    fn replace_owners(&self, owners: &[(u16, Address)]) {
        let with_queue =
            |(first, owner): &(u16, Address)| (*first, owner.clone(), self.queue_at(owner));
        self.owners().store(Arc::new(owners.iter().map(with_queue).collect()));
        let is_gone = |address: &Address, _: &mut Arc<Queue>| {
            owners.iter().all(|(_, owner)| owner != address)
        };
        let gone: Vec<_> = lock(&self.queues).extract_if(is_gone).collect();
        // What was owed to a master that has failed goes to its successor.
        gone.iter().for_each(|(_, queue)| queue.hand_over(|key| self.queue_for(key)));
    }
}

fn owner_of(owners: &Owners, slot: u16) -> &(u16, Address, Arc<Queue>) {
    &owners[owners.partition_point(|(first, ..)| *first <= slot).saturating_sub(1)]
}

impl Backend for Router {
    fn queue_for(&self, key: &KeyName<'_>) -> Arc<Queue> {
        let owners = self.owners().load();
        let mut slot = 0;
        if owners.len() > 1 {
            let mut name = Vec::with_capacity(128);
            key.write(&mut name);
            slot = slot_of(&name);
        }
        Arc::clone(&owner_of(&owners, slot).2)
    }

    fn queues(&self) -> Vec<Arc<Queue>> {
        lock(&self.queues).values().cloned().collect()
    }
}

impl Cluster for Router {
    fn follow(&self, redirection: &Redirection, from: &Address) -> Option<Arc<Queue>> {
        if !redirection.is_temporary {
            self.refresh();
        }
        if let Some(address) = &redirection.to {
            return Some(self.queue_at(address));
        }
        let owners = self.owners().load();
        let (_, owner, queue) = owner_of(&owners, redirection.slot);
        (owner != from && !redirection.is_temporary).then(|| Arc::clone(queue))
    }

    fn refresh(&self) {
        if let Some(router) = self.this.upgrade().filter(|_| !self.is_refreshing.swap(true, AcqRel))
        {
            background::spawn(async move {
                router.learn_owners().await;
                router.is_refreshing.store(false, Release);
            });
        }
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        lock(&self.queues).values().for_each(|queue| queue.retire());
    }
}

impl Server for Node {
    fn connect(self: Arc<Self>) -> BoxFuture<Result<Box<dyn Connection>, Error>> {
        Box::pin(async move {
            let Self { address, config, context, dialer, sentinels, cluster } = &*self;
            let (socket, superseded): (_, BoxFuture<()>) = match sentinels {
                Some(sentinels) => {
                    let (socket, master) = sentinels.connect_to_master().await?;
                    (socket, Box::pin(Arc::clone(sentinels).master_changes(master)))
                }
                None => {
                    let timeout = config.settings.connect_timeout();
                    (
                        within(timeout, dialer.connect(address)).await?,
                        Box::pin(std::future::pending()),
                    )
                }
            };
            let connection =
                RedisConnection::new(socket, superseded, address, config, context, cluster.clone());
            Ok(Box::new(connection) as _)
        })
    }

    fn note_failure(&self) {
        self.cluster.iter().filter_map(Weak::upgrade).for_each(|cluster| cluster.refresh());
    }
}
