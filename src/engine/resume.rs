//! Going on with an [`Acquisition`] that has to wait, or to ask Redis.

use super::acquisition::{Acquisition, Progress};
#[cfg(feature = "redis")]
use super::remote;
use super::wait::Wakeup;
use crate::store::{Ending, Status};
use crate::time::UNKNOWN_WAIT;

/// Goes on until the request has passed, is refused or has its place among a rule's waiters.
pub(crate) async fn reserve(acquisition: &mut Acquisition) -> Progress {
    #[cfg(feature = "redis")]
    while acquisition.advance() == Progress::NeedsRedis {
        remote::round_trip(acquisition).await;
    }
    acquisition.advance()
}

/// Goes on until the request has passed or is refused.
pub(crate) async fn finish(acquisition: &mut Acquisition) {
    while reserve(acquisition).await == Progress::Waiting {
        let Some(wait) = &mut acquisition.wait else { return };
        let charge = &mut acquisition.charges[acquisition.current];
        // Boxed, so that the future of a call which never waits carries no timer.
        let (wakeup, waited) = Box::pin(wait.sleep()).await;
        acquisition.wait = None;
        charge.waited = Some(charge.waited.unwrap_or(0).saturating_add(waited));
        match wakeup {
            Wakeup::Granted => acquisition.current += 1,
            Wakeup::MissedTurn => charge.receipt = None,
            Wakeup::AskAgain => _ = charge.end(Ending::Refund),
            Wakeup::Refused(reason) => acquisition.refuse(Status::refused(reason, UNKNOWN_WAIT)),
        }
    }
}
