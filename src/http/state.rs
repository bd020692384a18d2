//! A layer's policy in force, and its reloading.

use std::collections::HashSet;
use std::sync::Arc;

use arc_swap::ArcSwap;

use super::compiled::{CompiledPolicy, HttpOptions};
use crate::config::Policy;
use crate::engine::Engine;
use crate::error::Error;

/// What all clones of a layer, and all the services made from them, share.
pub(crate) struct LayerState {
    pub engine: Arc<Engine>,
    pub policy: ArcSwap<CompiledPolicy>,
    options: HttpOptions,
}

impl LayerState {
    pub(crate) fn new(engine: Arc<Engine>, policy: &Policy, options: HttpOptions) -> Self {
        log_new_warnings(policy, None);
        let compile = |rules| CompiledPolicy::new(policy, &engine, rules, &options);
        let compiled = engine.install(&policy.0.rules, compile);
        Self { engine, policy: ArcSwap::from_pointee(compiled), options }
    }

    /// `policy` may be an error from reading it, so that all failed reloads are logged and counted alike.
    pub(crate) fn reload(&self, policy: Result<Policy, Error>) -> Result<(), Error> {
        let engine = &self.engine;
        let check = |policy: Policy| engine.options().check_store(&policy.0.rules).map(|()| policy);
        let policy = policy.and_then(check).inspect_err(|error| engine.reload_failed(error))?;
        log_new_warnings(&policy, Some(&self.policy.load().policy));
        engine.install(&policy.0.rules, |rules| {
            self.policy.store(Arc::new(CompiledPolicy::new(&policy, engine, rules, &self.options)));
        });
        tracing::info!(rules = policy.0.rules.len(), "a new policy is in force");
        Ok(())
    }
}

/// Logs the policy's warnings, except those that the `old` policy had too.
fn log_new_warnings(policy: &Policy, old: Option<&Policy>) {
    let old = old.into_iter().flat_map(Policy::warnings);
    let mut said: HashSet<_> = old.map(|warning| warning.to_string()).collect();
    for warning in policy.warnings().iter().filter(|warning| said.insert(warning.to_string())) {
        tracing::warn!("{warning}");
    }
}
