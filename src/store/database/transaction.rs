//! The transactions that a store runs: one for each batch, and one that tries a new connection.

use std::time::Duration;

use foldhash::HashMap;

use super::decide::batch::Batch;
use super::decide::encoding::{FORMAT, check_format};
use super::interface::{BoxError, Database, RolledBack, Row};
use super::row_key;
use super::sweep::Sweep;
use crate::error::Error;
use crate::store::remote::backend::Outcome;
use crate::store::remote::command::Record;
use crate::store::remote::settings::Settings;
use crate::time::{FOREVER, YEAR};

/// The years from 1980 to 2200, in microseconds. A time in any other unit lies outside them.
const PLAUSIBLE_TIMES: std::ops::Range<i64> = (YEAR / 100) as i64..(YEAR / 1_000 * 230) as i64;

/// Proves that the table is of our format, and that all of the interface works. Returns the database's time.
pub(super) async fn probe(database: &impl Database, settings: &Settings) -> Result<i64, Error> {
    let steps = async {
        let keys = [row_key::FORMAT, row_key::PROBE].map(<[u8]>::to_vec);
        let (mut transaction, now, rows) = database.read(&keys).await?;
        let [key, absent] = keys;
        rows.iter().filter(|row| row.key == key).try_for_each(|row| check_format(&row.value))?;
        if !PLAUSIBLE_TIMES.contains(&now) {
            return Err(format!("its time is {now}, expected microseconds since 1970").into());
        }
        let row = Row { key, value: vec![FORMAT], expires_at: (FOREVER / 1_000) as i64 };
        database.write(&mut transaction, vec![row], vec![absent]).await?;
        database.commit(transaction).await?;
        database.list(&[], 1).await?;
        Ok(now)
    };
    in_time(settings, steps).await.map_err(|cause| explain(settings, &cause))
}

/// Runs the batch at most once. A failure that has changed nothing, such as that of a connection which the
/// server has closed, gets a second try.
pub(super) async fn run(
    database: &impl Database,
    settings: &Settings,
    batch: &Batch,
    sweep: &mut Sweep,
) -> Outcome {
    let mut tries_left = 1;
    loop {
        let prepared = in_time(settings, prepare(database, batch, sweep)).await;
        let cause = match prepared {
            Ok((transaction, records, has_written)) => match database.commit(transaction).await {
                Ok(()) => return Outcome::Ran(records),
                Err(cause) if !has_written || cause.is::<RolledBack>() => cause,
                Err(cause) => return Outcome::Unknown(explain(settings, &cause)),
            },
            Err(cause) => cause,
        };
        if tries_left == 0 || cause.is::<TimedOut>() {
            return Outcome::Down(explain(settings, &cause));
        }
        tries_left -= 1;
    }
}

/// All but the commit. Also says whether anything was written.
async fn prepare<D: Database>(
    database: &D,
    batch: &Batch,
    sweep: &mut Sweep,
) -> Result<(D::Transaction, Vec<Record>, bool), BoxError> {
    let mut deleted = sweep.expired_keys(database).await?;
    let mut keys = batch.row_keys();
    keys.extend_from_slice(&deleted);
    keys.sort_unstable();
    keys.dedup();
    let (mut transaction, now, found) = database.read(&keys).await?;
    let (live, expired): (Vec<_>, Vec<_>) = found.into_iter().partition(|row| row.expires_at > now);
    let values: HashMap<&[u8], &[u8]> = live.iter().map(|row| (&*row.key, &*row.value)).collect();
    let (records, rows) = batch.decide(u64::try_from(now)?.saturating_mul(1_000), &values)?;

    let inserted = rows.iter().filter(|row| !values.contains_key(&*row.key)).count();
    sweep.note_transaction(now, inserted);
    // A database may lock a key that has no row by inserting an expired one. Those must not pile up.
    deleted.extend(expired.into_iter().map(|row| row.key));
    if !deleted.is_empty() {
        let written: foldhash::HashSet<_> = rows.iter().map(|row| &row.key).collect();
        deleted.retain(|key| !values.contains_key(&**key) && !written.contains(key));
        deleted.sort_unstable();
        deleted.dedup();
    }
    let has_changes = !rows.is_empty() || !deleted.is_empty();
    if has_changes {
        database.write(&mut transaction, rows, deleted).await?;
    }
    Ok((transaction, records, has_changes))
}

#[derive(Debug)]
struct TimedOut(Duration);

impl std::fmt::Display for TimedOut {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "no answer within {:?}", self.0)
    }
}

impl std::error::Error for TimedOut {}

/// The limit is well above the deadline, so that a database's own timeouts come first and name their cause.
async fn in_time<T>(
    settings: &Settings,
    work: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, BoxError> {
    let limit = 5 * settings.connect_timeout();
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| Err(TimedOut(limit).into()))
}

/// Drivers keep the cause in an error's sources, and some repeat it there.
fn explain(settings: &Settings, cause: &BoxError) -> Error {
    let mut message = format!("{}: {cause}", settings.name);
    for source in std::iter::successors(cause.source(), |error| error.source()) {
        let text = source.to_string();
        if !message.contains(&text) {
            message = format!("{message}: {text}");
        }
    }
    Error::new(message)
}
