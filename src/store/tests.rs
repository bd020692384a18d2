//! What only a clock that goes backwards can show, and users have none.

use std::time::Duration;

use crate::{Key, Limit, Limiter, ManualClock, Rate, Rule};

#[test]
fn an_aligned_window_runs_on_after_the_date_is_set_back() {
    let (clock, seconds) = (ManualClock::new(), Duration::from_secs);
    let rule =
        Rule::new("a", Key::manual(), Limit::fixed_window(Rate::per_minute(2)).aligned(true));
    let limiter = Limiter::builder(rule).clock(clock.clone()).build().unwrap();
    let retry_after = || limiter.try_acquire_sync((), 1).err().and_then(|no| no.retry_after());
    clock.advance(seconds(3600 + 45));
    assert_eq!(retry_after(), None);

    clock.step_back(seconds(3600));
    assert_eq!([retry_after(), retry_after()], [None, Some(seconds(15))]);
    clock.advance(seconds(15));
    assert_eq!([(); 3].map(|()| retry_after()), [None, None, Some(seconds(60))]);

    // A small correction across the window's edge opens no window twice.
    clock.step_back(Duration::from_millis(500));
    assert_eq!(retry_after(), Some(seconds(60)));
    clock.advance(seconds(1));
    assert!(retry_after().is_some());
}
