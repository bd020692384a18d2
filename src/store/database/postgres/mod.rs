//! The table in PostgreSQL.

pub(in crate::store::database) mod database;
pub(in crate::store::database) mod url;

use std::sync::Arc;

use self::database::Postgres;
use self::url::Access;
use super::store::DatabaseStore;
use crate::error::Error;

pub(crate) fn store(url: &str) -> Result<DatabaseStore, Error> {
    let access = Access::from_url(url)?;
    let place = access.hosts().join(",");
    let open = move |settings: &_| Arc::new(Postgres::new(access.clone(), settings));
    Ok(DatabaseStore::new("PostgreSQL", place, open))
}
