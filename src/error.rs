use std::fmt;

/// A mistake in configuration, or a store that could not be reached.
///
/// The message names the place, the rule, the value and what was expected.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    place: Option<String>,
    rule: Option<String>,
    setting: Option<&'static str>,
    message: String,
}

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self(Box::new(Details { place: None, rule: None, setting: None, message: message.into() }))
    }

    /// `setting` is the policy file's word, so that the file reader can find the line.
    pub(crate) fn about(setting: &'static str, message: impl Into<String>) -> Self {
        let mut error = Self::new(message);
        error.0.setting = Some(setting);
        error
    }

    pub(crate) fn expected(
        setting: &'static str,
        value: impl fmt::Debug,
        expected: impl fmt::Display,
    ) -> Self {
        Self::about(setting, format!("`{setting}` is {value:?}, expected {expected}"))
    }

    pub(crate) fn in_rule(mut self, name: &str) -> Self {
        self.0.rule = Some(name.to_owned());
        self
    }

    pub(crate) fn in_plan(self, name: &str) -> Self {
        Self::about("plans", format!("plan {name:?}: {}", self.0.message))
    }

    #[cfg(feature = "toml")]
    pub(crate) fn at(mut self, place: String) -> Self {
        self.0.place = Some(place);
        self
    }

    #[cfg(feature = "toml")]
    pub(crate) fn setting(&self) -> Option<&'static str> {
        self.0.setting
    }

    /// The name of the rule at fault, if the mistake is in one.
    pub fn rule(&self) -> Option<&str> {
        self.0.rule.as_deref()
    }
}

/// Fails with `message` unless `holds`.
pub(crate) fn ensure(holds: bool, setting: &'static str, message: &str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::about(setting, format!("`{setting}` {message}"))) }
}

/// Fails with [`Error::expected`] unless `holds`.
pub(crate) fn require(
    holds: bool,
    setting: &'static str,
    value: impl fmt::Debug,
    expected: impl fmt::Display,
) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::expected(setting, value, expected)) }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(place) = &self.0.place {
            write!(f, "{place}: ")?;
        }
        if let Some(rule) = &self.0.rule {
            write!(f, "rule {rule:?}: ")?;
        }
        f.write_str(&self.0.message)
    }
}

// `unwrap` and a failing `main` print this form, so it is the message too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
