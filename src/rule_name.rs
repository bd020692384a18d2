use std::fmt;
use std::ops::Deref;

/// A rule's name, held in place. Events and refusals outlive their rule, and can copy its name
/// without allocating and without touching a reference count that all threads share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct RuleName {
    bytes: [u8; Self::MAX_LEN],
    len: u8,
}

impl RuleName {
    pub(crate) const MAX_LEN: usize = 64;

    /// Accepts only names that need no escaping in a header, in JSON or in a Redis key.
    pub(crate) fn new(name: &str) -> Option<Self> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        if name.is_empty() || !name.bytes().all(is_allowed) {
            return None;
        }
        let mut bytes = [0; Self::MAX_LEN];
        bytes.get_mut(..name.len())?.copy_from_slice(name.as_bytes());
        Some(Self { bytes, len: name.len() as u8 })
    }

    #[inline]
    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    pub(crate) fn as_str(&self) -> &str {
        str::from_utf8(self.as_bytes()).expect("`new` accepts only ASCII")
    }
}

/// A rule's name in under half the room, for a refusal, which every caller's `Result` must have room for.
#[derive(Clone, Copy)]
pub(crate) struct ShortName {
    /// Whole words, since an odd size makes a refusal slower to move.
    start: [u8; 24],
    len: u8,
}

impl ShortName {
    #[inline]
    pub(crate) fn of(name: &RuleName) -> Self {
        Self { start: std::array::from_fn(|at| name.bytes[at]), len: name.len }
    }

    /// `None` if the name is too long for it.
    #[inline]
    pub(crate) fn as_bytes(&self) -> Option<&[u8]> {
        self.start.get(..self.len.into())
    }
}

impl Deref for RuleName {
    type Target = str;

    fn deref(&self) -> &str {
        self.as_str()
    }
}

impl fmt::Display for RuleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self)
    }
}

impl fmt::Debug for RuleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}
