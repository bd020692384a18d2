//! What an operator does with a rule's keys: banning them, lifting their blocks, and listing those.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::blocked::{BlockList, BlockedKey};
use super::rule::ActiveRule;
use crate::config::{KeyId, MAX_PERIOD};
use crate::error::Error;
use crate::reason::Reason;
use crate::store::Check;
use crate::store::blocks::bans::Ban;
use crate::time::Nanos;

/// The most keys in a listing.
const MAX_LISTED: usize = 10_000;
/// How many keys a shared store is asked about at a time, so that requests do not queue behind a listing.
const STEP: usize = 256;

#[derive(Clone, Copy)]
pub(crate) enum Counts {
    Keep,
    Forget,
}

impl ActiveRule {
    /// Bans all of `keys` as one.
    pub(crate) async fn ban(
        &self,
        keys: &[KeyId],
        label: String,
        time: Nanos,
    ) -> Result<(), Error> {
        let until = self.blocks.now().saturating_add(time.min(MAX_PERIOD));
        let ban = Arc::new(Ban { keys: keys.into(), label: label.into(), until });
        self.blocks.add_own_ban(Arc::clone(&ban))?;
        let Some(remote) = self.remote() else { return Ok(()) };
        remote.blocks().write_bans().await?;
        self.blocks.check_is_in_force(&ban)?;
        // Other instances read the list only once a second, and those of older releases never. So each key's
        // own state gets a copy. The ban holds without it, so a failure is no error.
        let Some(rule) = self.store.as_remote() else { return Ok(()) };
        for key in keys {
            _ = rule.block(&self.plain(*key), until.saturating_sub(self.blocks.now())).await;
        }
        // Another instance may have lifted the ban before its copy was there to be lifted too.
        if remote.blocks().refresh().await.is_ok() && self.blocks.check_is_in_force(&ban).is_err() {
            _ = remote.unblock_under_any_algorithm(&self.name, keys).await;
        }
        Ok(())
    }

    /// Lifts the keys' bans, lock-outs and pauses. False if they had none, and no count that is to be forgotten.
    /// Even if the store is out of reach, this drops a ban that has not been written yet.
    pub(crate) async fn lift(&self, keys: &[KeyId], counts: Counts) -> Result<bool, Error> {
        let mut was_found = self.blocks.lift_own_bans(keys);
        // The keys' states go first, so that a ban which is only half lifted is still listed.
        for key in keys {
            was_found |= match counts {
                Counts::Keep => self.store.unblock(&self.plain(*key)).await?,
                Counts::Forget => self.store.reset(&self.plain(*key)).await?,
            };
        }
        let Some(remote) = self.remote() else { return Ok(was_found) };
        let banned = remote.blocks().lift(self.name, keys).await?;
        remote.unblock_under_any_algorithm(&self.name, &banned).await?;
        Ok(was_found || !banned.is_empty())
    }

    /// Blocks a key for an upstream's retry time. That is no ban, since pauses are many and short.
    #[cfg_attr(not(feature = "retry"), allow(dead_code, reason = "only `pause_as_asked` pauses"))]
    pub(crate) async fn pause(&self, key: KeyId, label: String, time: Nanos) -> Result<(), Error> {
        if !self.accepts_key(key) {
            return Err(Error::new(Reason::NeedlessKey.text()));
        }
        let time = time.min(MAX_PERIOD);
        self.note_lock_out(key, label, time);
        let result = self.store.pause(&self.plain(key), time).await;
        self.counters.last_blocked_before.fetch_max(self.clock().now() + 1, Relaxed);
        result
    }

    pub(crate) async fn blocked(&self) -> Result<BlockList, Error> {
        let (bans, now) = (self.current_bans().await?, self.blocks.now());
        let listed_ban = |ban: &Arc<Ban>| listed(&ban.label, ban.until.saturating_sub(now), true);
        let mut keys: Vec<_> = bans.iter().map(listed_ban).collect();
        let is_not_banned = |key, _: &str| self.blocks.banned_for(key) == 0;
        let lock_outs =
            self.lock_outs(is_not_banned, (MAX_LISTED + 1).saturating_sub(keys.len())).await?;
        keys.extend(lock_outs.iter().map(|(_, label, time_left)| listed(label, *time_left, false)));
        keys.sort_by(|a, b| (b.is_ban, b.time_left, &a.key).cmp(&(a.is_ban, a.time_left, &b.key)));
        let is_cut_short = keys.len() > MAX_LISTED;
        keys.truncate(MAX_LISTED);
        Ok(BlockList { keys, is_cut_short })
    }

    /// The longest ban of the `keys`, or else their longest lock-out, with no label.
    #[cfg(feature = "cli")]
    pub(crate) async fn block_of(&self, keys: &[KeyId]) -> Result<Option<BlockedKey>, Error> {
        let checks: Vec<_> = keys.iter().map(|key| self.plain(*key)).collect();
        let lock_outs =
            self.store.blocked_for(&checks).await?.into_iter().map(|time| (false, time));
        let bans = keys.iter().map(|key| (true, self.blocks.banned_for(*key)));
        let longest = bans.chain(lock_outs).filter(|(_, time_left)| *time_left > 0).max();
        Ok(longest.map(|(is_ban, time_left)| listed("", time_left, is_ban)))
    }

    /// The keys of the client that is shown as `label` among the bans, or else among the lock-outs and the most
    /// rejected. Empty if there is none.
    pub(crate) async fn shown_as(&self, label: &str) -> Result<Vec<KeyId>, Error> {
        let banned = self.banned_as(label).await?;
        if !banned.is_empty() {
            return Ok(banned);
        }
        let lock_outs = self.lock_outs(|_, text| text == label, 2).await?;
        let known = lock_outs.iter().map(|(key, ..)| *key).chain(self.counters.rejected_as(label));
        one_client(known.map(|key| vec![key]))
    }

    /// The same among the bans alone, which needs no scan of the store.
    pub(crate) async fn banned_as(&self, label: &str) -> Result<Vec<KeyId>, Error> {
        let bans = self.current_bans().await?;
        one_client(bans.iter().filter(|ban| *ban.label == *label).map(|ban| ban.keys.to_vec()))
    }

    async fn current_bans(&self) -> Result<Vec<Arc<Ban>>, Error> {
        if let Some(remote) = self.remote() {
            remote.blocks().refresh().await?;
        }
        Ok(self.blocks.bans())
    }

    /// The key, label and time left of the lock-outs that are `wanted`. It stops once it has `enough`.
    async fn lock_outs(
        &self,
        wanted: impl Fn(KeyId, &str) -> bool,
        enough: usize,
    ) -> Result<Vec<(KeyId, Box<str>, Nanos)>, Error> {
        let shared = self.remote().filter(|_| self.is_shared);
        let mut scan = shared.map(|remote| remote.blocks().scan_labels(&self.name));
        // This process's own come first, since the newest may not have been written yet.
        let mut labels: BTreeMap<_, _> =
            self.blocks.labels().iter().map(|(key, label)| (*key, label.text.clone())).collect();
        let (mut found, mut seen) = (Vec::new(), BTreeSet::new());
        loop {
            let new =
                labels.into_iter().filter(|(key, label)| wanted(*key, label) && seen.insert(*key));
            for step in new.collect::<Vec<_>>().chunks(STEP) {
                if found.len() >= enough {
                    return Ok(found);
                }
                let checks: Vec<_> = step.iter().map(|(key, _)| self.plain(*key)).collect();
                let times = step.iter().zip(self.store.blocked_for(&checks).await?);
                let blocked = times.filter(|(_, time_left)| *time_left > 0);
                found.extend(
                    blocked.map(|((key, label), time_left)| (*key, label.clone(), time_left)),
                );
            }
            let Some(scan) = scan.as_mut().filter(|_| found.len() < enough) else {
                return Ok(found);
            };
            let Some(next) = scan.next().await? else { return Ok(found) };
            labels = next;
        }
    }

    /// A block belongs to the whole key, whatever the plan, and never to one tenant.
    fn plain(&self, key: KeyId) -> Check {
        Check::plain(self, key, 1)
    }
}

fn listed(label: &str, time_left: Nanos, is_ban: bool) -> BlockedKey {
    BlockedKey { key: label.to_owned(), time_left: Duration::from_nanos(time_left), is_ban }
}

/// The keys of all `matches`, if those are of one client. A digest has only 32 bits, so two can share it.
fn one_client(mut matches: impl Iterator<Item = Vec<KeyId>>) -> Result<Vec<KeyId>, Error> {
    let mut keys = matches.next().unwrap_or_default();
    for other in matches {
        if !other.iter().any(|key| keys.contains(key)) {
            return Err(Error::new("several keys are shown like that, so give the key itself"));
        }
        keys.extend(other);
    }
    keys.sort_unstable();
    keys.dedup();
    Ok(keys)
}
