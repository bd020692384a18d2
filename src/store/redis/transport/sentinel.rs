//! Finding the master through Sentinels, as their guidelines for clients describe, and following it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use redis::Value;

use super::connection::{Socket, password_wanted, within};
use super::dialer::Dialer;
use super::url::Address;
use crate::error::Error;

/// After a planned failover the old master goes on answering for some seconds, so only asking tells.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct Sentinels {
    dialer: Arc<Dialer>,
    master: String,
    /// For one Sentinel's answer, and again for the master that it names.
    timeout: Duration,
    /// The index of the last one that named a working master. It is asked first.
    preferred: AtomicUsize,
}

impl Sentinels {
    pub(crate) fn new(dialer: Arc<Dialer>, master: String, timeout: Duration) -> Self {
        Self { dialer, master, timeout, preferred: 0.into() }
    }

    pub(crate) async fn connect_to_master(&self) -> Result<(Socket, Address), Error> {
        let mut failure = Error::new("no Sentinel is named");
        for (index, sentinel) in self.in_turn().take(self.dialer.access.url.seeds.len()) {
            match self.connect_through(sentinel).await {
                Ok(found) => {
                    self.preferred.store(index, Relaxed);
                    return Ok(found);
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Ends when a Sentinel names another master than `current`.
    pub(crate) async fn master_changes(self: Arc<Self>, current: Address) {
        for (_, sentinel) in self.in_turn() {
            let mut connection = None;
            loop {
                tokio::time::sleep(WATCH_INTERVAL).await;
                match self.ask(sentinel, &mut connection).await {
                    Ok(master) if master == current => {}
                    Ok(_) => return,
                    Err(_) => break,
                }
            }
        }
    }

    /// Endless, with their indices.
    fn in_turn(&self) -> impl Iterator<Item = (usize, &Address)> {
        self.dialer.access.url.seeds.iter().enumerate().cycle().skip(self.preferred.load(Relaxed))
    }

    async fn connect_through(&self, sentinel: &Address) -> Result<(Socket, Address), Error> {
        let master = self.ask(sentinel, &mut None).await?;
        let connect = async {
            let mut connection = self.dialer.connect(&master).await?;
            // A user who may not run ROLE gets an error, and has to take the Sentinel's word.
            match connection.exchange(redis::cmd("ROLE")).await? {
                Value::Array(role)
                    if role.first() != Some(&Value::BulkString(b"master".into())) =>
                {
                    Err(Error::new(format!(
                        "the Sentinel at {sentinel} names {master}, which is no master"
                    )))
                }
                _ => Ok(connection),
            }
        };
        Ok((within(self.timeout, connect).await?, master))
    }

    async fn ask(&self, sentinel: &Address, open: &mut Option<Socket>) -> Result<Address, Error> {
        let ask = async {
            let login = self.dialer.access.sentinel_login.clone();
            let connection = match open {
                Some(connection) => connection,
                None => open.insert(self.dialer.connect_as(sentinel, login).await?),
            };
            connection
                .query(
                    redis::cmd("SENTINEL").arg("get-master-addr-by-name").arg(&self.master).clone(),
                )
                .await
        };
        let problem = match within(self.timeout, ask).await {
            Ok(Some((host, port))) => return Ok(Address::Tcp(host, port)),
            Ok(None) => format!(" knows no master named {:?}", self.master),
            Err(error) if error == password_wanted() => {
                " wants a password: set `sentinel_login`".to_owned()
            }
            Err(error) => format!(": {error}"),
        };
        Err(Error::new(format!("the Sentinel at {sentinel}{problem}")))
    }
}
