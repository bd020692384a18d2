use std::sync::Arc;

use arc_swap::ArcSwap;

use super::compiled::CompiledPolicy;
use super::refusal::Rewrite;
use crate::config::policy::Policy;
use crate::engine::Engine;
use crate::error::Error;

/// What all clones of a layer, and all the services made from them, share.
pub(crate) struct LayerState {
    pub engine: Arc<Engine>,
    pub policy: ArcSwap<CompiledPolicy>,
}

impl LayerState {
    pub(crate) fn new(
        engine: Arc<Engine>,
        policy: &Policy,
        rewrite: Option<Rewrite>,
        always_tickets: bool,
    ) -> Self {
        let compiled = engine.install(policy.settings(), policy.0.client_ip.ipv6_prefix, |rules| {
            CompiledPolicy::new(policy, &engine, rules, rewrite, always_tickets)
        });
        Self { engine, policy: ArcSwap::from_pointee(compiled) }
    }

    /// Takes a failure to read the policy too, so that all failed reloads are logged and counted alike.
    pub(crate) fn reload(&self, policy: Result<Policy, Error>) -> Result<(), Error> {
        let engine = &self.engine;
        let checked =
            policy.and_then(|policy| engine.store().check(policy.settings()).map(|()| policy));
        let policy = checked.inspect_err(|error| engine.reload_failed(error))?;
        engine.install(policy.settings(), policy.0.client_ip.ipv6_prefix, |rules| {
            let old = self.policy.load_full();
            let new = CompiledPolicy::new(
                &policy,
                engine,
                rules,
                old.style.rewrite.clone(),
                old.always_tickets,
            );
            self.policy.store(Arc::new(new));
        });
        tracing::info!(rules = policy.0.rules.len(), "a new policy is in force");
        Ok(())
    }
}
