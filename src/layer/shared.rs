//! What all clones of a layer share: the policy in force and its gates.

use std::sync::Arc;

use arc_swap::ArcSwap;

use crate::limiter::{Gate, Site};
use crate::policy::answer::{Rewrite, Style, StyleSource};
use crate::{Error, Limiter, Policy};

pub(crate) struct Shared {
    pub site: Arc<Site>,
    pub(super) active: ArcSwap<Active>,
    pub(super) always_tickets: bool,
}

/// A request keeps the one it arrived under.
pub(super) struct Active {
    pub policy: Policy,
    pub gates: Vec<Arc<Gate>>,
    pub style: Style,
}

impl Shared {
    pub(crate) fn new(
        site: Arc<Site>,
        policy: Policy,
        rewrite: Option<Rewrite>,
        always_tickets: bool,
    ) -> Self {
        let active = Active::install(&site, &policy, rewrite, ArcSwap::from_pointee);
        Self { site, active, always_tickets }
    }

    /// Takes a failure to read the policy too, so that all failed reloads are logged and counted alike.
    pub(crate) fn reload(&self, policy: Result<Policy, Error>) -> Result<(), Error> {
        let checked =
            policy.and_then(|policy| self.site.store().check(policy.settings()).map(|()| policy));
        let policy = checked.inspect_err(|error| self.site.reload_failed(error))?;
        let rewrite = self.active.load().style.rewrite.clone();
        Active::install(&self.site, &policy, rewrite, |active| self.active.store(Arc::new(active)));
        tracing::info!(rules = policy.0.rules.len(), "a new policy is in force");
        Ok(())
    }

    pub(super) fn limiter(self: &Arc<Self>, rule: &str) -> Result<Limiter, Error> {
        let Some(gate) = self.site.gate(rule) else {
            let names: Vec<_> =
                self.active.load().policy.settings().map(|rule| rule.name).collect();
            return Err(Error::new(format!(
                "the policy has no rule {rule:?}, expected one of {names:?}"
            )));
        };
        let shared = Arc::clone(self);
        let style = StyleSource(Box::new(move || shared.active.load().style.clone()));
        Ok(Limiter::of_layer(Arc::clone(&self.site), gate.settings.name, Arc::new(style)))
    }
}

impl Active {
    fn install<R>(
        site: &Site,
        policy: &Policy,
        rewrite: Option<Rewrite>,
        publish: impl FnOnce(Self) -> R,
    ) -> R {
        let style = Style { headers: policy.0.headers, rewrite };
        site.install(policy.settings(), policy.0.client_ip.ipv6_prefix, |gates| {
            publish(Self { policy: policy.clone(), gates, style })
        })
    }
}
