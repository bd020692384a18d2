//! Putting a layer or a limiter together with its store, clock and monitoring.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Response};

use crate::clock::Clock;
use crate::config::client_ip::Prefixes;
use crate::config::{Adaptive, Key, Limit, Policy, Rate, Rule};
use crate::engine::{Engine, Options, Refusal, Usage};
use crate::error::{Error, require};
use crate::http::{Http, HttpOptions, LayerState, RateLimitLayer};
use crate::limiter::handle::Limiter;
use crate::monitor::event::Event;
use crate::store::Store;

/// The settings that outlive a reload: `Builder<Policy>` builds a [`RateLimitLayer`], and
/// `Builder<Rule>` a [`Limiter`].
#[must_use]
pub struct Builder<T> {
    limits: T,
    options: Options,
    http: HttpOptions,
    /// Only for a limiter. A layer has them in its policy.
    prefixes: Prefixes,
}

impl<T> Builder<T> {
    pub(crate) fn new(limits: T) -> Self {
        let options = Options { max_waiters: 10_000, ..Options::default() };
        Self { limits, options, http: HttpOptions::default(), prefixes: Prefixes::default() }
    }

    /// Where the counts live. Default: memory, for rules whose period is at most a day.
    pub fn store(mut self, store: impl Into<Store>) -> Self {
        self.options.store = store.into();
        self
    }

    /// The source of time, for tests. Default: the system's monotonic clock.
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.options.clock = clock.into();
        self
    }

    /// The most requests that may wait at once, over all rules and keys. Past it, the key that has the
    /// most gives a place up to a newcomer of another key. Whoever has no place gets a 503.
    /// Default: 10,000.
    pub fn max_waiters(mut self, waiters: usize) -> Self {
        self.options.max_waiters = waiters;
        self
    }

    /// Calls `observer` for each refusal and each delay, those of shadow rules too. It runs on the
    /// request's way, so it must not block. Default: none.
    pub fn on_event(mut self, observer: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.options.observer = Some(Arc::new(observer));
        self
    }

    /// Keeps each rule's `keys` most often refused keys for the [`Snapshot`](crate::Snapshot), up to 100.
    /// A refusal then takes a lock. Default: 0.
    pub fn most_rejected(mut self, keys: usize) -> Self {
        self.options.most_rejected = keys;
        self
    }

    /// Measures the inner service's response time, at two more readings of the clock. Default: off.
    pub fn time_responses(mut self, time: bool) -> Self {
        self.options.time_responses = time;
        self
    }

    /// Publishes the counts to the `metrics` crate's recorder every second, from a thread of its own,
    /// and times responses. Default: off.
    ///
    /// `layer` labels all its metrics, so give each layer and limiter its own. The recorder may be
    /// installed later: counters and gauges then show all there has been, and histograms begin there.
    #[cfg(any(feature = "metrics", feature = "metrics-0-24"))]
    pub fn metrics(mut self, layer: impl Into<String>) -> Self {
        self.options.metrics = Some(layer.into());
        self.time_responses(true)
    }

    fn check_options(&self) -> Result<(), Error> {
        let keys = self.options.most_rejected;
        require(keys <= 100, "most_rejected", keys, "at most 100")
    }
}

impl Builder<Policy> {
    /// Gives every request a [`Ticket`](crate::Ticket), which allocates. Default: only those on the
    /// routes of a rule that settles.
    pub fn tickets(mut self, tickets: bool) -> Self {
        self.http.tickets = tickets;
        self
    }

    /// Changes or replaces the HTTP response to a refusal. `rewrite` gets the usual one, headers
    /// included. gRPC and Connect answers stay as they are.
    pub fn refusal_response(
        mut self,
        rewrite: impl Fn(&Refusal, Response<Bytes>) -> Response<Bytes> + Send + Sync + 'static,
    ) -> Self {
        self.http.rewrite = Some(Arc::new(rewrite));
        self
    }

    /// Writes headers of your own, on passes and refusals. `write` gets the name and [`Usage`] of each
    /// rule that counted the request, and is not called if none did. It takes no further call to the store.
    ///
    /// ```
    /// # use tower_sluice::{Policy, RateLimitLayer};
    /// let layer = RateLimitLayer::builder(Policy::builder().build()?)
    ///     .usage_headers(|rules, headers| {
    ///         if let Some((_, usage)) = rules.iter().find(|(rule, _)| *rule == "tokens") {
    ///             headers.insert("x-ratelimit-remaining-tokens", usage.remaining().into());
    ///         }
    ///     })
    ///     .build()?;
    /// # Ok::<(), tower_sluice::Error>(())
    /// ```
    pub fn usage_headers(
        mut self,
        write: impl Fn(&[(&str, Usage)], &mut HeaderMap) + Send + Sync + 'static,
    ) -> Self {
        self.http.usage_hook = Some(Arc::new(write));
        self
    }

    /// Fails if the store cannot honour the policy. It does not wait for a connection.
    pub fn build(self) -> Result<RateLimitLayer, Error> {
        self.check_options()?;
        self.options.check_store(&self.limits.0.rules)?;
        let state = LayerState::new(Engine::new(self.options), &self.limits, self.http);
        state.engine.start()?;
        Ok(RateLimitLayer { mode: Http(Arc::new(state)) })
    }
}

impl Builder<Rule> {
    /// How many leading bits of an IPv4 address make one key. Default: 32.
    pub fn ipv4_prefix(mut self, bits: u8) -> Self {
        self.prefixes.ipv4 = bits;
        self
    }

    /// How many leading bits of an IPv6 address make one key. Default: 56.
    pub fn ipv6_prefix(mut self, bits: u8) -> Self {
        self.prefixes.ipv6 = bits;
        self
    }

    /// Checks the rule, and that the store can honour it. It does not wait for a connection.
    pub fn build(self) -> Result<Limiter, Error> {
        self.check_options()?;
        let mut rule = self.limits.checked()?;
        rule.prefixes = self.prefixes.checked()?;
        if !rule.is_manual() {
            let expected = "Key::manual(): a limiter is given its key at each call";
            return Err(Error::expected("key", &rule.key, expected).in_rule(&rule.name));
        }
        let rules = [Arc::new(rule)];
        self.options.check_store(&rules)?;
        let engine = Engine::new(self.options);
        let rule = engine.install(&rules, |mut rules| rules.remove(0));
        engine.start()?;
        Ok(Limiter::own(engine, rule))
    }
}

impl RateLimitLayer {
    /// A layer that counts in memory.
    ///
    /// # Panics
    ///
    /// If a rule's period is over a day and the rule is not `local`, since a restart would refill it.
    /// Choose a [`store`](Builder::store) for such a policy.
    #[track_caller]
    pub fn new(policy: Policy) -> Self {
        match Self::builder(policy).build() {
            Ok(layer) => layer,
            Err(error) => panic!("{error}"),
        }
    }

    /// A token bucket for each client address, in a rule named `per-ip`.
    ///
    /// # Panics
    ///
    /// If [`PolicyBuilder::build`](crate::PolicyBuilder::build) would refuse the rate, or its period is over a day.
    /// Build a policy for a rate that comes from configuration, to get the error instead.
    #[track_caller]
    pub fn per_ip(rate: Rate) -> Self {
        let rule = Rule::new("per-ip", Key::ip(), Limit::token_bucket(rate));
        match Policy::builder().rule(rule).build() {
            Ok(policy) => Self::new(policy),
            Err(error) => panic!("{error}"),
        }
    }

    /// Protects the service from overload, with no number to guess: one [adaptive](Limit::adaptive)
    /// limit for all requests, in a rule named `adaptive`.
    pub fn adaptive() -> Self {
        let rule = Rule::new("adaptive", Key::global(), Limit::adaptive(Adaptive::new()));
        Self::new(Policy::builder().rule(rule).build().expect("the default bounds are valid"))
    }

    /// A layer with more settings: a store, a clock, monitoring.
    pub fn builder(policy: Policy) -> Builder<Policy> {
        Builder::new(policy)
    }
}

impl Limiter {
    /// A limiter in memory, whose rule is named `limiter`. For a period of over a day, use
    /// [`builder`](Self::builder) and choose a store.
    pub fn new(limit: Limit) -> Result<Self, Error> {
        Self::builder(Rule::new("limiter", Key::manual(), limit)).build()
    }

    /// A limiter with more settings. The rule's key is [`Key::manual`], and in a shared store its name says
    /// which limiters share their counts.
    pub fn builder(rule: Rule) -> Builder<Rule> {
        Builder::new(rule)
    }
}

impl<T: fmt::Debug> fmt::Debug for Builder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("limits", &self.limits).finish_non_exhaustive()
    }
}
