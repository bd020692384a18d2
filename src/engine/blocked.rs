use std::time::Duration;

/// A rule's blocked keys, from [`Limiter::blocked`](crate::Limiter::blocked).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockList {
    /// The bans and then the lock-outs, each with the longest first. At most 10,000.
    pub keys: Vec<BlockedKey>,
    /// Whether more keys are blocked than are listed.
    pub is_cut_short: bool,
}

/// One entry of a [`BlockList`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockedKey {
    /// As in [`Event::key`](crate::Event::key), so a secret is a digest. [`Limiter::unblock`](crate::Limiter::unblock)
    /// takes it as it is. A client may have written it: escape it wherever it goes.
    pub key: String,
    /// How long the block still lasts.
    pub time_left: Duration,
    /// True for a ban by hand, and false for a lock-out by `block_for` or a pause that an upstream asked for.
    pub is_ban: bool,
}
