//! A value for each thread, called its *stripe*, so that threads do not contend for one cache line.
//!
//! The `thread_local` crate does the same, but panics if it is used while a thread's locals are being
//! destroyed, and such a local may hold a permit or make a call.

use std::cell::Cell;
use std::sync::{LazyLock, Mutex};

use crate::sync::lock;

/// The stripe that threads share when all the other stripes are taken.
const SHARED: usize = 0;
const UNASSIGNED: usize = usize::MAX;

static STRIPES: LazyLock<usize> = LazyLock::new(|| {
    1 + (2 * std::thread::available_parallelism().map_or(1, usize::from)).min(127)
});

/// The stripes that no living thread owns. Taking one under this lock also makes all that its last
/// owner wrote visible to the next.
static UNOWNED: LazyLock<Mutex<Vec<usize>>> = LazyLock::new(|| Mutex::new((1..*STRIPES).collect()));

thread_local! {
    static STRIPE: Cell<usize> = const { Cell::new(UNASSIGNED) };
    static OWNED: OwnedStripe = OwnedStripe(lock(&UNOWNED).pop());
}

/// Gives the stripe back when its thread ends.
struct OwnedStripe(Option<usize>);

impl Drop for OwnedStripe {
    fn drop(&mut self) {
        // Destructors that run after this one may still count something.
        STRIPE.set(SHARED);
        lock(&UNOWNED).extend(self.0);
    }
}

pub(crate) struct Striped<T>(Box<[T]>);

impl<T> Striped<T> {
    pub(crate) fn new(make: impl FnMut() -> T) -> Self {
        Self(std::iter::repeat_with(make).take(*STRIPES).collect())
    }

    /// This thread's value.
    #[inline(always)]
    pub(crate) fn mine(&self) -> &T {
        self.0.get(STRIPE.get()).unwrap_or_else(|| &self.0[assign_stripe()])
    }

    /// Whether no other thread writes to the value that [`Self::mine`] has returned.
    #[inline]
    pub(super) fn is_mine_alone(&self) -> bool {
        STRIPE.get() != SHARED
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }
}

#[cold]
fn assign_stripe() -> usize {
    STRIPE.set(OWNED.try_with(|owned| owned.0).ok().flatten().unwrap_or(SHARED));
    STRIPE.get()
}
