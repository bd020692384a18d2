//! Looking at keys and changing them, with no request.

use std::sync::Arc;
use std::time::Duration;

use super::handle::Limiter;
use super::naming::Name;
use crate::algorithm::Params;
use crate::config::{AsKey, CheckedPlan, ParsedKey};
use crate::engine::{ActiveRule, BlockList, Counts, Usage};
use crate::error::Error;
use crate::reason::Reason;
use crate::store::{Check, Status};
use crate::time::{FOREVER, nanos};

/// These calls *name* a key. A value is converted to the rule's kind of key, as the text `"192.0.2.1"` to that
/// address, and one that cannot be such a key is an error. Where your program chooses the type, as for a
/// [manual](crate::Key::manual) key, text also names the number, address or tuple that it spells. A rule by
/// [`global`](crate::Key::global) takes only `()`. Each call fails if the store is out of reach.
impl Limiter {
    /// How the key stands, without spending anything.
    pub fn usage<K: AsKey>(
        &self,
        key: K,
    ) -> impl Future<Output = Result<Usage, Error>> + Send + use<K> {
        let asked = self.rule_in_force().map(|rule| {
            let (rule, plan) = (rule.as_ref(), self.plan_under(&rule));
            // Under a global rule with `fair_by` the key is a tenant, as it is for a request.
            let is_tenant = rule.fair_by.is_some() && rule.key.is_global();
            let tenant =
                rule.fair_by.as_ref().map(|_| if is_tenant { rule.key_id(&key) as u64 } else { 0 });
            (if is_tenant { Name::new(rule, &()) } else { Name::new(rule, &key) }, plan, tenant)
        });
        async move {
            let Some((name, plan, tenant)) = asked else { return Ok(Usage::unlimited()) };
            let (rule, mut usages) = (&name.rule, Vec::new());
            for key in name.keys().await.map_err(in_rule(rule))? {
                let check = Check { tenant, ..Check::plain(rule, key, 1) };
                usages.push(usage_of(rule, check, plan).await.map_err(in_rule(rule))?);
            }
            let most_used = usages.into_iter().max_by_key(|it| (it.used(), it.held(), it.wait()));
            Ok(most_used.expect("a name has a key"))
        }
    }

    /// Bans the key until `time` from now, at most ten years. Of two blocks the later end wins.
    ///
    /// Within 2 s the ban holds on every instance that shares the store: under any plan, through reloads and
    /// outages, and for requests that are already waiting. A request is refused with [`Reason::Blocked`], unless it
    /// can wait for the ban's end within its `max_wait`, and its plan is not unlimited. With only `max_queue`, a layer's
    /// request waits for a ban of up to a minute.
    ///
    /// If the store is out of reach, the ban holds on this instance and is written later, though the call fails.
    /// It also fails if the rule has 10,000 bans or is a [shadow](crate::Rule::shadow) rule, and for an exempt address.
    pub fn block<K: AsKey>(
        &self,
        key: K,
        time: Duration,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<K> {
        with_name(self.name(&key), async move |name| {
            if name.rule.shadow {
                return Err(Error::new("it is a shadow rule, so a ban would refuse nobody"));
            }
            let (keys, label) = name.keys_to_ban().await?;
            name.rule.ban(&keys, label, nanos(time)).await?;
            name.check_is_not_in_doubt()
        })
    }

    /// Lifts the key's ban or lock-out, and keeps its count. Says whether it was blocked.
    ///
    /// Text is also read as [`parse_key`](Self::parse_key) reads it, so whatever a listing or an event shows will
    /// do. For that reason, give it no text that a client has chosen.
    pub fn unblock<K: AsKey>(
        &self,
        key: K,
    ) -> impl Future<Output = Result<bool, Error>> + Send + use<K> {
        with_name(self.name(&key), async |name| name.unblock().await)
    }

    /// The rule's bans and lock-outs, on all instances that share the store. A [local](crate::Rule::local) rule
    /// has only this instance's lock-outs. In Redis it needs the permission `scan`.
    pub fn blocked(&self) -> impl Future<Output = Result<BlockList, Error>> + Send + use<> {
        let rule = self.rule();
        async move {
            let rule = rule?;
            rule.blocked().await.map_err(in_rule(&rule))
        }
    }

    /// Forgets what the key has used, and lifts its block. Says whether it had either. Waiters keep
    /// their turns, and requests in progress their slots.
    pub fn reset<K: AsKey>(
        &self,
        key: K,
    ) -> impl Future<Output = Result<bool, Error>> + Send + use<K> {
        let name = self.name(&key);
        async move {
            let Ok(name) = name else { return Ok(false) };
            with_name(Ok(name), async |name| {
                name.rule.lift(&name.keys().await?, Counts::Forget).await
            })
            .await
        }
    }

    /// Raises the key's [`used`](Usage::used) to at least `used`, atomically, to bring in a count from your own
    /// records. It never lowers the count, so it is safe to repeat. Use [`with_plan`](Self::with_plan) for the
    /// customer's numbers and anchor. Fails under a limit that keeps no such count: one with no rate, or a warm-up.
    pub fn raise_used<K: AsKey>(
        &self,
        key: K,
        used: u64,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<K> {
        let name = self.name(&key);
        let plan = name.as_ref().ok().and_then(|name| self.plan_under(&name.rule));
        with_name(name, async move |name| {
            let rule = &name.rule;
            if !matches!(rule.limit.params, Params::Bucket(_) | Params::Window(_)) {
                return Err(Error::new(format!(
                    "a {} limit has no count to raise",
                    rule.limit.name
                )));
            }
            // A plan that counts nothing has no numbers to keep the count in.
            let mut plans = plan.into_iter().chain([rule.own_plan]);
            let plan = plans.find(|plan| plan.numbers.capacity > 0);
            let plan =
                plan.ok_or_else(|| Error::new("its limit is 0: give the customer's plan"))?;
            for key in name.keys().await? {
                rule.store.raise_used(&Check { plan, ..Check::plain(rule, key, used) }).await?;
            }
            Ok(())
        })
    }

    /// Reads the rule's key from text that a person wrote, as for an admin endpoint. Fails if the text cannot be
    /// such a key.
    ///
    /// | The rule's key | The text |
    /// |---|---|
    /// | `ip` | `192.0.2.1`, `2001:db8::1` or `2001:db8::/56` |
    /// | `["ip", "route"]`, or a tuple | the values with a space between them: `192.0.2.1 /users/{id}`, `"Ada Lovelace" 7` |
    /// | `bearer \| ip` | an address, or else a token |
    /// | `header:a \| header:b` | the alternative and its value: `header:b=alice` |
    /// | custom or `manual` | `alice`, or `42` for both the text and the number. For one type: `number:42`, `text:42`, `ip:192.0.2.1` |
    /// | any | what a listing or an event shows. A digest such as `#2bd806c9` is looked up when the key is used, among those that are blocked or [most rejected](crate::Builder::most_rejected). |
    pub fn parse_key(&self, text: &str) -> Result<ParsedKey, Error> {
        self.rule()?.parse_key(text)
    }

    /// The key's ban, or else its lock-out, with no label.
    #[cfg(feature = "cli")]
    pub(crate) async fn block_of(
        &self,
        key: &ParsedKey,
    ) -> Result<Option<crate::engine::BlockedKey>, Error> {
        with_name(self.name(key), async |name| name.rule.block_of(&name.keys().await?).await).await
    }

    /// Fails if a reload has removed the rule.
    fn name(&self, key: &impl AsKey) -> Result<Name, Error> {
        Ok(Name::new(&self.rule()?, key))
    }
}

/// Runs `work`, and puts the rule's name in its error.
async fn with_name<T>(
    name: Result<Name, Error>,
    work: impl AsyncFnOnce(Name) -> Result<T, Error>,
) -> Result<T, Error> {
    let name = name?;
    let rule = Arc::clone(&name.rule);
    work(name).await.map_err(in_rule(&rule))
}

fn in_rule(rule: &ActiveRule) -> impl Fn(Error) -> Error {
    |error| error.in_rule(&rule.name)
}

/// `plan` is `None` if it is unlimited.
async fn usage_of(
    rule: &ActiveRule,
    check: Check,
    plan: Option<CheckedPlan>,
) -> Result<Usage, Error> {
    rule.bans_loaded().await;
    let banned_for = rule.blocks.banned_for(check.key);
    let Some(plan) = plan else { return Ok(Usage::unlimited().banned_for(banned_for)) };
    let check = Check { plan, ..check };
    let Status { wait, level, .. } = match plan.numbers.capacity {
        0 => Status::refused(Reason::NeverFits, FOREVER),
        _ => rule.store.look_up(&check).await?.banned_for(banned_for),
    };
    let is_unlimited = !rule.limit.has_quota && wait == 0;
    Ok(if is_unlimited { Usage::unlimited() } else { Usage::new(plan.numbers, level, wait) })
}
