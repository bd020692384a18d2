//! The task that keeps one store's bans and labels in step. The requests of a round share one write.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::labels;
use super::mirror::Mirror;
use super::shared::{Request, SharedBlocks, Task};
use crate::config::{KeyId, RuleName};
use crate::error::Error;
use crate::store::remote::pending::PendingWrite;
use crate::sync::lock;

/// With the two reads that follow a change, every instance has a ban within 2 s.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after labels could not be written, so that a flood of lock-outs does not keep the task trying.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);

/// Ends once the store has been dropped. `on_lift` hears the rule and keys of each ban that is lifted, and whether
/// the store has had it again after that.
pub(in crate::store::remote) async fn run(
    shared: Arc<SharedBlocks>,
    on_lift: impl Fn(RuleName, Vec<KeyId>, bool),
) {
    let mut mirror = Mirror::new(Arc::clone(&shared.client), Arc::clone(&shared.registry));
    // Stands for the bans that an outage has left unwritten, so that a flush waits for them.
    let mut owed = None;
    let mut next_poll = Instant::now();
    // A silent store must not hold up the first requests for longer than connecting to it may take.
    let (registry, patience) =
        (Arc::clone(&shared.registry), shared.client.context().settings.connect_timeout());
    tokio::spawn(async move {
        _ = timeout(patience, registry.loaded()).await;
        registry.end_loading();
    });
    while !shared.client.is_store_gone() {
        let requests = std::mem::take(&mut *lock(&shared.requests));
        let is_poll_due = Instant::now() >= next_poll;
        if is_poll_due {
            next_poll = Instant::now() + POLL_INTERVAL;
            shared.registry.sweep();
        }
        if is_poll_due || !requests.is_empty() {
            serve(&mut mirror, requests, &mut owed, &on_lift).await;
            shared.registry.end_loading();
        }
        match write_labels(&shared).await {
            Ok(true) => continue,
            Ok(false) => {}
            Err(_) => sleep_until(next_poll.min(Instant::now() + PAUSE_AFTER_FAILURE)).await,
        }
        _ = timeout_at(next_poll, shared.has_work.notified()).await;
    }
}

async fn serve(
    mirror: &mut Mirror,
    requests: Vec<Request>,
    owed: &mut Option<PendingWrite>,
    on_lift: &impl Fn(RuleName, Vec<KeyId>, bool),
) {
    let lifts: Vec<_> = requests.iter().filter_map(Request::lift).collect();
    let result = mirror.sync(&lifts).await;
    mirror.lifted.drain(..).for_each(|entry| on_lift(entry.rule, entry.ban.keys.to_vec(), false));
    mirror.revived.drain(..).for_each(|entry| on_lift(entry.rule, entry.ban.keys.to_vec(), true));
    let changes = match result {
        Ok(changes) => changes,
        Err(error) => {
            for Request { task, reply } in requests {
                if let Task::WriteBans(write) = task {
                    if owed.is_some() { write.finish() } else { *owed = Some(write) }
                }
                _ = reply.send(Err(error.clone()));
            }
            return;
        }
    };
    if let Some(write) = owed.take() {
        write.finish();
        if changes.refused > 0 {
            tracing::warn!(
                bans = changes.refused,
                "the store has no room for some bans from the outage"
            );
        }
    }
    let mut lifted_keys = changes.lifted_keys.into_iter();
    for Request { task, reply } in requests {
        let mut keys = Vec::new();
        match task {
            Task::Refresh => {}
            Task::Lift(_) => keys.extend(lifted_keys.next().into_iter().flatten()),
            Task::WriteBans(write) => write.finish(),
        }
        _ = reply.send(Ok(keys));
    }
}

/// True if more are left.
async fn write_labels(shared: &SharedBlocks) -> Result<bool, Error> {
    let mut are_more_left = false;
    for (rule, blocks) in shared.registry.rules() {
        are_more_left |= labels::write_some(&shared.client, &rule, &blocks).await?;
    }
    Ok(are_more_left)
}
