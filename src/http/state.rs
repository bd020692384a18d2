//! What all clones of a layer share: the policy in force and its gates.

use std::sync::Arc;

use arc_swap::ArcSwap;

use super::refusal::{Rewrite, Style, StyleSource};
use crate::config::policy::Policy;
use crate::engine::rule::ActiveRule;
use crate::engine::runtime::Engine;
use crate::error::Error;
use crate::limiter::handle::Limiter;

pub(crate) struct Shared {
    pub engine: Arc<Engine>,
    pub(crate) active: ArcSwap<CompiledPolicy>,
    pub(crate) always_tickets: bool,
}

/// A request keeps the one it arrived under.
pub(crate) struct CompiledPolicy {
    pub policy: Policy,
    pub gates: Vec<Arc<ActiveRule>>,
    pub style: Style,
}

impl Shared {
    pub(crate) fn new(
        engine: Arc<Engine>,
        policy: Policy,
        rewrite: Option<Rewrite>,
        always_tickets: bool,
    ) -> Self {
        let active = CompiledPolicy::install(&engine, &policy, rewrite, ArcSwap::from_pointee);
        Self { engine, active, always_tickets }
    }

    /// Takes a failure to read the policy too, so that all failed reloads are logged and counted alike.
    pub(crate) fn reload(&self, policy: Result<Policy, Error>) -> Result<(), Error> {
        let checked =
            policy.and_then(|policy| self.engine.store().check(policy.settings()).map(|()| policy));
        let policy = checked.inspect_err(|error| self.engine.reload_failed(error))?;
        let rewrite = self.active.load().style.rewrite.clone();
        CompiledPolicy::install(&self.engine, &policy, rewrite, |active| {
            self.active.store(Arc::new(active))
        });
        tracing::info!(rules = policy.0.rules.len(), "a new policy is in force");
        Ok(())
    }

    pub(crate) fn limiter(self: &Arc<Self>, rule: &str) -> Result<Limiter, Error> {
        let Some(gate) = self.engine.gate(rule) else {
            let names: Vec<_> =
                self.active.load().policy.settings().map(|rule| rule.name).collect();
            return Err(Error::new(format!(
                "the policy has no rule {rule:?}, expected one of {names:?}"
            )));
        };
        let shared = Arc::clone(self);
        let style = StyleSource(Box::new(move || shared.active.load().style.clone()));
        Ok(Limiter::of_layer(Arc::clone(&self.engine), gate.settings.name, Arc::new(style)))
    }
}

impl CompiledPolicy {
    fn install<R>(
        engine: &Engine,
        policy: &Policy,
        rewrite: Option<Rewrite>,
        publish: impl FnOnce(Self) -> R,
    ) -> R {
        let style = Style { headers: policy.0.headers, rewrite };
        engine.install(policy.settings(), policy.0.client_ip.ipv6_prefix, |gates| {
            publish(Self { policy: policy.clone(), gates, style })
        })
    }
}
