//! Policy files: TOML, read into the same builder that code uses.

pub(crate) mod draft;
pub(crate) mod file;
pub(crate) mod names;
pub(crate) mod reader;
pub(crate) mod rule;
#[cfg(feature = "serde")]
mod serde;
pub(crate) mod table;
