//! Which of a log's fields holds what, decided once from their names.

use super::mapping::Mapping;
use super::names::{self, normalized};
use crate::cli::replay::traffic::Traffic;
use crate::time::{Nanos, SECOND};

/// How many fields are tried for one part of a request. It bounds the work for each line.
const MAX_CANDIDATES: usize = 16;

/// Where the fields come from. A few values are read differently in each.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Syntax {
    Csv { delimiter: u8 },
    Json,
    W3c,
    Pattern,
}

/// One of a log's fields.
#[derive(Clone)]
pub(super) struct Field {
    pub index: usize,
    /// The field's name, as the log writes it.
    pub name: String,
    /// Whether the user chose this field: with `--field`, or by giving it our own name, such as `ip`.
    pub is_explicit: bool,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Plain,
    RequestLine,
    /// A time that is never a bare number.
    Date,
    /// A duration, with its unit if that is known.
    /// `is_stated` is true if `--field` or the field's name gives the unit.
    Duration {
        unit: Option<Nanos>,
        is_stated: bool,
    },
}

/// A header or a `custom:` value that the policy reads.
pub(super) struct Column {
    pub number: u16,
    pub fields: Vec<Field>,
    pub is_cost: bool,
    pub is_host: bool,
}

/// For each part of a request, the fields that may hold it. The first one with a value is taken.
pub(super) struct Schema {
    pub syntax: Syntax,
    pub time: Vec<Field>,
    /// The day, where `time` is only the time of day.
    pub date: Vec<Field>,
    /// The fields that may add a fraction to a `time` in whole seconds.
    pub finer_time: Vec<Field>,
    pub end: Vec<Field>,
    pub address: Vec<Field>,
    /// The `X-Forwarded-For` fields. They stand in for `address` in a log that has none, such as Envoy's.
    pub forwarded: Vec<Field>,
    pub method: Vec<Field>,
    pub path: Vec<Field>,
    pub query: Vec<Field>,
    pub status: Vec<Field>,
    pub duration: Vec<Field>,
    pub message: Vec<Field>,
    pub logger: Vec<Field>,
    pub columns: Vec<Column>,
    /// Whether `time` is when the response ended, so that the request arrived `duration` earlier.
    pub is_logged_at_end: bool,
}

impl Schema {
    pub(super) fn new(
        syntax: Syntax,
        names: &[String],
        mappings: &[Mapping],
        traffic: &Traffic,
    ) -> Self {
        let header = Header::new(names, mappings);
        let mut time = header.fields("time", &[names::START, names::TIME].concat());
        // Prefer a field for the start: Traefik has a `time` too, which is when it wrote the line.
        let is_start = |field: &Field| header.is_one_of(field, names::START);
        if !matches!(syntax, Syntax::Csv { .. }) {
            time.sort_by_key(|field| !is_start(field));
        }
        let has_start = time.first().is_some_and(is_start);
        let is_logged_at_end =
            !has_start && names::LOGGED_AT_END.iter().any(|name| header.has(name));
        let may_refine = !has_start && header.mapping("time").is_none();

        let mut schema = Self {
            syntax,
            time,
            date: header.known(&["date"]),
            finer_time: if may_refine { header.known(names::FINER_TIME) } else { Vec::new() },
            end: header.known(names::END),
            address: header.fields("ip", names::ADDRESS),
            forwarded: header.known(&names::of_column("x-forwarded-for")),
            method: header.fields("method", names::METHOD),
            path: header.fields("path", names::PATH),
            query: header.fields("query", names::QUERY),
            status: header.fields("status", names::STATUS),
            duration: header.durations(syntax),
            message: header.known(names::MESSAGE),
            logger: header.known(&[names::LOGGER]),
            columns: header.columns(traffic),
            is_logged_at_end,
        };
        if !traffic.wanted.duration {
            schema.duration.retain(|field| field.is_explicit);
            schema.end.clear();
        }
        schema
    }
}

/// The names of a log's fields.
struct Header<'a> {
    names: &'a [String],
    normalized: Vec<String>,
    mappings: &'a [Mapping],
}

impl<'a> Header<'a> {
    fn new(names: &'a [String], mappings: &'a [Mapping]) -> Self {
        Self { names, normalized: names.iter().map(|name| normalized(name)).collect(), mappings }
    }

    fn has(&self, name: &str) -> bool {
        self.normalized.contains(&normalized(name))
    }

    fn is_one_of(&self, field: &Field, names: &[&str]) -> bool {
        names.iter().any(|name| normalized(name) == self.normalized[field.index])
    }

    fn field(&self, index: usize, is_explicit: bool) -> Field {
        let kind = match self.normalized[index].as_str() {
            names::REQUEST_LINE => Kind::RequestLine,
            "timelocal" | "date" => Kind::Date,
            _ => Kind::Plain,
        };
        Field { index, name: self.names[index].clone(), is_explicit, kind }
    }

    /// The fields with one of these names, in the order of the names.
    fn known(&self, names: &[impl AsRef<str>]) -> Vec<Field> {
        let mut fields = Vec::new();
        for name in names {
            let name = normalized(name.as_ref());
            for (index, candidate) in self.normalized.iter().enumerate() {
                if *candidate == name {
                    fields.push(self.field(index, false));
                }
            }
        }
        fields.truncate(MAX_CANDIDATES);
        fields
    }

    fn mapping(&self, role: &str) -> Option<&Mapping> {
        self.mappings.iter().rfind(|mapping| mapping.role == role)
    }

    /// The field that `--field` names for a role. Without the flag, the field that has the role's
    /// own name, and then those with other known names.
    fn fields(&self, role: &str, known: &[impl AsRef<str>]) -> Vec<Field> {
        if let Some(mapping) = self.mapping(role) {
            let mut fields = self.known(&[&mapping.field]);
            fields.sort_by_key(|field| field.name != mapping.field);
            fields.truncate(1);
            return fields.into_iter().map(|field| Field { is_explicit: true, ..field }).collect();
        }
        let is_own = |index: &usize| self.names[*index].to_lowercase().replace(": ", ":") == role;
        let own = (0..self.names.len()).filter(is_own).map(|index| self.field(index, true));
        let others = self.known(known).into_iter().filter(|field| !is_own(&field.index));
        own.chain(others).take(MAX_CANDIDATES).collect()
    }

    fn durations(&self, syntax: Syntax) -> Vec<Field> {
        let known = names::of_duration();
        let mut fields = self.fields("duration", &Vec::from_iter(known.iter().map(|row| &row.0)));
        let mapping = self.mapping("duration");
        for field in &mut fields {
            let row = known.iter().find(|(name, _)| self.is_one_of(field, &[name]));
            let mut unit = mapping.and_then(|mapping| mapping.unit);
            unit = unit.or(row.and_then(|(_, unit)| *unit));
            let is_stated = unit.is_some();
            unit = unit.or(self.implied_unit(field));
            // In CSV `duration` is our own column. In JSON it may be any product's, in any unit.
            if mapping.is_some() || (field.is_explicit && syntax != Syntax::Json) {
                unit = unit.or(Some(SECOND));
            } else {
                field.is_explicit = false;
            }
            field.kind = Kind::Duration { unit, is_stated };
        }
        fields.sort_by_key(|field| matches!(field.kind, Kind::Duration { unit: None, .. }));
        fields
    }

    fn implied_unit(&self, field: &Field) -> Option<Nanos> {
        for (name, marker, unit) in names::IMPLIED_UNITS {
            if self.is_one_of(field, &[name]) && marker.is_none_or(|marker| self.has(marker)) {
                return Some(*unit);
            }
        }
        None
    }

    fn columns(&self, traffic: &Traffic) -> Vec<Column> {
        let mut columns = Vec::new();
        for (number, name) in traffic.policy_columns() {
            let mut fields = self.fields(name, &names::of_column(name));
            // A plain `host` is often the machine that wrote the log, so the header's other names win. But `vhost`
            // is a name from the server's settings, such as `_`.
            if name == "host" && !fields.iter().all(|field| field.is_explicit) {
                fields.sort_by_key(|field| (self.is_one_of(field, &["vhost"]), field.is_explicit));
                fields.iter_mut().for_each(|field| field.is_explicit = false);
            }
            let is_cost = traffic.wanted.costs.iter().any(|cost| cost.to_lowercase() == name);
            if !fields.is_empty() {
                columns.push(Column { number, fields, is_cost, is_host: name == "host" });
            }
        }
        columns
    }
}
