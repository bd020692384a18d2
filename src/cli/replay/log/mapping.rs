//! `--field NAME=FIELD`: where a log has a value under a name that we do not know.

use std::str::FromStr;

use super::names;
use crate::time::Nanos;

const ROLES: [&str; 8] = ["time", "ip", "method", "path", "query", "host", "status", "duration"];

#[derive(Clone)]
pub(crate) struct Mapping {
    /// One of [`ROLES`], a header's name, or `custom:NAME`.
    pub(super) role: String,
    pub(super) field: String,
    /// The unit of a duration, as in `duration_ms=FIELD`.
    pub(super) unit: Option<Nanos>,
}

impl FromStr for Mapping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, field) = text.split_once('=').unwrap_or((text, ""));
        let (name, field) = (name.trim().to_lowercase(), field.trim().trim_start_matches('$'));
        if field.is_empty() {
            return Err("expected NAME=FIELD, such as ip=request.client_ip".to_owned());
        }
        let mapping = |role: &str, unit| Self { role: role.into(), field: field.into(), unit };
        if ROLES.contains(&name.as_str()) || name.starts_with("custom:") {
            return Ok(mapping(&name, None));
        }
        if let Some(header) = name.strip_prefix("header:") {
            return Ok(mapping(header, None));
        }
        for (suffix, unit) in names::UNITS {
            if name.strip_prefix("duration_") == Some(suffix) {
                return Ok(mapping("duration", Some(*unit)));
            }
        }
        Err(format!(
            "expected one of {}, duration_ms, duration_us, duration_ns, header:NAME or custom:NAME \
             before the =",
            ROLES.join(", ")
        ))
    }
}
