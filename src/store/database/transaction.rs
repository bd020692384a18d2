//! The transactions that a store runs: one for each batch or query, and one that tries a new connection.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use foldhash::HashMap;

use super::decide::batch::Batch;
use super::decide::encoding::{FORMAT, check_format, written_at};
use super::interface::{BoxError, Database, RolledBack, Row};
use super::sweep::Sweep;
use super::{query, row_key};
use crate::error::Error;
use crate::store::remote::backend::Outcome;
use crate::store::remote::command::Record;
use crate::store::remote::query::Query;
use crate::store::remote::settings::Settings;
use crate::time::{Nanos, YEAR};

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
        // A new expiry each time, since SQLite does not write a row that is unchanged.
        let row = Row { key, value: vec![FORMAT], expires_at: now + (YEAR / 1_000 * 100) as i64 };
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
        let cause = match in_time(settings, prepare(database, batch, sweep)).await {
            Ok((transaction, records, before)) => {
                let Err(cause) = catching(async { database.commit(transaction).await }).await
                else {
                    return Outcome::Ran(records);
                };
                match in_time(settings, was_committed(database, batch, &before, &cause)).await {
                    Ok(true) => return Outcome::Ran(records),
                    Ok(false) => cause,
                    Err(_) => return Outcome::Unknown(explain(settings, &cause)),
                }
            }
            Err(cause) => cause,
        };
        if tries_left == 0 || cause.is::<TimedOut>() {
            return Outcome::Down(explain(settings, &cause));
        }
        tries_left -= 1;
    }
}

/// A query is safe to run twice, so any failure but a timeout gets a second try.
pub(super) async fn run_query(
    database: &impl Database,
    settings: &Settings,
    query: &Query,
    sweep: &mut Sweep,
) -> Outcome {
    let mut result = in_time(settings, query::answer(database, query, sweep)).await;
    if result.as_ref().is_err_and(|cause| !cause.is::<TimedOut>()) {
        result = in_time(settings, query::answer(database, query, sweep)).await;
    }
    result.map_or_else(|cause| Outcome::Down(explain(settings, &cause)), Outcome::Answered)
}

/// What a transaction has read: the time, and the rows that had not expired.
struct Reading {
    now: i64,
    rows: Vec<Row>,
}

impl Reading {
    /// Also returns the expired rows.
    fn new(now: i64, found: Vec<Row>) -> (Self, Vec<Row>) {
        let (rows, expired) = found.into_iter().partition(|row| row.expires_at > now);
        (Self { now, rows }, expired)
    }

    fn values(&self) -> HashMap<&[u8], &[u8]> {
        self.rows.iter().map(|row| (&*row.key, &*row.value)).collect()
    }

    fn nanos(&self) -> Result<Nanos, BoxError> {
        Ok(u64::try_from(self.now)?.saturating_mul(1_000))
    }
}

/// All but the commit.
async fn prepare<D: Database>(
    database: &D,
    batch: &Batch,
    sweep: &mut Sweep,
) -> Result<(D::Transaction, Vec<Record>, Reading), BoxError> {
    let mut keys = batch.row_keys();
    let mut deleted = sweep.expired_keys(database, &keys).await?;
    keys.extend_from_slice(&deleted);
    keys.sort_unstable();
    keys.dedup();
    let (mut transaction, now, found) = database.read(&keys).await?;
    let (reading, expired) = Reading::new(now, found);
    let values = reading.values();
    let (records, rows) = batch.decide(reading.nanos()?, &values)?;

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
    if !rows.is_empty() || !deleted.is_empty() {
        database.write(&mut transaction, rows, deleted).await?;
    }
    Ok((transaction, records, reading))
}

/// After a commit has failed with `cause`, reads its rows again to learn whether it took effect. Each value
/// holds the time of its write, so any row that no other instance has changed since is proof. Fails if there is none.
async fn was_committed(
    database: &impl Database,
    batch: &Batch,
    before: &Reading,
    cause: &BoxError,
) -> Result<bool, BoxError> {
    if cause.is::<RolledBack>() {
        return Ok(false);
    }
    let old = before.values();
    let (_, mut written) = batch.decide(before.nanos()?, &old)?;
    written.retain(|row| old.get(&*row.key) != Some(&&*row.value));
    if written.is_empty() {
        return Ok(false);
    }
    written.sort_unstable_by(|a, b| a.key.cmp(&b.key));
    let keys: Vec<_> = written.iter().map(|row| row.key.clone()).collect();
    let (_, now, found) = database.read(&keys).await?;
    let (after, _) = Reading::new(now, found);
    let new = after.values();
    // On a coarse clock, or one that has just stepped back, another instance can write the very same bytes.
    let is_unique = |value| before.now % 1_000 != 0 && written_at(value) == Some(before.now);
    let proof_in = |row: &Row| match new.get(&*row.key) {
        Some(value) if *value == row.value => is_unique(value).then_some(true),
        value => (value == old.get(&*row.key) && row.expires_at > now).then_some(false),
    };
    Ok(written.iter().find_map(proof_in).ok_or("all its rows have changed since")?)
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
    tokio::time::timeout(limit, catching(work))
        .await
        .unwrap_or_else(|_| Err(TimedOut(limit).into()))
}

/// A user's database may panic, as at an `unwrap` in an outage. That is an error like any other.
async fn catching<T>(work: impl Future<Output = Result<T, BoxError>>) -> Result<T, BoxError> {
    let mut work = pin!(work);
    poll_fn(|cx| {
        let polled = catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(cx)));
        polled.unwrap_or_else(|_| Poll::Ready(Err("it has panicked".into())))
    })
    .await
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
