//! What a cluster's nodes say of who has which key.

use redis::{ServerError, Value};

use super::dialer::Dialer;
use super::url::Address;
use crate::error::Error;

const SLOTS: u16 = 16_384;

/// Our keys hold no braces, so the whole name decides.
pub(crate) fn slot_of(key: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(key) % SLOTS
}

/// Each range's first slot and its master, in order.
pub(crate) async fn slot_owners(
    dialer: &Dialer,
    asked: &Address,
) -> Result<Vec<(u16, Address)>, Error> {
    let command = redis::cmd("CLUSTER").arg("SLOTS").clone();
    let ranges: Vec<Vec<Value>> = dialer.connect(asked).await?.query(command).await?;
    let owner = |range: &Vec<Value>| {
        let [Value::Int(first), _, Value::Array(master), ..] = &range[..] else { return None };
        let [host, Value::Int(port), ..] = &master[..] else { return None };
        let host: String = redis::from_redis_value_ref(host).unwrap_or_default();
        Some((u16::try_from(*first).ok()?, asked.peer(&host, u16::try_from(*port).ok()?)))
    };
    let mut owners: Vec<_> = ranges.iter().filter_map(owner).collect();
    owners.sort_by_key(|(first, _)| *first);
    Ok(owners)
}

/// A node's answer that another has the key. The command has not run.
pub(crate) struct Redirection {
    pub to: Address,
    /// The slot is being moved, and only this command is to follow it.
    pub is_temporary: bool,
}

impl Redirection {
    pub(crate) fn read(error: &ServerError, from: &Address) -> Option<Self> {
        let details = error.details().filter(|_| matches!(error.code(), "MOVED" | "ASK"))?;
        let (host, port) = details.split_once(' ')?.1.rsplit_once(':')?;
        Some(Self { to: from.peer(host, port.parse().ok()?), is_temporary: error.code() == "ASK" })
    }
}
