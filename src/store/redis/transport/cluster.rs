//! What a cluster's nodes say of who has which key.

use std::collections::HashMap;

use redis::{ServerError, Value};

use super::dialer::Dialer;
use super::url::Address;
use crate::error::Error;

const SLOTS: u16 = 16_384;
/// What a cluster that announces host names says of a node that has none. It need not be the node that says so.
const UNKNOWN_HOST: &str = "?";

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
        let [host, Value::Int(port), more @ ..] = &master[..] else { return None };
        let mut host: String = redis::from_redis_value_ref(host).unwrap_or_default();
        if host == UNKNOWN_HOST {
            // The node's id is followed by a map that has its IP address.
            let mut others: HashMap<String, String> =
                redis::from_redis_value_ref(more.get(1)?).ok()?;
            host = others.remove("ip")?;
        }
        Some((u16::try_from(*first).ok()?, asked.peer(&host, u16::try_from(*port).ok()?)))
    };
    let mut owners: Vec<_> = ranges.iter().filter_map(owner).collect();
    owners.sort_by_key(|(first, _)| *first);
    Ok(owners)
}

/// A node's answer that another has the key. The command has not run.
pub(crate) struct Redirection {
    pub slot: u16,
    /// `None` if the node does not know the other's host name.
    pub to: Option<Address>,
    /// The slot is being moved, and only this command is to follow it.
    pub is_temporary: bool,
}

impl Redirection {
    pub(crate) fn read(error: &ServerError, from: &Address) -> Option<Self> {
        let details = error.details().filter(|_| matches!(error.code(), "MOVED" | "ASK"))?;
        let (slot, node) = details.split_once(' ')?;
        let (host, port) = node.rsplit_once(':')?;
        let to = Some(from.peer(host, port.parse().ok()?)).filter(|_| host != UNKNOWN_HOST);
        Some(Self { slot: slot.parse().ok()?, to, is_temporary: error.code() == "ASK" })
    }
}
