use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use http::Extensions;

use crate::engine::{ActiveRule, Charge, Grant, OpenCharges, Usage, settle_all};

/// A handler's link to the limits that its request passed. It works for as long as a clone lives.
///
/// It is in the request's extensions (`Extension<Ticket>` in axum) on the routes of rules that
/// [`settle`](crate::Rule::settle), and on all routes with [`tickets`](crate::Builder::tickets).
/// Under several layers it reaches the rules of all that issued one.
#[derive(Clone)]
pub struct Ticket {
    /// One for each layer, innermost last.
    layers: Vec<Arc<OpenCharges>>,
    client_ip: Option<IpAddr>,
}

impl Ticket {
    /// Puts a ticket into a request's extensions, or adds to the one that an outer layer put there.
    pub(super) fn issue(grant: &mut Grant, ip: Option<IpAddr>, extensions: &mut Extensions) {
        let ticket = extensions.get_or_insert_with(|| Self { layers: Vec::new(), client_ip: None });
        ticket.layers.extend(grant.share());
        ticket.client_ip = ticket.client_ip.or(ip);
    }

    /// Replaces the estimate that `rule` charged by the true cost. An excess becomes debt, and a
    /// surplus goes back at once.
    ///
    /// Until then the estimate is [held](Usage::held). If nobody settles, a response of 400 or above is
    /// refunded. Any other estimate becomes final once the response has ended and no ticket is left.
    ///
    /// Returns `false`, and does nothing, if that rule has neither `settle` nor `count_statuses`, did
    /// not apply to this request, or has been settled.
    pub fn settle(&self, rule: &str, cost: u64) -> bool {
        let is_chosen = |active: &ActiveRule| active.has_holds && active.name == *rule;
        self.layers.iter().rev().any(|open| settle_all(&mut open.charges(), is_chosen, cost))
    }

    /// How the key stood under `rule` when this request was admitted, with the true cost in place of
    /// the estimate once that is settled. `None` if the rule did not apply, as under an unlimited plan.
    pub fn usage(&self, rule: &str) -> Option<Usage> {
        let usage = |charge: &Charge| charge.usage().filter(|_| charge.rule.name == *rule);
        self.layers.iter().rev().find_map(|open| open.charges().iter().find_map(usage))
    }

    /// The client's address as the policy finds it, behind trusted proxies too.
    pub fn client_ip(&self) -> Option<IpAddr> {
        self.client_ip
    }

    /// Keeps the request's concurrency slots past the end of its response, until the result is
    /// dropped: for a WebSocket, or work that goes on in the background. Call it before responding.
    ///
    /// An adaptive limit times the call until then too. So a stream that opens with a preamble can keep
    /// this until its first real output. An upgraded connection never keeps an adaptive slot.
    #[must_use = "the slots are kept only while this is"]
    pub fn keep_slots(&self) -> KeptSlots {
        KeptSlots { grants: self.layers.iter().map(OpenCharges::another_grant).collect() }
    }
}

/// Holds a request's concurrency slots. See [`Ticket::keep_slots`].
pub struct KeptSlots {
    grants: Vec<Grant>,
}

impl Drop for KeptSlots {
    fn drop(&mut self) {
        for open in self.grants.iter().filter_map(Grant::open_charges) {
            if open.timer.as_ref().is_some_and(|timer| timer.remove_keeper()) {
                open.release_adaptive_slots();
            }
        }
    }
}

opaque_debug!(KeptSlots);

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").field("client_ip", &self.client_ip).finish_non_exhaustive()
    }
}
