//! Which rules apply to a request, and what it asks of each.

use std::borrow::Cow;
use std::sync::Arc;

use http::StatusCode;
use smallvec::SmallVec;

use super::identify::Missing;
use super::request::Found;
use super::route::Route;
use super::{CheckedRule, OnMissingKey, Policy, RequestHead, Subject, grpc, path};
use crate::limiter::{Gate, Passage, USUAL_GATES};
use crate::store::{Ask, Reason, WordDecision};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Target {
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
    pub(crate) fn line_up<'g>(
        &self,
        request: &Subject<'_>,
        gates: &'g [Arc<Gate>],
        passage: &mut Passage<'g, USUAL_GATES>,
    ) -> bool {
        let client_ip = &self.0.client_ip;
        let is_exempt = !client_ip.exempt.is_empty() && client_ip.exempts(request.client());
        let mut wants_ticket = false;
        self.for_each_covering(request, |covering| {
            let rule = &self.0.rules[covering.rule];
            wants_ticket |= rule.wants_ticket;
            if !is_exempt && !covering.is_let_off {
                rule.line_up(
                    request,
                    covering.route.and_then(|route| Found::One(&rule.routes[route])),
                    &gates[covering.rule],
                    passage,
                );
            }
        });
        wants_ticket
    }

    /// Passes a request by the [short way](Gate::plain), if the policy and the key allow.
    #[inline(always)]
    pub(crate) fn pass_plainly<'g>(
        &self,
        head: &RequestHead<'_>,
        gates: &'g [Arc<Gate>],
    ) -> Option<WordDecision<'g>> {
        let (rule, gate) = self.0.rules.first().zip(gates.first()).filter(|_| self.0.is_plain)?;
        let plain = gate.plain(rule.cost.of(head, rule.default_cost))?;
        let request = Subject::new(head, self);
        let key = rule.key.identify(&request, Found::None, || plain.key_writer()).ok()?;
        plain.take(key).filter(|decision| decision.wait == 0)
    }

    /// Whether a response with this status keeps its charge at `gate`.
    pub(crate) fn counts_status(&self, gate: &Gate, status: StatusCode) -> bool {
        let counted = self.0.rules[gate.index].count_statuses.as_ref();
        counted.is_none_or(|counted| counted.contains(&status.as_u16()))
    }

    /// The request's key at `gate`, for people to read.
    pub(crate) fn label(&self, request: &Subject<'_>, gate: &Gate) -> String {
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
    fn for_each_covering(&self, request: &Subject<'_>, visit: impl FnMut(Covering)) {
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
    fn line_up<'g>(
        &self,
        request: &Subject<'_>,
        route: Found<&Route>,
        gate: &'g Arc<Gate>,
        passage: &mut Passage<'g, USUAL_GATES>,
    ) {
        let head = request.head;
        if self.when.as_ref().is_some_and(|condition| !condition.0(head)) {
            return;
        }
        let plan = self.plan.as_ref().and_then(|source| source.of(head));
        let Some(plan) = self.settings.numbers_for(plan.as_ref()) else { return };
        let patience = self.settings.max_wait.map_or(0, |max_wait| {
            grpc::timeout(head.headers).map_or(max_wait, |timeout| timeout.min(max_wait))
        });
        let cost = self.cost.of(head, self.default_cost);
        let ask = |key| Ask { key, cost, plan, patience };
        let missing = match self.key.identify(request, route, || gate.key_writer()) {
            Ok(key) => return passage.push(Cow::Borrowed(gate), ask(key)),
            Err(missing) => missing,
        };
        let mut shared = gate.key_writer();
        shared.missing();
        let ask = ask(shared.finish());
        match self.without_key(missing) {
            Ok(OnMissingKey::Skip) => {}
            Ok(_) => passage.push(Cow::Borrowed(gate), ask),
            Err(reason) => passage.push_refused(Cow::Borrowed(gate), ask, reason),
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
