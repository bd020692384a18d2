//! This process's copy of the stored list of bans: reading what has changed, and writing edits.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use super::client::Client;
use super::edit::{Edit, Lift};
use super::format::{Entry, Head, PAGES, read_page, write_page};
use crate::config::MAX_PERIOD;
use crate::error::Error;
use crate::store::blocks::registry::Registry;
use crate::store::remote::query::{Name, Write};
use crate::sync::Once;
use crate::time::{MINUTE, Nanos};

/// How often an edit is tried while other instances keep changing the list.
const MAX_TRIES: usize = 100;
/// A page outlasts its last ban by this.
const PAGE_LINGER: Nanos = MINUTE;

pub(super) struct Mirror {
    client: Arc<Client>,
    registry: Arc<Registry>,
    /// The head as it was last read, and its bytes, which the next write expects.
    head: Head,
    head_bytes: Vec<u8>,
    /// The id of the list that `pages` are from, and the stamp that each had when it was read.
    loaded: Head,
    pages: [Vec<Entry>; PAGES],
    /// The store's date at its last answer, and this process's time then.
    times: (Nanos, Nanos),
    /// The bans that have left the list before their end, until the task takes them.
    pub lifted: Vec<Entry>,
    format_error: Once,
}

impl Mirror {
    pub(super) fn new(client: Arc<Client>, registry: Arc<Registry>) -> Self {
        let (head_bytes, times, lifted, format_error) = Default::default();
        let (head, loaded, pages) = (Head::ABSENT, Head::ABSENT, [const { Vec::new() }; PAGES]);
        Self { client, registry, head, head_bytes, loaded, pages, times, lifted, format_error }
    }

    /// Brings the copy up to date, and writes the `lifts` and this process's own bans.
    pub(super) async fn sync(&mut self, lifts: &[&Lift]) -> Result<Edit, Error> {
        self.read(&[]).await?;
        for _ in 0..MAX_TRIES {
            let stale: Vec<_> = (0..PAGES).filter(|page| self.is_stale(*page)).collect();
            if !stale.is_empty() {
                self.read(&stale).await?;
            }
            let mut edit = Edit::new(&self.pages, &self.registry, lifts, self.times);
            // Only the edit's own pages must be current. Otherwise a busy writer would starve all others.
            let can_write = !edit.pages.keys().any(|page| self.is_stale(*page));
            if edit.pages.is_empty() || (can_write && self.write(&mut edit).await?) {
                for (rule, ban) in &edit.settled {
                    self.registry.rule(*rule).change_bans(|bans| bans.own.remove(ban));
                }
                return Ok(edit);
            }
        }
        Err(Error::new("other instances keep changing the list of bans"))
    }

    fn is_stale(&self, page: usize) -> bool {
        self.head.stamps[page] != self.loaded.stamps[page]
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
        for (&page, bytes) in pages.iter().zip(&values[1..]) {
            // A page with no stamp is left over from a list whose head is gone.
            let stamp = self.head.stamps[page];
            let bytes = if stamp == 0 { &[][..] } else { bytes };
            self.replace(page, stamp, read_page(bytes, date, self.times.1));
        }
        Ok(())
    }

    /// False if another instance has changed the list first.
    async fn write(&mut self, edit: &mut Edit) -> Result<bool, Error> {
        let (context, mut head) = (self.client.context(), self.head);
        // A list that is written back after a loss keeps its id, so that no other instance does that again.
        if head.id == 0 {
            head.id = if self.loaded.id == 0 { context.holder } else { self.loaded.id };
        }
        let mut writes = Vec::new();
        for (&page, entries) in &edit.pages {
            let (value, last_end) =
                (write_page(entries), entries.iter().map(|it| it.ban.until).max());
            head.stamps[page] = context.hasher.hash_one(&value).max(1);
            let life = last_end.unwrap_or(0).saturating_sub(self.times.1) + PAGE_LINGER;
            writes.push(Write { name: self.name(Some(page)), value, life });
        }
        // The head outlasts any ban, so its absence always means a loss and never a lifting.
        let life = MAX_PERIOD + PAGE_LINGER;
        writes.push(Write { name: self.name(None), value: head.to_bytes(), life });
        let (reads, expected) = (vec![self.name(None)], self.head_bytes.clone());
        let (date, values) = self.client.exchange(reads, expected, writes).await?;
        if values[0] != self.head_bytes {
            return self.note_head(date, &values[0]).map(|()| false);
        }
        (self.head, self.head_bytes, self.loaded.id) = (head, head.to_bytes(), head.id);
        for (page, entries) in std::mem::take(&mut edit.pages) {
            self.replace(page, head.stamps[page], entries);
        }
        Ok(true)
    }

    fn note_head(&mut self, date: Nanos, bytes: &[u8]) -> Result<(), Error> {
        let log = |error: &Error| {
            if self.format_error.is_first() {
                tracing::error!(%error, "bans that are set or lifted from now on do not reach this instance");
            }
        };
        (self.head, self.head_bytes) = (Head::read(bytes).inspect_err(log)?, bytes.to_vec());
        self.times = (date, self.client.context().now());
        if self.head.id != self.loaded.id {
            self.take_back_lost_bans();
        }
        if self.head.id != 0 {
            self.loaded.id = self.head.id;
        }
        Ok(())
    }

    /// The store has lost the list, as Redis does in a restart. Its bans become this process's own, to be written again.
    fn take_back_lost_bans(&mut self) {
        self.loaded.stamps = Head::ABSENT.stamps;
        for Entry { rule, ban, .. } in self.pages.iter_mut().flat_map(std::mem::take) {
            self.registry.rule(rule).change_bans(|bans| {
                bans.stored.remove(&ban);
                bans.own.insert(ban);
            });
        }
    }

    /// Puts a page's new entries in force. A ban that stays is never out of force meanwhile, and keeps its
    /// end on this process's clock.
    fn replace(&mut self, page: usize, stamp: u64, mut entries: Vec<Entry>) {
        let old = std::mem::take(&mut self.pages[page]).into_iter();
        let mut gone: HashMap<_, _> = old.map(|it| ((it.ban.id(), it.ends, it.rule), it)).collect();
        let mut added = Vec::new();
        for entry in &mut entries {
            match gone.remove(&(entry.ban.id(), entry.ends, entry.rule)) {
                Some(known) => *entry = known,
                None => added.push(entry.clone()),
            }
        }
        for Entry { rule, ban, .. } in added {
            self.registry.rule(rule).change_bans(|bans| {
                // The new ban may be shorter, if the old one was lifted in between.
                bans.stored.like(&ban).cloned().inspect(|old| bans.stored.remove(old));
                bans.stored.insert(ban);
            });
        }
        for entry in gone.into_values().filter(|entry| entry.ban.until > self.times.1) {
            self.registry.rule(entry.rule).change_bans(|bans| {
                if bans.stored.like(&entry.ban).is_some_and(|ban| Arc::ptr_eq(ban, &entry.ban)) {
                    bans.stored.remove(&entry.ban);
                    self.lifted.push(entry);
                }
            });
        }
        (self.loaded.stamps[page], self.pages[page]) = (stamp, entries);
    }
}
