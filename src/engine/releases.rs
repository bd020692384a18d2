//! Waiting for a shared store to hear that a request's slots are free.
//!
//! A client may send its next request as soon as it has the last byte of a response, and to another
//! instance. If the release were still on its way, that request would be refused for a slot that is free.

use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::sync::oneshot;

use super::charge::Charge;
use super::grant::OpenCharges;

/// The releases that are on their way. Each ends within the store's deadline.
pub(crate) struct Releases(AssertUnwindSafe<Vec<oneshot::Receiver<()>>>);

impl Releases {
    /// Frees those of the request's slots that are in a shared store. `None` if its handler keeps them.
    #[inline(never)]
    pub(super) fn begin(open: &OpenCharges) -> Option<Self> {
        if open.are_slots_kept() {
            return None;
        }
        let mut charges = open.charges();
        let release = |charge: &mut Charge| {
            let (confirm, confirmed) = oneshot::channel();
            charge.rule.store.release(&charge.check, charge.receipt.take()?, confirm);
            Some(confirmed)
        };
        let releases =
            charges.iter_mut().filter(|it| it.rule.has_shared_slots()).filter_map(release);
        Some(Self(AssertUnwindSafe(releases.collect())))
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(last) = self.0.last_mut() {
            _ = ready!(Pin::new(last).poll(cx));
            self.0.pop();
        }
        Poll::Ready(())
    }
}
