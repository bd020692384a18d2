//! Charging what passed in an outage to the window that it passed in.

use crate::algorithm::window::{Entries, Entry};
use crate::algorithm::{Shape, Window};
use crate::time::{MINUTE, Nanos};

/// Adds `amount`, or takes a negative one off. The instance has reckoned the window to end at about `ends`.
pub(super) fn apply(window: &Window, entries: &mut Entries, now: Nanos, ends: Nanos, amount: i64) {
    let Some(mut expires) = true_end(window, now, ends).filter(|end| *end > now) else { return };
    let mut list: Vec<Entry> = entries.iter().filter(|it| it.expires > now).copied().collect();
    if let Some(open) = list.first().filter(|_| window.is_fixed()) {
        // A fixed window that is open takes the charge, wherever it ends.
        expires = open.expires;
    }
    if amount > 0 {
        list.push(Entry { expires, amount: amount.unsigned_abs() });
    } else {
        // A refund comes out of the entries that are nearest to its window.
        list.sort_by_key(|entry| entry.expires.abs_diff(expires));
        let mut left = amount.unsigned_abs();
        for entry in &mut list {
            let taken = entry.amount.min(left);
            (entry.amount, left) = (entry.amount - taken, left - taken);
        }
    }
    list.sort_by_key(|entry| entry.expires);
    *entries = list.into_iter().collect();
}

/// `None` if the window has turned.
fn true_end(window: &Window, now: Nanos, ends: Nanos) -> Option<Nanos> {
    let latest = window.expiry(now, 0);
    if window.follows_calendar() {
        // The window may have turned a moment before the instance thinks. If the two differ by more, they
        // follow other anchors, and the charge is of the present window.
        let is_about_to_end = ends - now < MINUTE.min(window.period / 4);
        let has_turned = || window.next_edge(ends.saturating_sub(window.period / 2)) <= now;
        return (!(is_about_to_end && has_turned())).then_some(latest);
    }
    let is_in_cells = matches!(window.shape, Shape::Cells(_));
    let end = if is_in_cells { window.expiry(ends.saturating_sub(window.period), 0) } else { ends };
    Some(end.min(latest))
}
