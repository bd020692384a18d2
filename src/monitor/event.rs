use std::fmt;
use std::time::Duration;

use crate::config::RuleName;
use crate::reason::Reason;
use crate::time::Nanos;

/// What a rule did with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The request passed at once.
    Pass,
    /// The request passed after a wait.
    Delay,
    /// The request was refused.
    Reject,
}

impl Outcome {
    /// `pass`, `delay` or `reject`, as in metrics and in `sluice replay`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Delay => "delay",
            Self::Reject => "reject",
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// A refusal, or a delay that has ended, as told to [`Builder::on_event`](crate::Builder::on_event).
#[derive(Clone, Debug)]
pub struct Event {
    pub(crate) rule: RuleName,
    pub(crate) key: String,
    pub(crate) shadow: bool,
    pub(crate) reason: Option<Reason>,
    pub(crate) wait: Nanos,
}

impl Event {
    /// The rule's name.
    pub fn rule(&self) -> &str {
        &self.rule
    }

    /// The key, for people to read. Addresses, routes, hosts, path parameters, extensions and numbers are
    /// shown. Other text could be a secret, and appears as `#` and the first 8 hex digits of its SHA-256,
    /// unless the rule has [`show_key`](crate::Rule::show_key).
    ///
    /// A client may have written the key, so escape it wherever it goes.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// [`Outcome::Delay`] or [`Outcome::Reject`].
    pub fn outcome(&self) -> Outcome {
        if self.reason.is_some() { Outcome::Reject } else { Outcome::Delay }
    }

    /// Why the request was refused, if it was.
    pub fn reason(&self) -> Option<Reason> {
        self.reason
    }

    /// How long the request waited or, if it was refused, would have had to wait. `None` if no wait would help.
    pub fn wait(&self) -> Option<Duration> {
        self.reason.is_none_or(Reason::passes_with_time).then(|| Duration::from_nanos(self.wait))
    }

    /// Whether the rule only reports what it would have done.
    pub fn is_shadow(&self) -> bool {
        self.shadow
    }
}
