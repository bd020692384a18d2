use std::fmt;
use std::pin::Pin;
use std::time::Duration;

use super::{Passage, Permit, Progress, Refusal, Wording};

/// A turn that has been reserved. Await it to take the turn; drop it to give the turn back.
#[must_use = "a reservation that is dropped is given back: await it"]
pub struct Reservation {
    pub(super) passage: Box<Passage<'static>>,
    /// The readable key, if anyone is watching.
    pub(super) label: String,
    pub(super) wording: Option<Wording>,
}

impl Reservation {
    /// The wait from when it was reserved. `None` where it waits for a slot or a gauge, and so for
    /// an unknown time.
    pub fn wait(&self) -> Option<Duration> {
        self.passage.wait().map(Duration::from_nanos)
    }

    pub(super) async fn confirm(mut self) -> Result<Self, Refusal> {
        if self.passage.reserve().await == Progress::Refused {
            self.conclude()?;
        }
        Ok(self)
    }

    pub(super) async fn take_turn(&mut self) -> Result<Permit, Refusal> {
        self.passage.finish().await;
        self.conclude()
    }

    pub(crate) fn advance(&mut self) -> Progress {
        self.passage.advance()
    }

    /// Waits, but leaves the passage open, so that a drop still gives back.
    pub(crate) async fn finished(mut self) -> Self {
        self.passage.finish().await;
        self
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.passage.is_refused()
    }

    pub(crate) fn conclude(&mut self) -> Result<Permit, Refusal> {
        self.passage
            .conclude(false, |_| self.label.clone())
            .map_err(|refusal| refusal.worded(self.wording.take()))
    }
}

/// It can still end in a refusal: a wait for a slot can run out, and a leaky bucket's waiter that
/// wakes late needs a new turn.
impl IntoFuture for Reservation {
    type Output = Result<Permit, Refusal>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(async move { self.take_turn().await })
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").field("wait", &self.wait()).finish_non_exhaustive()
    }
}
