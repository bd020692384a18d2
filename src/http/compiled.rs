//! A policy made ready for requests: it finds the rules that apply to one, and what to ask of each.

use std::collections::HashMap;
use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Request};
use smallvec::SmallVec;

use super::client_ip::ClientResolver;
use super::extract::{KeyReader, Missing};
use super::grpc;
use super::headers::{QuotaHeaders, UsageHook, policy_field};
use super::matcher::RuleMatcher;
use super::refusal::{RefusalStyle, Rewrite};
use super::request::RequestView;
use crate::config::host::Host;
use crate::config::{CheckedRule, Found, Headers, Key, KeyId, OnMissingKey, Policy};
use crate::engine::{
    Acquisition, ActiveRule, Charge, Engine, OpenCharges, RuleRef, UsageReadAt, tightest,
};
use crate::reason::Reason;
use crate::store::Check;
use crate::sync::Once;
use crate::time::FOREVER;

/// The settings of a [`Builder`](crate::Builder) that concern only HTTP.
#[derive(Default)]
pub(crate) struct HttpOptions {
    pub rewrite: Option<Rewrite>,
    pub usage_hook: Option<UsageHook>,
    pub tickets: bool,
}

/// A request keeps the policy that it arrived under.
pub(crate) struct CompiledPolicy {
    pub policy: Policy,
    pub engine: Arc<Engine>,
    pub style: RefusalStyle,
    /// The least that every request needs.
    usage_read_at: UsageReadAt,
    /// In the order that requests pass them.
    rules: Vec<CompiledRule>,
    matcher: RuleMatcher,
    clients: ClientResolver,
}

struct CompiledRule {
    config: Arc<CheckedRule>,
    active: Arc<ActiveRule>,
    /// The same for all rules that find the same key in any request. `None` if there is no other.
    key_source: Option<usize>,
    /// The `RateLimit-Policy` of each listed plan.
    policy_fields: Vec<HeaderValue>,
    /// Whether it has hosts or conditions.
    is_conditional: bool,
    usage_read_at: UsageReadAt,
    key_warning: Once,
    peer_warning: Once,
    tenant_warning: Once,
}

type BorrowedAcquisition<'a> = Acquisition<&'a Arc<ActiveRule>>;

/// The keys that one request has been found to have, by their [`CompiledRule::key_source`].
type KnownKeys = SmallVec<[(usize, Result<KeyId, Missing>); 4]>;

impl CompiledPolicy {
    /// `active` are the policy's rules as `engine` has installed them.
    pub(super) fn new(
        policy: &Policy,
        engine: &Arc<Engine>,
        active: Vec<Arc<ActiveRule>>,
        options: &HttpOptions,
    ) -> Self {
        let mut rules = Vec::<CompiledRule>::new();
        let mut first_with_key = HashMap::new();
        for (config, active) in policy.0.rules.iter().zip(active) {
            let mut rule = CompiledRule::new(Arc::clone(config), active);
            if let Some(identity) = config.key.identity() {
                // Redis knows a key by another number than memory does.
                let source = (identity, rule.active.store.is_remote());
                let first = *first_with_key.entry(source).or_insert(rules.len());
                if let Some(earlier) = rules.get_mut(first) {
                    (earlier.key_source, rule.key_source) = (Some(first), Some(first));
                }
            }
            rules.push(rule);
        }
        let HttpOptions { rewrite, usage_hook, tickets } = options;
        Self {
            policy: policy.clone(),
            engine: Arc::clone(engine),
            style: RefusalStyle {
                headers: policy.0.headers,
                usage_hook: usage_hook.clone(),
                rewrite: rewrite.clone(),
            },
            usage_read_at: UsageReadAt::needed(*tickets, usage_hook.is_some()),
            rules,
            matcher: RuleMatcher::new(policy),
            clients: ClientResolver::new(policy.0.client_ip.clone()),
        }
    }

    pub(super) fn view<'a, B>(&'a self, request: &'a Request<B>) -> RequestView<'a> {
        RequestView::new(request.into(), &self.clients)
    }

    /// Adds the rules that apply to the request to an acquisition. Nothing is taken yet.
    pub(super) fn resolve<'a>(&'a self, request: &RequestView, into: &mut BorrowedAcquisition<'a>) {
        let is_exempt = self.clients.exempts(|| request.client());
        let mut keys = KnownKeys::new();
        into.usage_read_at = self.usage_read_at;
        self.matcher.for_each_match(request, |matched| {
            let rule = &self.rules[matched.rule];
            // A handler may expect its ticket even when the request is let off.
            into.usage_read_at = into.usage_read_at.max(rule.usage_read_at);
            if !is_exempt && !matched.is_let_off {
                rule.add_to(into, request, matched.route, &mut keys);
            }
        });
    }

    /// The headers for the response to an admitted request.
    #[inline]
    pub(super) fn quota_headers(&self, charges: &[Charge<impl RuleRef>]) -> Option<QuotaHeaders> {
        if self.style.headers == Headers::None {
            return None;
        }
        let charge = tightest(charges)?;
        let report = charge.quota_report();
        let policy = match charge.check.plan.listed_at {
            Some(plan) => self.rules[charge.rule().index].policy_fields[usize::from(plan)].clone(),
            None => policy_field(report.rule, report.count, report.period),
        };
        Some(QuotaHeaders::new(self.style.headers, &report, policy))
    }

    /// The same and the app's own headers, once the response is there.
    pub(super) fn write_usage(&self, open: &OpenCharges, headers: &mut HeaderMap) {
        let charges = open.charges();
        if let Some(mut quota) = self.quota_headers(&charges) {
            quota.append_to(headers);
        }
        if let Some(hook) = &self.style.usage_hook {
            // The app's code must not run under a lock that a ticket takes.
            let copy: SmallVec<[Charge; 4]> = charges.iter().cloned().collect();
            drop(charges);
            hook.run(copy.iter().filter_map(Charge::usage), headers);
        }
    }

    /// The request's key under `rule`, for people to read.
    pub(super) fn label(&self, request: &RequestView<'_>, rule: &ActiveRule) -> String {
        let mut route = Found::None;
        self.matcher.for_each_match(request, |matched| {
            if matched.rule == rule.index {
                route = matched.route;
            }
        });
        let compiled = &self.rules[rule.index];
        let (reader, key) = (compiled.key_reader(request, route), &compiled.config.key);
        rule.label(|writer| {
            let empty = writer.fork();
            if reader.write(key, writer).is_err() {
                *writer = empty;
                reader.write_missing(key, writer);
            }
        })
    }
}

impl CompiledRule {
    fn new(config: Arc<CheckedRule>, active: Arc<ActiveRule>) -> Self {
        let mut policy_fields = Vec::new();
        for limit in &config.plans.limits {
            let field = policy_field(config.name.as_bytes(), limit.count, limit.period);
            // The first clone of a header value allocates, so it is made here and not by a request.
            policy_fields.push(field.clone());
        }
        let (key_source, key_warning, peer_warning, tenant_warning) = Default::default();
        let usage_read_at = UsageReadAt::needed(config.is_settled_by_caller, config.has_holds);
        let is_conditional = !config.hosts.is_empty() || !config.conditions.is_empty();
        Self {
            config,
            active,
            key_source,
            policy_fields,
            is_conditional,
            usage_read_at,
            key_warning,
            peer_warning,
            tenant_warning,
        }
    }

    /// `route` is the index of the rule's route that matched.
    #[inline]
    fn add_to<'a>(
        &'a self,
        acquisition: &mut BorrowedAcquisition<'a>,
        request: &RequestView<'_>,
        route: Found<usize>,
        keys: &mut KnownKeys,
    ) {
        let (config, head) = (&*self.config, &request.head);
        if self.is_conditional && !self.applies_to(request) {
            return;
        }
        let Some(plan) = config.plan_of(head, &|cause| self.active.count_ignored_plan(cause))
        else {
            return;
        };
        let reader = self.key_reader(request, route);
        let tenant = config.fair_by.as_ref().map(|tenant| self.tenant(&reader, tenant) as u64);
        let (key, refusal) = match self.key(&reader, keys) {
            Ok(key) => (key, None),
            Err(missing) => match self.on_missing_key(missing) {
                Ok(OnMissingKey::Skip) => return,
                action => (self.missing_key(&reader, missing), action.err()),
            },
        };
        let max_wait = match config.max_wait {
            Some(max_wait) => max_wait.min(grpc::timeout(head.headers).unwrap_or(FOREVER)),
            None => 0,
        };
        let cost = config.cost.of(head, config.default_cost);
        acquisition.push(&self.active, Check { key, tenant, cost, plan, max_wait }, refusal);
    }

    /// Any of the hosts that a request names brings it under the rule.
    fn applies_to(&self, request: &RequestView<'_>) -> bool {
        let CheckedRule { hosts, conditions, .. } = &*self.config;
        let is_covered = |host: &Host| hosts.iter().any(|pattern| pattern.matches(host));
        (hosts.is_empty() || request.hosts().iter().any(is_covered))
            && conditions.iter().all(|(holds, wanted)| holds.0(&request.head) == *wanted)
    }

    #[inline]
    fn key(&self, reader: &KeyReader<'_>, known: &mut KnownKeys) -> Result<KeyId, Missing> {
        if let Some((_, key)) = known.iter().find(|(source, _)| Some(*source) == self.key_source) {
            return *key;
        }
        let mut writer = self.active.key_writer();
        let key = reader.write(&self.config.key, &mut writer).map(|()| writer.finish());
        if let Some(source) = self.key_source {
            known.push((source, key));
        }
        key
    }

    /// Requests without a tenant count as one.
    #[inline(never)]
    fn tenant(&self, reader: &KeyReader<'_>, tenant: &Key) -> KeyId {
        let mut writer = self.active.key_writer();
        if reader.write(tenant, &mut writer).is_ok() {
            return writer.finish();
        }
        if self.tenant_warning.is_first() {
            let rule = self.config.name.as_str();
            tracing::warn!(rule, fair_by = ?tenant, "requests without a tenant share as one");
        }
        0
    }

    fn key_reader<'a>(&'a self, request: &'a RequestView, route: Found<usize>) -> KeyReader<'a> {
        KeyReader { request, route: route.map(|index| &self.config.routes[index]) }
    }

    /// The key of the bucket for a request that lacks the rule's key.
    #[cold]
    fn missing_key(&self, reader: &KeyReader<'_>, missing: Missing) -> KeyId {
        let (key, mut writer) = (&self.config.key, self.active.key_writer());
        let warning = if reader.write_missing(key, &mut writer) {
            "requests whose route is unknown count as one route: list the rule's routes, or add the layer with `Router::layer`"
        } else {
            "requests without the key share one bucket: `on_missing_key` chooses otherwise"
        };
        let is_unforeseen = missing == Missing::Absent && self.config.on_missing_key.is_none();
        if is_unforeseen && self.key_warning.is_first() {
            tracing::warn!(rule = self.config.name.as_str(), ?key, "{warning}");
        }
        writer.finish()
    }

    /// What to do with a request that lacks the key, or why it is refused.
    #[cold]
    fn on_missing_key(&self, missing: Missing) -> Result<OnMissingKey, Reason> {
        let rule = self.config.name.as_str();
        match (missing, self.config.on_missing_key) {
            (Missing::GivenTwice, _) => Ok(OnMissingKey::Share),
            (_, Some(OnMissingKey::Reject)) => Err(Reason::MissingKey),
            (_, Some(action)) => Ok(action),
            (Missing::PeerAddress, None) => {
                if self.peer_warning.is_first() {
                    tracing::error!(rule, "{}", Reason::MissingPeerAddress);
                }
                Err(Reason::MissingPeerAddress)
            }
            (Missing::Absent, None) => Ok(OnMissingKey::Share),
        }
    }
}
