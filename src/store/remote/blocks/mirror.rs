//! This process's copy of the stored list of bans: reading what has changed, and writing edits.

use std::collections::{BTreeSet, HashMap};
use std::hash::BuildHasher;
use std::sync::Arc;

use super::client::Client;
use super::edit::{Changes, Edit, Lift, OwnBans};
use super::format::{Stamps, read_head, read_page, write_head, write_page};
use super::page::{Entry, PAGES, Page, SeenLifted};
use crate::config::MAX_PERIOD;
use crate::error::Error;
use crate::store::blocks::registry::Registry;
use crate::store::remote::query::{Name, Write};
use crate::sync::Once;
use crate::time::{MINUTE, Nanos};

/// How often an edit is tried while other instances keep changing the list.
const MAX_TRIES: usize = 100;
/// A page outlasts its last ban by this.
const LINGER: Nanos = MINUTE;

pub(super) struct Mirror {
    client: Arc<Client>,
    registry: Arc<Registry>,
    /// The head as it was last read, and its bytes, which the next write expects.
    head: Stamps,
    head_bytes: Vec<u8>,
    pages: Box<[Page; PAGES]>,
    /// The stamp that each page had when it was read.
    stamps: Stamps,
    seen_lifted: [SeenLifted; PAGES],
    /// The pages that the store has lost or has wrong, and that are still to be written.
    corrected: BTreeSet<usize>,
    /// The store's date at its last answer, and this process's time then.
    times: (Nanos, Nanos),
    /// The bans that have been lifted or replaced, until the task takes them.
    pub lifted: Vec<Entry>,
    /// The lifted bans that a store which has gone back in time has had again, until the task takes them.
    pub revived: Vec<Entry>,
    format_error: Once,
}

impl Mirror {
    pub(super) fn new(client: Arc<Client>, registry: Arc<Registry>) -> Self {
        Self {
            client,
            registry,
            head: [0; PAGES],
            head_bytes: Vec::new(),
            pages: Box::new(std::array::from_fn(|_| Page::default())),
            stamps: [0; PAGES],
            seen_lifted: std::array::from_fn(|_| SeenLifted::default()),
            corrected: BTreeSet::new(),
            times: (0, 0),
            lifted: Vec::new(),
            revived: Vec::new(),
            format_error: Once::default(),
        }
    }

    /// Brings the copy up to date, and writes the `lifts` and this process's own bans.
    pub(super) async fn sync(&mut self, lifts: &[&Lift]) -> Result<Changes, Error> {
        // A ban that comes later must not be judged by what is read now. It has a round of its own.
        let own_bans = OwnBans::of_all_rules(&self.registry);
        self.read(&[]).await?;
        for _ in 0..MAX_TRIES {
            let stale: Vec<_> = (0..PAGES).filter(|page| self.is_stale(*page)).collect();
            if !stale.is_empty() {
                self.read(&stale).await?;
            }
            let mut edit = Edit::new(&self.pages, self.times);
            self.corrected.iter().for_each(|page| _ = edit.page(*page));
            lifts.iter().for_each(|lift| edit.lift(&self.registry, lift));
            own_bans.iter().for_each(|own| edit.add(own));
            let mut changes = edit.changes;
            // Only the edit's own pages must be current. Otherwise a busy writer would starve all others.
            let can_write = !changes.pages.keys().any(|page| self.is_stale(*page));
            if changes.pages.is_empty() || (can_write && self.write(&mut changes).await?) {
                for (rule, ban) in &changes.settled {
                    self.registry.rule(*rule).change_bans(|bans| bans.own.remove(ban));
                }
                return Ok(changes);
            }
        }
        Err(Error::new("other instances keep changing the list of bans"))
    }

    fn is_stale(&self, page: usize) -> bool {
        self.head[page] != self.stamps[page]
    }

    /// With no `page` it is the head's.
    fn name(&self, page: Option<usize>) -> Name {
        Name { stem: self.client.stem("bans"), digest: None, shard: page.map(|page| page as u8) }
    }

    /// Reads the head and these `pages`, in one step.
    async fn read(&mut self, pages: &[usize]) -> Result<(), Error> {
        let names = std::iter::once(None).chain(pages.iter().copied().map(Some));
        let names = names.map(|page| self.name(page)).collect();
        let (date, values) = self.client.exchange(names, Vec::new(), Vec::new()).await?;
        self.note_head(date, &values[0])?;
        for (&index, bytes) in pages.iter().zip(&values[1..]) {
            let (stamp, now) = (self.head[index], self.times.1);
            let found =
                if stamp == 0 { Some(Page::default()) } else { read_page(bytes, date, now) };
            // A page that is gone gets another stamp, so that the instances which still know it read it again.
            let (is_gone, mut page) = (found.is_none(), found.unwrap_or_default());
            let seen_lifted = &mut self.seen_lifted[index];
            seen_lifted.add(&page);
            let revived = page.lift(|entry| seen_lifted.has(entry));
            let has_lost_bans = page.put_back_bans(&self.pages[index], seen_lifted, self.times);
            let has_lost_tombstones = page.put_back_tombstones(&self.pages[index], date);
            let is_wrong = is_gone || has_lost_bans || has_lost_tombstones || !revived.is_empty();
            self.revived.extend(revived);
            if is_wrong {
                self.corrected.insert(index);
            } else {
                self.corrected.remove(&index);
            }
            self.replace(index, stamp, page);
        }
        Ok(())
    }

    /// False if another instance has changed the list first.
    async fn write(&mut self, changes: &mut Changes) -> Result<bool, Error> {
        let (mut head, mut writes, (date, now)) = (self.head, Vec::new(), self.times);
        for (&index, page) in &changes.pages {
            head[index] = 0;
            if !page.is_blank() {
                let times_left =
                    page.entries.iter().map(|entry| entry.ban.until.saturating_sub(now));
                let life = times_left.fold(page.kept_until.saturating_sub(date), Nanos::max);
                let (name, value) = (self.name(Some(index)), write_page(page));
                head[index] = self.client.context().hasher.hash_one(&value).max(1);
                writes.push(Write { name, value, life: life.min(MAX_PERIOD) + LINGER });
            }
        }
        writes.push(Write {
            name: self.name(None),
            value: write_head(&head),
            life: MAX_PERIOD + LINGER,
        });
        let (reads, expected) = (vec![self.name(None)], self.head_bytes.clone());
        let (date, values) = self.client.exchange(reads, expected, writes).await?;
        if values[0] != self.head_bytes {
            return self.note_head(date, &values[0]).map(|()| false);
        }
        (self.head, self.head_bytes) = (head, write_head(&head));
        self.corrected.clear();
        for (index, page) in std::mem::take(&mut changes.pages) {
            self.seen_lifted[index].add(&page);
            self.replace(index, head[index], page);
        }
        Ok(true)
    }

    fn note_head(&mut self, date: Nanos, bytes: &[u8]) -> Result<(), Error> {
        let log = |error: &Error| {
            if self.format_error.is_first() {
                tracing::error!(%error, "bans that are set or lifted from now on do not reach this instance");
            }
        };
        (self.head, self.head_bytes) = (read_head(bytes).inspect_err(log)?, bytes.to_vec());
        self.times = (date, self.client.context().now());
        Ok(())
    }

    /// Puts a page's entries in force. A ban that stays is never out of force meanwhile.
    fn replace(&mut self, index: usize, stamp: u64, page: Page) {
        let old = std::mem::replace(&mut self.pages[index], page).entries;
        let mut gone: HashMap<_, _> = old.into_iter().map(|entry| (entry.place(), entry)).collect();
        for entry in &self.pages[index].entries {
            let old = gone.remove(&entry.place());
            if old.as_ref().is_none_or(|old| !Arc::ptr_eq(&old.ban, &entry.ban)) {
                self.registry.rule(entry.rule).change_bans(|bans| {
                    // The new ban may be shorter, if the old one was lifted in between.
                    old.iter().for_each(|old| bans.stored.remove(&old.ban));
                    bans.stored.insert(Arc::clone(&entry.ban));
                });
                self.lifted.extend(old);
            }
        }
        for entry in gone.into_values().filter(|entry| entry.ban.until > self.times.1) {
            self.registry.rule(entry.rule).change_bans(|bans| bans.stored.remove(&entry.ban));
            self.lifted.push(entry);
        }
        self.stamps[index] = stamp;
    }
}
