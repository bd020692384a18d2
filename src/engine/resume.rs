//! Driving an [`Acquisition`] that has to wait, or to ask a shared store.

use std::sync::atomic::Ordering::Relaxed;

use super::acquisition::{Acquisition, Progress};
use super::charge::Charge;
use super::remote;
use super::wait::Wakeup;
use crate::algorithm::Level;
use crate::reason::Reason;
use crate::store::{Check, Ending, Status};
use crate::time::UNKNOWN_WAIT;

/// Drives the acquisition until the request has passed, is refused or is queued at a rule.
pub(crate) async fn reserve(acquisition: &mut Acquisition) -> Progress {
    loop {
        acquisition.look_for_bans();
        match acquisition.advance() {
            Progress::NeedsRoundTrip => remote::round_trip(acquisition).await,
            Progress::NeedsBans => {
                if let Some(rule) = acquisition.rule_without_its_bans() {
                    Box::pin(rule.bans_loaded()).await;
                }
            }
            progress => return progress,
        }
    }
}

/// Drives the acquisition, through all its waits, until the request has passed or is refused.
pub(crate) async fn finish(acquisition: &mut Acquisition, may_yield: bool) {
    loop {
        let progress = reserve(acquisition).await;
        let (Progress::Waiting, Some(wait)) = (progress, &mut acquisition.wait) else {
            acquisition.charges.iter_mut().for_each(restart_timer);
            if may_yield && progress == Progress::Yielding {
                tokio::task::yield_now().await;
            }
            return;
        };
        // Boxed, so that the future of a call which never waits carries no timer.
        let (wakeup, waited) = Box::pin(wait.sleep()).await;
        let since_arrival = acquisition.time_since_arrival();
        let charge = &mut acquisition.charges[acquisition.current];
        // The key may have been blocked while the request slept. Asking a shared store takes a round trip,
        // so the store is asked only if a key may have been locked out or paused meanwhile.
        let is_blocked = matches!(wakeup, Wakeup::Granted)
            && (charge.banned_for() > 0
                || charge.rule().may_have_blocked_within(since_arrival)
                    && Box::pin(is_blocked(charge)).await);
        acquisition.wait = None;
        charge.waited = Some(charge.waited.unwrap_or(0).saturating_add(waited));
        match wakeup {
            Wakeup::Granted if !is_blocked => acquisition.current += 1,
            Wakeup::MissedTurn => charge.make_final(),
            Wakeup::Granted | Wakeup::AskAgain => _ = charge.end(Ending::Refund),
            Wakeup::Refused(reason) | Wakeup::Displaced(reason) => {
                if let Wakeup::Displaced(_) = wakeup {
                    charge.rule().counters.queue_drops.fetch_add(1, Relaxed);
                }
                // The request never got room, so report the limit as fully used.
                let level = Level { used: charge.check.plan.numbers.capacity, ..Level::default() };
                acquisition.refuse(Status::of(UNKNOWN_WAIT, false, reason, level));
            }
        }
    }
}

/// An adaptive limit times a call from `booking.turn`. Reset it, so that waits do not count as latency.
fn restart_timer(charge: &mut Charge) {
    if let (Some(receipt), true) = (&mut charge.receipt, charge.rule.limit.is_adaptive()) {
        receipt.booking.turn = charge.rule.clock().now();
    }
}

async fn is_blocked(charge: &Charge) -> bool {
    let status = charge.rule().store.look_up(&Check { max_wait: 0, ..charge.check }).await;
    status.is_ok_and(|status| status.refusal == Some(Reason::Blocked))
}
