//! Which node of a cluster has which key. Each node has its own lane, so one that is down holds up
//! only its own keys.

use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use redis::{ServerError, Value};

use super::batch::Batch;
use super::call::Call;
use super::config::Address;
use super::connection::query;
use super::key_name::KeyName;
use super::lane::Lane;
use super::link::{Link, Servers};
use crate::error::Error;
use crate::sync::lock;

const SLOTS: u16 = 16_384;
const MAX_REDIRECTS: u8 = 3;

pub(super) struct Cluster {
    /// Each range's first slot and its master, in order, never empty.
    owners: ArcSwap<Vec<(u16, Arc<Lane>)>>,
    lanes: Mutex<HashMap<Address, Arc<Lane>>>,
    is_refreshing: AtomicBool,
    refreshes: AtomicUsize,
}

/// Our keys hold no braces, so the whole name decides.
pub(super) fn slot_of(key: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(key) % SLOTS
}

/// A script of one key can follow a slot that is being moved, where one of several cannot.
pub(super) fn batch_by_key(calls: Vec<Box<Call>>) -> Vec<Batch> {
    let mut batches = HashMap::<_, Batch>::default();
    for call in calls {
        batches.entry(KeyName::of(&call.row[0])).or_default().add(call);
    }
    batches.into_values().collect()
}

impl Cluster {
    /// Until the first redirection or failure, all slots count as the first node's.
    pub(super) fn new(seeds: &[Address]) -> Self {
        let first = Lane::new(seeds[0].clone());
        Self {
            lanes: Mutex::new([(first.address.clone(), Arc::clone(&first))].into_iter().collect()),
            owners: ArcSwap::from_pointee(vec![(0, first)]),
            is_refreshing: false.into(),
            refreshes: 0.into(),
        }
    }

    pub(super) fn lane_for(&self, call: &Call) -> Arc<Lane> {
        let mut key = Vec::with_capacity(128);
        KeyName::of(&call.row[0]).write(&mut key);
        let (slot, owners) = (slot_of(&key), self.owners.load());
        Arc::clone(&owners[owners.partition_point(|(first, _)| *first <= slot).saturating_sub(1)].1)
    }

    pub(super) fn is_any_down(&self) -> bool {
        self.owners.load().iter().any(|(_, lane)| lane.is_down())
    }

    fn lane_at(&self, address: Address) -> Arc<Lane> {
        Arc::clone(lock(&self.lanes).entry(address.clone()).or_insert_with(|| Lane::new(address)))
    }

    /// A redirected script has not run, so it is safe to send on.
    pub(super) fn redirect(
        &self,
        link: &Arc<Link>,
        from: &Address,
        redirection: &ServerError,
        batch: Batch,
    ) {
        let is_asking = redirection.code() == "ASK";
        let target =
            redirection.details().and_then(|details| details.split_once(' ')?.1.rsplit_once(':'));
        let lane =
            target.and_then(|(host, port)| Some(self.lane_at(from.peer(host, port.parse().ok()?))));
        for call in batch.into_calls() {
            match &lane {
                Some(lane) if call.redirects < MAX_REDIRECTS => {
                    let redirects = call.redirects + 1;
                    lane.carry(link, Box::new(Call { redirects, is_asking, ..*call }));
                }
                _ => call.fail(&Error::new("the cluster's nodes disagree on who has a slot")),
            }
        }
        if !is_asking {
            self.refresh(link);
        }
    }

    /// Asks for the slots' owners in the background, unless that is under way.
    pub(super) fn refresh(&self, link: &Arc<Link>) {
        if !self.is_refreshing.swap(true, AcqRel) {
            link.spawn(Refreshing(Arc::clone(link)).run());
        }
    }

    async fn learn_owners(&self, link: &Link) {
        // Healthy nodes first, and another each time, since one may be behind the news.
        let mut known: Vec<_> =
            self.owners.load().iter().map(|(_, lane)| Arc::clone(lane)).collect();
        let first = self.refreshes.fetch_add(1, Relaxed) % known.len();
        known.rotate_left(first);
        let healthy = known.iter().filter(|lane| !lane.is_down()).map(|lane| &lane.address).take(3);
        for node in healthy.chain(&link.config.seeds).cloned().collect::<Vec<_>>() {
            let ranges = query::<Vec<Vec<Value>>>(
                &link.config,
                &node,
                &link.config.login,
                redis::cmd("CLUSTER").arg("SLOTS"),
            )
            .await;
            let mut owners: Vec<_> =
                ranges.iter().flatten().filter_map(|range| self.owner(&node, range)).collect();
            if !owners.is_empty() {
                owners.sort_by_key(|(first, _)| *first);
                lock(&self.lanes)
                    .retain(|_, lane| owners.iter().any(|(_, owner)| Arc::ptr_eq(owner, lane)));
                return self.owners.store(Arc::new(owners));
            }
        }
    }

    fn owner(&self, asked: &Address, range: &[Value]) -> Option<(u16, Arc<Lane>)> {
        let [Value::Int(first), _, Value::Array(master), ..] = range else { return None };
        let [host, Value::Int(port), ..] = &master[..] else { return None };
        let host: String = redis::from_redis_value_ref(host).unwrap_or_default();
        Some((
            u16::try_from(*first).ok()?,
            self.lane_at(asked.peer(&host, u16::try_from(*port).ok()?)),
        ))
    }
}

struct Refreshing(Arc<Link>);

impl Refreshing {
    async fn run(self) {
        if let Servers::Cluster(cluster) = &self.0.servers {
            cluster.learn_owners(&self.0).await;
        }
    }
}

impl Drop for Refreshing {
    fn drop(&mut self) {
        if let Servers::Cluster(cluster) = &self.0.servers {
            cluster.is_refreshing.store(false, Release);
        }
    }
}
