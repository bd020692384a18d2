//! The arguments and the reply of `script/query.lua`.

use redis::{Cmd, Value, from_redis_value};

use crate::config::KeyId;
use crate::error::Error;
use crate::store::remote::query::{Answer, Name, Query, SCAN_STEP};
use crate::time::{Nanos, SECOND};

/// The hex digits of a digest, with which a scanned key ends.
const DIGEST_DIGITS: usize = 32;

/// Adds the keys and arguments to a `command` that has the script.
pub(super) fn write(query: &Query, command: &mut Cmd) {
    match query {
        Query::Exchange { reads, expected, writes } => {
            command.arg(reads.len() + writes.len());
            for name in reads.iter().chain(writes.iter().map(|write| &write.name)) {
                command.arg(text_of(name));
            }
            command.arg(reads.len()).arg(&expected[..]);
            for write in writes {
                command.arg(write.life / SECOND + 1).arg(&write.value[..]);
            }
        }
        Query::Scan { stem, cursor } => {
            let escaped = stem
                .chars()
                .flat_map(|c| "*?[]\\".contains(c).then_some('\\').into_iter().chain([c]));
            let pattern: String = escaped.chain(['*']).collect();
            command.arg(1).arg(&**stem).arg("scan").arg(cursor.as_deref().unwrap_or(b"0"));
            command.arg(pattern).arg(SCAN_STEP);
        }
    }
}

fn text_of(name: &Name) -> Vec<u8> {
    let mut text = Vec::new();
    name.borrow().write(&mut text);
    text
}

/// `None` if the reply is not the script's.
pub(super) fn read(query: &Query, reply: Value) -> Option<Answer> {
    if let Some([refusal]) = reply.as_sequence() {
        let refusal: String = from_redis_value(refusal.clone()).ok()?;
        let problem = "listing lock-outs needs Redis's SCAN: add `+scan` to the user's ACL";
        return Some(Answer::Denied(Error::new(format!("{problem}. Redis says: {refusal}"))));
    }
    let (first, list): (String, Vec<Option<Vec<u8>>>) = from_redis_value(reply).ok()?;
    let list = list.into_iter().map(Option::unwrap_or_default);
    Some(match query {
        Query::Exchange { .. } => {
            let date = first.parse::<Nanos>().ok()?.saturating_mul(1_000);
            Answer::Values { date, values: list.collect() }
        }
        Query::Scan { .. } => {
            let digest = |key: Vec<u8>| {
                KeyId::from_str_radix(str::from_utf8(key.last_chunk::<DIGEST_DIGITS>()?).ok()?, 16)
                    .ok()
            };
            let cursor = (first != "0").then(|| first.into_bytes());
            Answer::Keys { digests: list.filter_map(digest).collect(), cursor }
        }
    })
}
