//! A policy made ready for requests: it finds the rules that apply to one, and writes its quota headers.

use std::sync::Arc;

use http::{HeaderMap, Request};
use smallvec::SmallVec;

use super::client_ip::ClientResolver;
use super::extract::KeyReader;
use super::headers::{PlanHeadersRef, QuotaHeaders, UsageHook};
use super::matcher::{Matches, RuleMatcher};
use super::refusal::{RefusalStyle, Rewrite};
use super::request::RequestView;
use super::resolve::{BorrowedAcquisition, KeyCache, add_rule};
use crate::algorithm::{Level, Numbers};
use crate::config::{Found, Headers, Policy};
use crate::engine::{ActiveRule, Charge, Engine, Needs, OpenCharges, RuleRef, tightest};
use crate::time::scale_up;

/// The settings of a [`Builder`](crate::Builder) that concern only HTTP.
#[derive(Default)]
pub(crate) struct HttpOptions {
    pub rewrite: Option<Rewrite>,
    pub usage_hook: Option<UsageHook>,
    pub tickets: bool,
}

/// A policy with its installed rules and route matcher. A request keeps the one that it arrived under.
pub(crate) struct CompiledPolicy {
    pub policy: Policy,
    pub engine: Arc<Engine>,
    pub style: RefusalStyle,
    /// What every request needs, whatever its rules.
    needs: Needs,
    /// In the order that requests pass them.
    rules: Vec<Arc<ActiveRule>>,
    /// The constant part of the quota headers, by rule index and then by the plan's `table_index`.
    plan_headers: Vec<Vec<PlanHeadersRef>>,
    matcher: RuleMatcher,
    clients: ClientResolver,
}

impl CompiledPolicy {
    /// `rules` are the policy's, as `engine` has installed them.
    pub(super) fn new(
        policy: &Policy,
        engine: &Arc<Engine>,
        rules: Vec<Arc<ActiveRule>>,
        HttpOptions { rewrite, usage_hook, tickets }: &HttpOptions,
    ) -> Self {
        let (rewrite, usage_hook) = (rewrite.clone(), usage_hook.clone());
        let all_charges = *tickets || usage_hook.is_some();
        let may_sleep = rules.iter().any(|rule| rule.max_wait.is_some());
        let fields = |rule: &Arc<ActiveRule>| {
            // A manual rule answers no requests.
            let limits = rule.plans.limits.iter().filter(|_| !rule.is_manual());
            let headers = |rate| PlanHeadersRef::new(&rule.name, rate, rule.counts_bytes).intern();
            limits.map(|limit| headers(limit.rate())).collect()
        };
        Self {
            policy: policy.clone(),
            engine: Arc::clone(engine),
            style: RefusalStyle { headers: policy.0.headers, usage_hook, rewrite },
            needs: Needs {
                all_charges,
                ticket: *tickets,
                no_waiting_room: false,
                may_sleep,
                refuses_long_bans: true,
            },
            plan_headers: rules.iter().map(fields).collect(),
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
        let mut keys = KeyCache::new();
        into.needs = self.needs;
        for matched in self.matcher.find(request, &mut Matches::new()) {
            let rule = &self.rules[matched.rule as usize];
            // A handler may expect its ticket even when the request is exempt.
            into.needs.ticket |= rule.is_settled_by_caller;
            into.needs.all_charges |= rule.has_holds;
            if !is_exempt && !matched.is_exempt {
                add_rule(into, rule, &KeyReader::new(request, rule, matched.route), &mut keys);
            }
        }
    }

    /// The headers for the response to an admitted request.
    #[inline]
    pub(super) fn quota_headers(&self, charges: &[Charge<impl RuleRef>]) -> Option<QuotaHeaders> {
        let kind = self.style.headers;
        let charge = if kind == Headers::None { None } else { tightest(charges) }?;
        let (rule, Numbers { count, period, .. }) = (charge.rule(), charge.check.plan.numbers);
        let Level { remaining, grows_in, .. } = charge.status.level;
        let plan = match charge.check.plan.table_index.map(usize::from) {
            Some(plan) => self.plan_headers[rule.index][plan].clone(),
            None => PlanHeadersRef::new(&rule.name, (count, period), rule.counts_bytes),
        };
        // A bucket reports the time in which it earns what remains.
        let time_to_earn = || scale_up(remaining.max(1), period, count);
        let reset = if rule.limit.refills { time_to_earn() } else { grows_in };
        Some(QuotaHeaders { kind, plan, remaining, reset })
    }

    /// Writes the quota headers and runs the usage hook, for a request with [`Needs::all_charges`].
    pub(super) fn write_usage(&self, open: &OpenCharges, headers: &mut HeaderMap) {
        let charges = open.charges();
        if let Some(quota) = self.quota_headers(&charges) {
            quota.append_to(headers);
        }
        if self.style.usage_hook.is_some() {
            // The app's code must not run under a lock that a ticket takes.
            let copy: SmallVec<[Charge; 4]> = charges.iter().cloned().collect();
            drop(charges);
            let usages = copy.iter().filter_map(|it| Some((it.rule.name.as_str(), it.usage()?)));
            self.style.run_usage_hook(usages, headers);
        }
    }

    /// The request's key under `rule`, for people to read.
    #[cold]
    pub(super) fn label(&self, request: &RequestView<'_>, rule: &ActiveRule) -> String {
        let mut matches = Matches::new();
        let mut matches = self.matcher.find(request, &mut matches).iter();
        let own = matches.find(|matched| matched.rule as usize == rule.index);
        let reader = KeyReader::new(request, rule, own.map_or(Found::None, |own| own.route));
        rule.label(|writer| {
            let empty = writer.fork();
            if reader.write(&rule.key, writer).is_err() {
                *writer = empty;
                reader.write_missing(&rule.key, writer);
            }
        })
    }
}
