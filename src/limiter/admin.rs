//! Looking at a key and changing it, with no request: usage, blocks and resets.

use std::sync::Arc;
use std::time::Duration;

use super::handle::Limiter;
use crate::config::{AsKey, ParsedKey};
use crate::engine::{ActiveRule, Usage};
use crate::error::Error;
use crate::reason::Reason;
use crate::store::{Check, Status};
use crate::time::{FOREVER, nanos};

impl Limiter {
    /// How the key stands, without spending anything. Fails if the store is out of reach, or if the rule
    /// has one count for all and is given a key.
    pub fn usage<K: AsKey>(
        &self,
        key: K,
    ) -> impl Future<Output = Result<Usage, Error>> + Send + use<K> {
        let checked = self.rule_and_check(&key, 1, 0);
        async move {
            let Some((rule, check)) = checked else { return Ok(Usage::unlimited()) };
            expect_key(&rule, &check)?;
            let Status { wait, level, .. } = match check.plan.numbers.capacity {
                0 => Status::refused(Reason::NeverFits, FOREVER),
                _ => rule.store.look_up(&check).await?,
            };
            let is_unlimited = !rule.limit.has_quota && wait == 0;
            Ok(if is_unlimited {
                Usage::unlimited()
            } else {
                Usage::new(check.plan.numbers, level, wait)
            })
        }
    }

    /// Gives the key no turn until `time` from now, at most ten years, on every instance that shares
    /// the store. Of two blocks the later end wins, and [`reset`](Self::reset) lifts it.
    ///
    /// A request that may wait that long waits, and any other is refused with [`Reason::Blocked`].
    /// Those already waiting in this process wait on, and then leave at the rule's pace. The rule does
    /// not apply under an unlimited plan, so neither does its block.
    ///
    /// Fails if the store is out of reach, though the block then holds on this instance and is written later.
    /// Also fails if `max_keys` leaves no room, or under a shedding rule. A rule by
    /// [`global`](crate::Key::global) takes only the key `()`, which blocks everyone.
    pub fn block<K: AsKey>(
        &self,
        key: K,
        time: Duration,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<K> {
        let checked = self.admin_check(&key);
        async move {
            let (rule, check) = checked?;
            rule.block(&check, nanos(time)).await
        }
    }

    /// Forgets what the key has used, and lifts its block. Says whether it had either. Waiters keep
    /// their turns, and requests in progress their slots. It fails if the store is out of reach, and takes
    /// the same keys as [`block`](Self::block).
    pub fn reset<K: AsKey>(
        &self,
        key: K,
    ) -> impl Future<Output = Result<bool, Error>> + Send + use<K> {
        let checked = self.rule().is_ok().then(|| self.admin_check(&key));
        async move {
            let Some((rule, check)) = checked.transpose()? else { return Ok(false) };
            rule.store.reset(&check).await
        }
    }

    /// Reads the rule's key from text, for an admin endpoint. As a key itself, the text `"192.0.2.1"`
    /// is not that address. Fails if the text cannot be such a key.
    ///
    /// | The rule's key | The text |
    /// |---|---|
    /// | `ip` | `192.0.2.1`, `2001:db8::1` or `2001:db8::/56` |
    /// | `["ip", "route"]` | the values with a space between them: `192.0.2.1 /users/{id}` |
    /// | `bearer \| ip` | an address, or else a token |
    /// | `header:a \| header:b` | the alternative and its value: `header:b=alice` |
    /// | custom or `manual` | `alice`; a number or an address needs its type: `number:42`, `text:42`, `ip:192.0.2.1` |
    pub fn parse_key(&self, text: &str) -> Result<ParsedKey, Error> {
        let rule = self.rule()?;
        ParsedKey::new(&rule.key, text).map_err(|error| error.in_rule(&rule.name))
    }

    /// The check for a block or reset. Both apply to the whole key, whatever the plan, never to one tenant.
    fn admin_check(&self, key: &impl AsKey) -> Result<(Arc<ActiveRule>, Check), Error> {
        let rule = self.rule()?;
        let check = Check::plain(&rule, rule.key_id(key), 1);
        expect_key(&rule, &check)?;
        Ok((rule, check))
    }
}

fn expect_key(rule: &ActiveRule, check: &Check) -> Result<(), Error> {
    if rule.accepts_key(check.key) {
        return Ok(());
    }
    Err(Error::new(Reason::NeedlessKey.text()).in_rule(&rule.name))
}
