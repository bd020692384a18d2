//! The recent use of each tenant of a fair bucket. It has a row of its own, and so has that of all new
//! tenants together.

use foldhash::HashMap;

use super::encoding::{Reader, Writer};
use super::key::Key;
use crate::algorithm::fair_bucket::RecentUse;
use crate::algorithm::{FairBucket, FromLimit};
use crate::store::database::interface::Row;
use crate::store::database::row_key;
use crate::store::remote::command::{Command, Tenant};
use crate::time::Nanos;

pub(super) struct Tenants<'a> {
    /// The keys of the batch's rows, and the values that they had.
    names: &'a [Vec<u8>],
    values: &'a HashMap<&'a [u8], &'a [u8]>,
    /// By the row's key, each use that has changed, and how long it is worth keeping.
    changed: HashMap<Vec<u8>, (RecentUse, Nanos)>,
}

/// The keys of the tenant's own row, and of that for new tenants.
pub(super) fn row_keys(names: &[Vec<u8>], tenant: Tenant) -> [Vec<u8>; 2] {
    [Some(tenant.id), None].map(|id| row_key::of_tenant(&names[tenant.key], id))
}

impl<'a> Tenants<'a> {
    pub(super) fn new(names: &'a [Vec<u8>], values: &'a HashMap<&'a [u8], &'a [u8]>) -> Self {
        Self { names, values, changed: HashMap::default() }
    }

    /// `None` if it has been forgotten.
    fn get(&self, name: &[u8], bucket: &FairBucket, now: Nanos) -> Option<RecentUse> {
        let changed = self.changed.get(name).map(|(recent, _)| *recent);
        let recent = changed.or_else(|| read(self.values.get(name)?, now))?;
        (now.saturating_sub(recent.as_of) < bucket.memory()).then_some(recent)
    }

    /// How long the command's tenant has to leave the bucket to others. 0 without `fair_by`.
    pub(super) fn wait(&self, key: &Key, command: &Command) -> Nanos {
        let Some(tenant) = command.tenant else { return 0 };
        let bucket = FairBucket::from_limit(&command.limit);
        let recent =
            row_keys(self.names, tenant).iter().find_map(|it| self.get(it, &bucket, key.now));
        let full_in = key.counter.level(key.now).whole_in;
        bucket.wait(recent.unwrap_or_default(), tenant.weight, command.cost, key.now, full_in)
    }

    /// Is called before the bucket is charged.
    pub(super) fn take(&mut self, key: &Key, command: &Command) {
        let Some(tenant) = command.tenant else { return };
        let bucket = FairBucket::from_limit(&command.limit);
        let (now, full_in) = (key.now, key.counter.level(key.now).whole_in);
        let after_taking = |recent: Option<RecentUse>| {
            bucket.after_taking(recent.unwrap_or_default(), now, command.cost, full_in)
        };
        let [own, new] = row_keys(self.names, tenant);
        let known = self.get(&own, &bucket, now);
        if known.is_none() {
            let together = after_taking(self.get(&new, &bucket, now)).of_many();
            self.changed.insert(new, (together, bucket.memory()));
        }
        self.changed.insert(own, (after_taking(known), bucket.memory()));
    }

    pub(super) fn into_rows(self) -> impl Iterator<Item = Row> {
        self.changed.into_iter().map(|(name, (recent, memory))| {
            let RecentUse { tokens, as_of, burst_left, full_at } = recent;
            let mut out = Writer::new(as_of);
            out.numbers([tokens.to_bits(), burst_left.to_bits(), out.until(full_at)]);
            out.into_row(name, as_of.saturating_add(memory))
        })
    }
}

fn read(value: &[u8], now: Nanos) -> Option<RecentUse> {
    let mut value = Reader::new(value, now)?;
    let [tokens, burst_left, full_in] = value.numbers()?;
    let [tokens, burst_left] = [tokens, burst_left].map(f64::from_bits);
    let recent =
        RecentUse { tokens, as_of: value.written.to, burst_left, full_at: value.time(full_in) };
    (tokens.is_finite() && tokens >= 0.0).then_some(recent)
}
