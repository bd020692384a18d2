//! A rule in plain words.

use crate::algorithm::checked::Params;
use crate::algorithm::slots::Slots;
use crate::algorithm::window::Shape;
use crate::algorithm::{AdaptiveSlots, BlockSchedule};
use crate::config::OnStoreError;
use crate::config::checked_rule::CheckedRule;
use crate::config::key::{Key, KeyKind, OnMissingKey};
use crate::config::rule_check::MAX_WAITERS_PER_KEY;
use crate::config::toml::draft::Draft;
use crate::config::units::Span;
use crate::time::{DAY, FOREVER, YEAR};

pub(super) fn rule(rule: &CheckedRule, draft: &Draft<'_>) -> String {
    let joined = |setting, joint| {
        Some(draft.written(&rule.name, setting).join(joint)).filter(|text| !text.is_empty())
    };
    let written = |setting| joined(setting, "");
    let mut sentences =
        vec![format!("{} {}{}", limit(rule), who(&rule.key), routes(rule)), waiting(rule)];
    sentences.extend(
        rule.fair_by.as_ref().map(|tenant| format!("Each {} gets a fair share", noun(tenant))),
    );
    if rule.prefixes.ipv4 < 32 && rule.key.has_address() {
        sentences.push(format!("An IPv4 /{} counts as one client", rule.prefixes.ipv4));
    }
    sentences.extend(written("anchor").map(|anchor| format!("Windows are counted from {anchor}")));
    sentences
        .extend(joined("host", " or ").map(|hosts| format!("It applies only to the host {hosts}")));
    sentences.extend(
        joined("when", " holds and ")
            .map(|condition| format!("It applies only when {condition} holds")),
    );
    sentences.extend(
        joined("unless", " or ")
            .map(|condition| format!("It does not apply when {condition} holds")),
    );
    sentences.extend(rule.block_for.as_ref().map(blocking));
    sentences.extend(match (rule.cost.fixed(), written("cost")) {
        (None, Some(source)) => {
            Some(format!("The cost comes from {source}, or else is {}", rule.default_cost))
        }
        (cost, _) => {
            cost.filter(|cost| *cost != 1).map(|cost| format!("Each request costs {cost}"))
        }
    });
    sentences.extend(
        (rule.max_cost != u64::MAX).then(|| format!("A cost above {} never fits", rule.max_cost)),
    );
    sentences.extend(
        rule.is_settled_by_caller
            .then(|| "The cost is held until the handler settles the true one".to_owned()),
    );
    sentences.extend(rule.count_statuses.as_ref().map(|counted| {
        let is_whole_class = |status: u16| {
            counted.range(status / 100 * 100..status / 100 * 100 + 100).count() == 100
        };
        let mut names: Vec<_> = counted
            .iter()
            .map(|status| {
                if is_whole_class(*status) {
                    format!("{}xx", status / 100)
                } else {
                    status.to_string()
                }
            })
            .collect();
        names.dedup();
        format!("Only responses with status {} count", names.join(" or "))
    }));
    sentences.extend(written("plan").map(|source| format!("The plan comes from {source}")));
    for (name, limit) in rule.plans.names.iter().zip(&rule.plans.limits[1..]) {
        let plan = rule.plans.named(name.as_bytes()).copied().flatten();
        if let (Some(share), Some(_)) = (plan, &rule.fair_by) {
            sentences.push(format!(
                "Plan {name} has weight {} and priority {}",
                share.weight, share.priority
            ));
            continue;
        }
        sentences.push(match (plan.map(|plan| plan.numbers), rule.limit_as_written.rate()) {
            (None, _) => format!("Plan {name} is unlimited"),
            (Some(plan), Some(rate)) => {
                let is_own = plan.anchor != rule.limit.anchor;
                let anchor = if is_own { ", from its own anchor" } else { "" };
                let rate = rate.with_count(plan.count, plan.period);
                let burst = match limit.params {
                    Params::Bucket(bucket)
                        if !bucket.is_leaky() && bucket.burst != plan.count.max(1) =>
                    {
                        format!(" with a burst of {}", bucket.burst)
                    }
                    _ => String::new(),
                };
                format!("Plan {name} gets {rate}{burst}{anchor}")
            }
            (Some(plan), None) => format!("Plan {name} gets {} at once", plan.count),
        });
    }
    sentences.extend(
        (rule.prefetch > 0)
            .then(|| format!("Each instance takes up to {} tokens ahead", rule.prefetch)),
    );
    sentences.extend(
        (rule.shards > 1).then(|| format!("Each key is split into {} shards", rule.shards)),
    );
    let remarks = [
        (
            rule.on_missing_key == Some(OnMissingKey::Skip),
            "Requests without the key are not limited",
        ),
        (rule.on_missing_key == Some(OnMissingKey::Reject), "Requests without the key get a 400"),
        (rule.local && rule.limit.has_quota, "Each instance counts by itself"),
        (rule.needs_chosen_store(), "Its period is over a day, so the app must choose a store"),
        (rule.on_store_error == OnStoreError::Allow, "While the store is down, everything passes"),
        (
            rule.on_store_error == OnStoreError::Deny,
            "While the store is down, everything gets a 503",
        ),
        (rule.show_key, "Events and listings show its keys as they are"),
        (rule.shadow, "It is a shadow rule: it only reports what it would do"),
    ];
    sentences.extend(
        remarks.into_iter().filter(|(applies, _)| *applies).map(|(_, remark)| remark.to_owned()),
    );
    sentences.join(". ") + "."
}

fn blocking(schedule: &BlockSchedule) -> String {
    let times: Vec<_> = schedule.times.iter().map(|time| Span(*time).to_string()).collect();
    let mut sentence = format!("A refusal blocks the key for {}", times.join(", then "));
    if times.len() > 1 {
        sentence += &format!(", starting again after {} without a block", Span(schedule.memory));
    }
    sentence
}

fn limit(rule: &CheckedRule) -> String {
    let rate = rule.limit_as_written.rate().map(|rate| rate.to_string()).unwrap_or_default();
    let own = rule.limit;
    match own.params {
        _ if own.capacity == 0 => "Nothing is allowed".to_owned(),
        Params::Bucket(bucket) if bucket.is_leaky() => {
            format!("A leaky bucket paces requests evenly at {rate}")
        }
        Params::Bucket(bucket) => {
            let paying = if bucket.pay_later { " that pays later" } else { "" };
            let starting = if bucket.initial < bucket.burst {
                format!(", starting with {},", bucket.initial)
            } else {
                String::new()
            };
            format!(
                "A token bucket{paying} allows {rate} with a burst of {}{starting}",
                bucket.burst
            )
        }
        Params::WarmUp(warm_up) => {
            format!("A token bucket warms up to {rate} over {}", Span(warm_up.warm_up))
        }
        Params::Window(window) => match window.shape {
            Shape::FromFirstRequest => {
                format!("A fixed window, opened by the first request, allows {rate}")
            }
            _ if window.anchor.is_some() => format!("A fixed window allows {rate}"),
            Shape::Aligned | Shape::Months(_) => {
                let start = match window.shape {
                    Shape::Months(1) => "",
                    Shape::Months(months) if 12 % months == 0 => " from 1 January",
                    Shape::Months(_) => " from 1 January 1970",
                    _ if window.period.is_multiple_of(YEAR) => " from 1 January",
                    _ if window.period.is_multiple_of(7 * DAY) => " from Monday",
                    _ => "",
                };
                format!("A fixed window, aligned to UTC{start}, allows {rate}")
            }
            Shape::Cells(cells) => format!("A sliding window of {cells} cells allows {rate}"),
            Shape::Log => format!("A sliding log allows {rate}"),
        },
        Params::Slots(Slots { count: slots }) => {
            format!("At most {slots} requests are in progress at once")
        }
        Params::AdaptiveSlots(AdaptiveSlots { initial: Some(initial), min, max }) => format!(
            "An adaptive limit, starting at {initial}, keeps {min} to {max} requests in progress at once"
        ),
        Params::AdaptiveSlots(AdaptiveSlots { initial: None, min, max }) => format!(
            "An adaptive limit admits up to {max} requests at once, and as few as {min} while the service is overloaded"
        ),
        Params::Shedding(ramp) => {
            let gauge = rule.limit_as_written.gauge().map(|gauge| gauge.name()).unwrap_or_default();
            format!(
                "As the gauge {gauge} rises from {} to {}, the share admitted falls from all to none",
                ramp.from, ramp.to
            )
        }
        Params::CircuitBreaker(limits) => {
            let percent = (limits.failure_share * 100.0).round();
            format!(
                "A breaker opens for {} once {percent}% of at least {} recent calls have failed",
                Span(limits.open_for),
                limits.min_calls
            )
        }
    }
}

fn who(key: &Key) -> String {
    match key.0 {
        KeyKind::Global => "for all clients together".to_owned(),
        _ => format!("for each {}", noun(key)),
    }
}

fn noun(key: &Key) -> String {
    let list = |keys: &[Key], joint| keys.iter().map(noun).collect::<Vec<_>>().join(joint);
    match &key.0 {
        KeyKind::Global => "everyone".to_owned(),
        KeyKind::Ip => "client address".to_owned(),
        KeyKind::Route => "route".to_owned(),
        KeyKind::Host => "host".to_owned(),
        KeyKind::Bearer => "bearer token".to_owned(),
        KeyKind::Manual => "key that a handler gives it".to_owned(),
        KeyKind::Header(name) => format!("value of the header {name}"),
        KeyKind::Cookie(name) => format!("value of the cookie {name}"),
        KeyKind::Query(name) | KeyKind::Param(name) => format!("value of the parameter {name}"),
        KeyKind::Custom { name, .. } => format!("{name} (registered in code)"),
        KeyKind::All(parts) => list(parts, " and "),
        KeyKind::First(alternatives) => list(alternatives, ", or else "),
    }
}

fn routes(rule: &CheckedRule) -> String {
    let lists = [(", on ", &rule.routes), (", except on ", &rule.except)]
        .into_iter()
        .filter(|(_, routes)| !routes.is_empty());
    lists
        .map(|(lead, routes)| {
            lead.to_owned()
                + &routes.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ")
        })
        .collect()
}

fn waiting(rule: &CheckedRule) -> String {
    let Some(max_wait) = rule.max_wait else {
        return "The rest is refused at once".to_owned();
    };
    let time =
        if max_wait == FOREVER { String::new() } else { format!(" up to {}", Span(max_wait)) };
    let queue = Some(rule.max_queue).filter(|queue| *queue != MAX_WAITERS_PER_KEY);
    format!(
        "The rest may wait{time}{}",
        queue.map(|queue| format!(" in a queue of {queue}")).unwrap_or_default()
    )
}
