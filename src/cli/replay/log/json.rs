//! JSON lines. A nested field's name is its dotted path, such as `request.headers.User-Agent`.

use std::fmt::{self, Write};

use foldhash::{HashMap, HashSet};
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::mapping::Mapping;
use super::names::{self, normalized};
use super::problem::Problem;
use super::record::Values;
use super::schema::{Schema, Syntax};
use super::wrapper::Unwrapped;
use crate::cli::replay::traffic::Traffic;

/// A field with a longer name is ignored. No known name is nearly as long.
const MAX_NAME: usize = 256;
/// The most spellings of known names in one log. Each new spelling rebuilds the schema.
const MAX_FIELDS: usize = 512;
/// Caps the cache of unneeded names. Clients choose the names of their headers, so there is no end to them.
const MAX_REMEMBERED: usize = 4096;

pub(super) struct JsonLog {
    fields: Fields,
    /// The schema for the names seen so far. It is rebuilt when a later line adds a field.
    pub schema: Schema,
}

/// The fields that are of use, and their values in the current line.
#[derive(Default)]
struct Fields {
    /// The normalized names of everything that a schema looks for.
    vocabulary: HashSet<String>,
    indices: HashMap<String, Option<usize>>,
    names: Vec<String>,
    values: Vec<String>,
    path: String,
}

impl JsonLog {
    pub(super) fn new(mappings: &[Mapping], traffic: &Traffic) -> Self {
        let mut known = names::all();
        known.push("stream".to_owned());
        known.extend(mappings.iter().map(|mapping| mapping.field.clone()));
        known.extend(names::of_column("x-forwarded-for"));
        known.extend(traffic.policy_columns().flat_map(|(_, column)| names::of_column(column)));
        let vocabulary = known.iter().map(|name| normalized(name)).collect();
        Self {
            fields: Fields { vocabulary, ..Fields::default() },
            schema: Schema::new(Syntax::Json, &[], mappings, traffic),
        }
    }

    pub(super) fn parse(
        &mut self,
        line: &[u8],
        mappings: &[Mapping],
        traffic: &Traffic,
    ) -> Result<(), Problem> {
        let fields = &mut self.fields;
        let known = fields.names.len();
        fields.path.clear();
        fields.values.iter_mut().for_each(String::clear);
        let line = String::from_utf8_lossy(line);
        let mut parser = serde_json::Deserializer::from_str(&line);
        let value = Value { fields, is_in_array: false };
        let parsed = value.deserialize(&mut parser).and_then(|()| parser.end());
        if fields.names.len() > known {
            self.schema = Schema::new(Syntax::Json, &fields.names, mappings, traffic);
        }
        parsed.map_err(|cause| {
            let cause = cause.to_string().replace(" at line 1 column ", " at column ");
            let cause = cause.replace("recursion limit exceeded", "nested over 127 levels deep");
            format!("cannot be read as JSON: {cause}").into()
        })
    }

    pub(super) fn names(&self) -> &[String] {
        &self.fields.names
    }

    /// The values of the line that was parsed last.
    pub(super) fn values(&self) -> Values<'_> {
        self.fields.values.iter().map(|value| value.as_bytes().trim_ascii()).collect()
    }

    /// The text in the `log` field of Docker's JSON, if there is any. Docker cuts a line into
    /// pieces of 16 KiB, and only the last ends in a line break.
    pub(super) fn docker_piece(&self) -> Option<Unwrapped<'_>> {
        let value = |name: &str| Some(&self.fields.values[(*self.fields.indices.get(name)?)?]);
        let text = value("log").filter(|text| !text.is_empty())?;
        Some(Unwrapped {
            text: text.trim_end_matches(['\r', '\n']).as_bytes(),
            is_partial: text.len() >= 16 << 10 && !text.ends_with('\n'),
            is_stderr: value("stream").is_some_and(|stream| stream == "stderr"),
        })
    }
}

impl Fields {
    /// The index in `values` for the current `path`, or `None` if no schema looks for that field.
    fn index(&mut self) -> Result<Option<usize>, &'static str> {
        if self.path.len() > MAX_NAME {
            return Ok(None);
        }
        if let Some(index) = self.indices.get(&self.path) {
            return Ok(*index);
        }
        if !self.vocabulary.contains(&normalized(&self.path)) {
            if self.indices.len() < MAX_REMEMBERED {
                self.indices.insert(self.path.clone(), None);
            }
            return Ok(None);
        }
        if self.names.len() == MAX_FIELDS {
            return Err("the log has over 512 spellings of known fields");
        }
        let index = Some(self.names.len());
        self.indices.insert(self.path.clone(), index);
        self.names.push(self.path.clone());
        self.values.push(String::new());
        Ok(index)
    }
}

/// Visits the value at the current path.
struct Value<'a> {
    fields: &'a mut Fields,
    is_in_array: bool,
}

impl Value<'_> {
    fn keep<E: Error>(self, value: impl fmt::Display) -> Result<(), E> {
        let Some(index) = self.fields.index().map_err(E::custom)? else { return Ok(()) };
        let (name, kept) = (&self.fields.path, &mut self.fields.values[index]);
        if !kept.is_empty() {
            if !self.is_in_array {
                return Err(E::custom(format_args!("`{name}` is there twice")));
            }
            // An array holds the lines of a header, which are joined as HTTP joins them.
            kept.push_str(if name.ends_with("ookie") { "; " } else { ", " });
        }
        write!(kept, "{value}").map_err(E::custom)
    }
}

impl<'de> DeserializeSeed<'de> for Value<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Value<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        self.keep(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<(), E> {
        self.keep(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        self.keep(value)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        self.keep(value)
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<(), E> {
        self.keep(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<(), A::Error> {
        let fields = self.fields;
        while array.next_element_seed(Value { fields, is_in_array: true })?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let Self { fields, is_in_array } = self;
        let parent = fields.path.len();
        while object.next_key_seed(Key(&mut fields.path))?.is_some() {
            object.next_value_seed(Value { fields, is_in_array })?;
            fields.path.truncate(parent);
        }
        Ok(())
    }
}

/// Adds a key to a path.
struct Key<'a>(&'a mut String);

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_str(self)
    }
}

impl Visitor<'_> for Key<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E: Error>(self, key: &str) -> Result<(), E> {
        if !self.0.is_empty() {
            self.0.push('.');
        }
        self.0.push_str(key);
        Ok(())
    }
}
