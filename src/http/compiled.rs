//! Which rules apply to a request, and what it checks of each.

use std::borrow::Cow;
use std::sync::Arc;

use http::StatusCode;
use smallvec::SmallVec;

use super::extract::Missing;
use super::{grpc, path};
use crate::config::key::OnMissingKey;
use crate::config::policy::Policy;
use crate::config::request::{Found, RequestHead, RequestView};
use crate::config::route::Route;
use crate::config::rule_check::CheckedRule;
use crate::engine::acquisition::{Acquisition, USUAL_GATES};
use crate::engine::rule::ActiveRule;
use crate::store::check::{Check, Reason};
use crate::store::memory::counts::WordDecision;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Target {
    Exempt,
    Rule { rule: usize, route: usize },
    Except { rule: usize },
}

/// A rule that covers the request's route.
#[derive(Clone, Copy)]
struct Covering {
    rule: usize,
    route: Found<usize>,
    is_let_off: bool,
}

impl Policy {
    /// Lines up the request's gates, which stand in the order of the rules. Says whether the handler
    /// expects a ticket, as it may even when the request is exempt.
    #[inline]
    pub(crate) fn resolve<'g>(
        &self,
        request: &RequestView<'_>,
        gates: &'g [Arc<ActiveRule>],
        acquisition: &mut Acquisition<'g, USUAL_GATES>,
    ) -> bool {
        let client_ip = &self.0.client_ip;
        let is_exempt = !client_ip.exempt.is_empty() && client_ip.exempts(request.client());
        let mut wants_ticket = false;
        self.for_each_covering(request, |covering| {
            let rule = &self.0.rules[covering.rule];
            wants_ticket |= rule.wants_ticket;
            if !is_exempt && !covering.is_let_off {
                rule.resolve(
                    request,
                    covering.route.and_then(|route| Found::One(&rule.routes[route])),
                    &gates[covering.rule],
                    acquisition,
                );
            }
        });
        wants_ticket
    }

    /// Passes a request by the [short way](ActiveRule::plain), if the policy and the key allow.
    #[inline(always)]
    pub(crate) fn pass_plainly<'g>(
        &self,
        head: &RequestHead<'_>,
        gates: &'g [Arc<ActiveRule>],
    ) -> Option<WordDecision<'g>> {
        let (rule, gate) = self.0.rules.first().zip(gates.first()).filter(|_| self.0.is_plain)?;
        let plain = gate.plain(rule.cost.of(head, rule.default_cost))?;
        let request = RequestView::new(head, self);
        let key = rule.key.identify(&request, Found::None, || plain.key_writer()).ok()?;
        plain.take(key).filter(|decision| decision.wait == 0)
    }

    /// Whether a response with this status keeps its charge at `gate`.
    pub(crate) fn counts_status(&self, gate: &ActiveRule, status: StatusCode) -> bool {
        let counted = self.0.rules[gate.index].count_statuses.as_ref();
        counted.is_none_or(|counted| counted.contains(&status.as_u16()))
    }

    /// The request's key at `gate`, for people to read.
    pub(crate) fn label(&self, request: &RequestView<'_>, gate: &ActiveRule) -> String {
        let rule = &self.0.rules[gate.index];
        let mut route = Found::None;
        self.for_each_covering(request, |covering| {
            if covering.rule == gate.index {
                route = covering.route.and_then(|route| Found::One(&rule.routes[route]));
            }
        });
        gate.label(|writer| {
            let empty = writer.fork();
            if rule.key.write(request, route, writer).is_err() {
                *writer = empty;
                writer.missing();
            }
        })
    }

    #[inline]
    fn for_each_covering(&self, request: &RequestView<'_>, visit: impl FnMut(Covering)) {
        let everywhere = self.0.everywhere.iter().map(|rule| Covering {
            rule: *rule,
            route: Found::None,
            is_let_off: false,
        });
        if self.0.routes.is_empty() {
            return everywhere.for_each(visit);
        }
        let mut covering: SmallVec<[Covering; 8]> = everywhere.collect();
        let mut let_off = SmallVec::<[Target; 4]>::new();
        self.0.routes.find(request.head.method, request.path(), |target, is_exact| match target {
            Target::Rule { rule, route } => {
                covering.push(Covering { rule, route: Found::One(route), is_let_off: false })
            }
            _ if is_exact => let_off.push(target),
            _ => {}
        });
        covering.sort_unstable_by_key(|covering| (covering.rule, covering.route));
        covering.dedup_by(|later, first| {
            // Two readings that match two routes would let the client choose which it counts under.
            if later.rule == first.rule
                && later.route != first.route
                && !path::is_plain(request.path())
            {
                first.route = Found::Several;
            }
            later.rule == first.rule
        });
        let is_let_off =
            |rule| let_off.contains(&Target::Exempt) || let_off.contains(&Target::Except { rule });
        covering
            .iter()
            .map(|covering| Covering { is_let_off: is_let_off(covering.rule), ..*covering })
            .for_each(visit);
    }
}

impl CheckedRule {
    #[inline]
    fn resolve<'g>(
        &self,
        request: &RequestView<'_>,
        route: Found<&Route>,
        gate: &'g Arc<ActiveRule>,
        acquisition: &mut Acquisition<'g, USUAL_GATES>,
    ) {
        let head = request.head;
        if self.when.as_ref().is_some_and(|condition| !condition.0(head)) {
            return;
        }
        let plan = self.plan.as_ref().and_then(|source| source.of(head));
        let Some(plan) = self.settings.numbers_for(plan.as_ref()) else { return };
        let max_wait = self.settings.max_wait.map_or(0, |max_wait| {
            grpc::timeout(head.headers).map_or(max_wait, |timeout| timeout.min(max_wait))
        });
        let cost = self.cost.of(head, self.default_cost);
        let check = |key| Check { key, cost, plan, max_wait };
        let missing = match self.key.identify(request, route, || gate.key_writer()) {
            Ok(key) => return acquisition.push(Cow::Borrowed(gate), check(key)),
            Err(missing) => missing,
        };
        let mut shared = gate.key_writer();
        shared.missing();
        let check = check(shared.finish());
        match self.without_key(missing) {
            Ok(OnMissingKey::Skip) => {}
            Ok(_) => acquisition.push(Cow::Borrowed(gate), check),
            Err(reason) => acquisition.push_refused(Cow::Borrowed(gate), check, reason),
        }
    }

    #[cold]
    fn without_key(&self, missing: Missing) -> Result<OnMissingKey, Reason> {
        let rule = self.settings.name;
        match (missing, self.on_missing_key) {
            (Missing::GivenTwice, _) => Ok(OnMissingKey::Share),
            (_, Some(OnMissingKey::Reject)) => Err(Reason::MissingKey),
            (_, Some(action)) => Ok(action),
            (Missing::PeerAddress, None) => {
                if self.missing_peer_warning.is_first() {
                    tracing::error!(rule, "{}", Reason::MissingPeerAddress);
                }
                Err(Reason::MissingPeerAddress)
            }
            (Missing::Absent, None) => {
                if self.missing_key_warning.is_first() {
                    tracing::warn!(rule, key = ?self.key, "requests without the key share one bucket: `on_missing_key` chooses otherwise");
                }
                Ok(OnMissingKey::Share)
            }
        }
    }
}
