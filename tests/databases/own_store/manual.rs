use sqlx::{PgPool, Postgres, Transaction};
use tower_sluice::database::{BoxError, Database, Row};

/// CREATE TABLE limits (key bytea PRIMARY KEY, value bytea NOT NULL, expires_at bigint NOT NULL)
pub struct Limits(pub PgPool);

impl Database for Limits {
    type Transaction = Transaction<'static, Postgres>;

    async fn read(&self, keys: &[Vec<u8>]) -> Result<(Self::Transaction, i64, Vec<Row>), BoxError> {
        let begin = "BEGIN; SET LOCAL lock_timeout = '2s';
                     SET LOCAL idle_in_transaction_session_timeout = '500ms'";
        let mut transaction = self.0.begin_with(begin).await?;
        // FOR UPDATE cannot lock a key that has no row. This upsert gives it an expired one.
        let lock = "INSERT INTO limits SELECT unnest($1), '', 0
                    ON CONFLICT (key) DO UPDATE SET value = limits.value RETURNING *";
        let found = sqlx::query_as(lock).bind(keys).fetch_all(&mut *transaction).await?;
        let rows = found.into_iter().map(|(key, value, expires_at)| Row { key, value, expires_at });
        // now() would be the time before the wait for the locks.
        let time = "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint";
        let now = sqlx::query_scalar(time).fetch_one(&mut *transaction).await?;
        Ok((transaction, now, rows.collect()))
    }

    async fn write(
        &self,
        transaction: &mut Self::Transaction,
        rows: Vec<Row>,
        deleted: Vec<Vec<u8>>,
    ) -> Result<(), BoxError> {
        let (keys, values, expiries): (Vec<_>, Vec<_>, Vec<_>) =
            rows.into_iter().map(|row| (row.key, row.value, row.expires_at)).collect();
        let write = "WITH gone AS (DELETE FROM limits WHERE key = ANY ($4))
                     INSERT INTO limits SELECT * FROM unnest($1, $2, $3) ON CONFLICT (key)
                     DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at";
        let query = sqlx::query(write).bind(keys).bind(values).bind(expiries).bind(deleted);
        query.execute(&mut **transaction).await?;
        Ok(())
    }

    async fn commit(&self, transaction: Self::Transaction) -> Result<(), BoxError> {
        Ok(transaction.commit().await?)
    }

    async fn list(&self, after: &[u8], limit: u32) -> Result<Vec<(Vec<u8>, i64)>, BoxError> {
        let list = "SELECT key, expires_at FROM limits WHERE key > $1 ORDER BY key LIMIT $2";
        Ok(sqlx::query_as(list).bind(after).bind(i64::from(limit)).fetch_all(&self.0).await?)
    }
}
