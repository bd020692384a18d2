//! Typed access to a TOML table, with errors that name the TOML key (a *word*) and what was expected.

use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::config::units::parse_duration;
use crate::error::Error;

/// An error, with its byte offset in the text if that is known.
pub(super) struct Fault {
    pub error: Error,
    pub offset: Option<usize>,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self { error, offset: None }
    }
}

/// The value of one word.
#[derive(Clone, Copy)]
pub(super) struct Item<'a> {
    pub word: &'static str,
    pub value: &'a Spanned<DeValue<'a>>,
}

#[derive(Clone, Copy)]
pub(super) struct Table<'a>(pub &'a DeTable<'a>);

impl<'a> Table<'a> {
    pub(super) fn allow_only(self, words: &[&str]) -> Result<Self, Fault> {
        let Some(unknown) = self.0.keys().find(|word| !words.contains(&&**word.get_ref())) else {
            return Ok(self);
        };
        let message =
            format!("unknown word {:?}{}", unknown.get_ref(), advice(unknown.get_ref(), words));
        Err(Fault { error: Error::new(message), offset: Some(unknown.span().start) })
    }

    pub(super) fn get(self, word: &'static str) -> Option<Item<'a>> {
        self.0.get(word).map(|value| Item { word, value })
    }

    /// The items of a word's list. There are none if the word is absent.
    pub(super) fn items(self, word: &'static str) -> Vec<Item<'a>> {
        self.get(word).map(Item::items).unwrap_or_default()
    }

    /// Like [`Self::items`], but an empty list is an error: `route = []` would cover every request, not none.
    pub(super) fn at_least_one(self, word: &'static str) -> Result<Vec<Item<'a>>, Fault> {
        match self.get(word) {
            Some(item) if item.items().is_empty() => {
                Err(item.expected(format_args!("at least one {word}")))
            }
            _ => Ok(self.items(word)),
        }
    }

    pub(super) fn require(self, word: &'static str) -> Result<Item<'a>, Fault> {
        self.get(word).ok_or_else(|| Error::new(format!("`{word}` is missing")).into())
    }

    /// Calls the builder's `set` with the word's value, if the word is there.
    pub(super) fn apply<B, T>(
        self,
        builder: B,
        word: &'static str,
        read: impl FnOnce(Item<'a>) -> Result<T, Fault>,
        set: impl FnOnce(B, T) -> B,
    ) -> Result<B, Fault> {
        Ok(match self.get(word) {
            Some(item) => set(builder, read(item)?),
            None => builder,
        })
    }

    /// The byte offset of a word's value, in this table or a nested one.
    pub(super) fn offset_of(self, word: &str) -> Option<usize> {
        let inside =
            || self.0.values().find_map(|value| Self(value.get_ref().as_table()?).offset_of(word));
        self.0.get(word).map(|value| value.span().start).or_else(inside)
    }
}

impl<'a> Item<'a> {
    pub(super) fn fault(self, error: Error) -> Fault {
        Fault { error, offset: Some(self.value.span().start) }
    }

    pub(super) fn expected(self, what: impl std::fmt::Display) -> Fault {
        let shown = match self.value.get_ref() {
            DeValue::String(text) => format!("{text:?}"),
            DeValue::Integer(number) => number.to_string(),
            DeValue::Float(number) => number.to_string(),
            DeValue::Boolean(flag) => flag.to_string(),
            DeValue::Array(_) => "a list".to_owned(),
            other => format!("a {}", other.type_str()),
        };
        self.fault(Error::about(self.word, format!("`{}` is {shown}, expected {what}", self.word)))
    }

    pub(super) fn text(self) -> Result<&'a str, Fault> {
        self.value.get_ref().as_str().map(str::trim).ok_or_else(|| self.expected("text in quotes"))
    }

    pub(super) fn flag(self) -> Result<bool, Fault> {
        self.value.get_ref().as_bool().ok_or_else(|| self.expected("true or false"))
    }

    pub(super) fn number<T: TryFrom<u64>>(self) -> Result<T, Fault> {
        let integer = self.value.get_ref().as_integer();
        let number = integer.and_then(|it| u64::from_str_radix(it.as_str(), it.radix()).ok());
        let expected = "a whole number that is not negative, without quotes";
        let number = number.ok_or_else(|| self.expected(expected))?;
        number.try_into().map_err(|_| self.expected("a smaller number"))
    }

    pub(super) fn decimal(self) -> Result<f64, Fault> {
        let float = self.value.get_ref().as_float().and_then(|number| number.as_str().parse().ok());
        float
            .or_else(|| self.number::<u64>().ok().map(|whole| whole as f64))
            .ok_or_else(|| self.expected("a number that is not negative, such as 0.5 or 20"))
    }

    pub(super) fn duration(self) -> Result<Duration, Fault> {
        let time = self.text().ok().and_then(parse_duration);
        time.map(Duration::from_nanos).ok_or_else(|| {
            self.expected(r#"a time with its unit, such as "500ms", "1.5s" or "2min""#)
        })
    }

    pub(super) fn table(self, words: &[&str]) -> Result<Table<'a>, Fault> {
        Table(self.value.get_ref().as_table().ok_or_else(|| self.expected("a table"))?)
            .allow_only(words)
    }

    /// A list's items, or the value alone.
    pub(super) fn items(self) -> Vec<Self> {
        match self.value.get_ref().as_array() {
            Some(values) => values.iter().map(|value| Self { value, ..self }).collect(),
            None => vec![self],
        }
    }

    pub(super) fn texts(self) -> Result<Vec<&'a str>, Fault> {
        self.items().into_iter().map(Self::text).collect()
    }

    /// One of a few words, in any case, with `_` or a space for `-`.
    pub(super) fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Result<T, Fault> {
        let word = self.text()?.to_ascii_lowercase().replace(['_', ' '], "-");
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        let chosen = choices.iter().find(|(known, _)| *known == word);
        chosen.map(|(_, choice)| *choice).ok_or_else(|| self.expected_one_of(&word, &words))
    }

    pub(super) fn expected_one_of(self, given: &str, words: &[&str]) -> Fault {
        let suggestion = suggestion(given, words).unwrap_or_default();
        self.expected(format_args!("one of {}{suggestion}", words.join(", ")))
    }
}

/// Names the nearest known word, if any is near.
fn suggestion(given: &str, words: &[&str]) -> Option<String> {
    let given: String = given.chars().take(64).flat_map(char::to_lowercase).collect();
    let scored = words.iter().map(|word| (strsim::jaro_winkler(&given, word), *word));
    let (likeness, word) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (likeness > 0.78).then(|| format!("; did you mean {word:?}?"))
}

/// The nearest known word, or else all of them.
pub(crate) fn advice(given: &str, words: &[&str]) -> String {
    match suggestion(given, words) {
        Some(suggestion) => suggestion,
        None if words.is_empty() => String::new(),
        None => format!(", expected one of {}", words.join(", ")),
    }
}
