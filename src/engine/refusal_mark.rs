//! Lets an outer limiter learn that a call failed only because a limiter further in refused it.
//!
//! A breaker must not count that as a failure. Over HTTP the response carries its refusal, but any
//! other service has an error type that we cannot look into. So whoever hands a refusal to a caller
//! sets a thread-local flag, the mark, and the outer limiter checks it after the poll that failed.

use std::cell::Cell;

thread_local!(static IS_MARKED: Cell<bool> = const { Cell::new(false) });

#[inline]
pub(crate) fn mark() {
    IS_MARKED.with(|is_marked| is_marked.set(true));
}

/// Runs `poll`, and tells whether a refusal was handed out during it. The mark stays for outer limiters.
pub(crate) fn watch<T>(poll: impl FnOnce() -> T) -> (T, bool) {
    IS_MARKED.set(false);
    (poll(), IS_MARKED.get())
}
