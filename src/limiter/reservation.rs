use std::fmt;
use std::pin::Pin;
use std::time::Duration;

use crate::engine::acquisition::{Acquisition, Progress};
use crate::engine::permit::Permit;
use crate::engine::refusal::{Refusal, Wording};
use crate::engine::resume;
use crate::engine::rule::ActiveRule;

/// A turn that has been reserved. Await it to take the turn; drop it to give the turn back.
#[must_use = "a reservation that is dropped is given back: await it"]
pub struct Reservation {
    pub(super) acquisition: Acquisition<'static>,
    pub(super) caller: Caller,
}

/// What the end of a limiter's call needs to know of its beginning.
#[derive(Clone)]
pub(super) struct Caller {
    /// The readable key, if anyone is watching.
    pub label: String,
    pub wording: Option<Wording>,
}

impl Caller {
    pub(super) fn commit<const N: usize>(
        &self,
        acquisition: &mut Acquisition<'_, N>,
    ) -> Result<Permit, Refusal> {
        commit(acquisition, |_| self.label.clone(), self.wording.as_ref())
    }
}

/// [`Acquisition::commit`], with a refusal worded as the limiter's layer would, if it has one.
#[inline]
pub(super) fn commit<const N: usize>(
    acquisition: &mut Acquisition<'_, N>,
    label: impl Fn(&ActiveRule) -> String,
    wording: Option<&Wording>,
) -> Result<Permit, Refusal> {
    let mut result = acquisition.commit(label);
    if let (Err(refusal), Some(wording)) = (&mut result, wording) {
        refusal.set_wording(wording);
    }
    result
}

impl Reservation {
    /// The wait from when it was reserved. `None` where it waits for a slot or a gauge, and so for
    /// an unknown time.
    pub fn wait(&self) -> Option<Duration> {
        self.acquisition.reserved_wait().map(Duration::from_nanos)
    }

    pub(super) async fn confirm(mut self) -> Result<Self, Refusal> {
        if resume::reserve(&mut self.acquisition).await == Progress::Refused {
            self.caller.commit(&mut self.acquisition)?;
        }
        Ok(self)
    }

    pub(super) async fn take_turn(&mut self) -> Result<Permit, Refusal> {
        resume::finish(&mut self.acquisition).await;
        self.caller.commit(&mut self.acquisition)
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
