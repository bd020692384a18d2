use std::sync::Arc;
use std::time::Duration;

use super::cost::{Cost, PlanSource};
use super::key::{Key, OnMissingKey};
use super::limit::Limit;
use super::plan::Plan;
use super::request::{Callback, RequestHead};

/// What a rule does while its store is out of reach.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnStoreError {
    /// Counts in memory, against this instance's share of the limit, and charges that to the store afterwards.
    /// A limit whose period is over an hour is rationed: see the [guide](crate::guide::stores#outages).
    #[default]
    Local,
    /// Passes every key that is not banned, and charges it to the store afterwards.
    Allow,
    /// Refuses everything with 503. A ceiling that must never be passed needs this.
    Deny,
}

/// A name, which requests it covers, a key, one limit, a cost, and how long a request may wait.
///
/// By default it covers every request, at a cost of 1, and refuses rather than waits.
#[derive(Clone, Debug)]
#[must_use]
pub struct Rule {
    pub(crate) name: String,
    pub(crate) key: Key,
    pub(crate) limit: Limit,
    pub(crate) routes: Vec<String>,
    pub(crate) except: Vec<String>,
    pub(crate) hosts: Vec<String>,
    /// The closures of `when` and `unless`, each with the result that lets the rule apply.
    pub(crate) conditions: Vec<(Callback<bool>, bool)>,
    pub(crate) cost: Cost,
    pub(crate) default_cost: Option<u64>,
    pub(crate) max_cost: Option<u64>,
    pub(crate) max_wait: Option<Duration>,
    pub(crate) max_queue: Option<usize>,
    pub(crate) fair_by: Option<Key>,
    pub(crate) settle: bool,
    pub(crate) count_statuses: Option<Vec<u16>>,
    pub(crate) plan: Option<PlanSource>,
    pub(crate) plans: Vec<(String, Plan)>,
    pub(crate) on_missing_key: Option<OnMissingKey>,
    pub(crate) block_for: Option<Vec<Duration>>,
    pub(crate) block_memory: Option<Duration>,
    pub(crate) max_keys: Option<usize>,
    pub(crate) shadow: bool,
    pub(crate) show_key: bool,
    pub(crate) local: bool,
    pub(crate) prefetch: Option<u64>,
    pub(crate) shards: Option<u8>,
    pub(crate) on_store_error: Option<OnStoreError>,
}

impl Rule {
    /// `name` is 1 to 64 letters, digits, `-`, `_` and `.`. It appears in headers, metrics and Redis keys.
    pub fn new(name: impl Into<String>, key: Key, limit: Limit) -> Self {
        Self {
            name: name.into(),
            key,
            limit,
            routes: Vec::new(),
            except: Vec::new(),
            hosts: Vec::new(),
            conditions: Vec::new(),
            cost: Cost::from(1),
            default_cost: None,
            max_cost: None,
            max_wait: None,
            max_queue: None,
            fair_by: None,
            settle: false,
            count_statuses: None,
            plan: None,
            plans: Vec::new(),
            on_missing_key: None,
            block_for: None,
            block_memory: None,
            max_keys: None,
            shadow: false,
            show_key: false,
            local: false,
            prefetch: None,
            shards: None,
            on_store_error: None,
        }
    }

    /// Adds a route that it covers: `[METHOD ]PATTERN` in axum's syntax, such as `POST /users/{id}`
    /// or `/files/{*rest}`, or `*` for any path. Default: every request.
    ///
    /// Patterns see the whole path, also under `nest`. `GET` covers `HEAD`, and no spelling of a path
    /// escapes the rule.
    pub fn route(mut self, route: impl Into<String>) -> Self {
        self.routes.push(route.into());
        self
    }

    /// Adds a route that it does not cover. Only the plain spelling of a path is let off.
    pub fn except(mut self, route: impl Into<String>) -> Self {
        self.except.push(route.into());
        self
    }

    /// Adds a host that it covers: `api.example.com`, or `*.example.com` for all names below that one.
    /// Letter case, a port and a trailing dot in the request make no difference. Default: every host.
    pub fn host(mut self, host: impl Into<String>) -> Self {
        self.hosts.push(host.into());
        self
    }

    /// Adds a condition. It applies only to requests that meet all of them.
    pub fn when(
        mut self,
        condition: impl Fn(&RequestHead<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.conditions.push((Callback(Arc::new(condition)), true));
        self
    }

    /// Adds a condition that lets a request off. Any one of them does.
    pub fn unless(
        mut self,
        condition: impl Fn(&RequestHead<'_>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.conditions.push((Callback(Arc::new(condition)), false));
        self
    }

    /// A number, or a [`Cost`] read from the request. Default: 1.
    pub fn cost(mut self, cost: impl Into<Cost>) -> Self {
        self.cost = cost.into();
        self
    }

    /// The cost of a request whose own is absent or unreadable. Default: 1.
    pub fn default_cost(mut self, cost: u64) -> Self {
        self.default_cost = Some(cost);
        self
    }

    /// A higher cost never fits. Required where the cost is read from the request and the algorithm
    /// would take any: pay-later, warm-up and the leaky bucket. Default: none.
    pub fn max_cost(mut self, cost: u64) -> Self {
        self.max_cost = Some(cost);
        self
    }

    /// Delays a request whose turn is at most this long after its arrival. Default: a layer
    /// refuses at once, and [`Limiter::acquire`](crate::Limiter::acquire) waits as long as it takes.
    pub fn max_wait(mut self, time: Duration) -> Self {
        self.max_wait = Some(time);
        self
    }

    /// Delays up to this many requests per key in this process. Default: 100,000 wherever
    /// [`max_wait`](Self::max_wait) lets them wait.
    pub fn max_queue(mut self, waiters: usize) -> Self {
        self.max_queue = Some(waiters);
        self
    }

    /// Divides each key's limit between tenants, by their plans' [`weight`](Plan::weight) and
    /// [`priority`](Plan::priority). A tenant alone gets it all. Default: first come, first served.
    ///
    /// It needs slots, fixed or adaptive, with [`max_wait`](Self::max_wait) or [`max_queue`](Self::max_queue);
    /// those are then kept in memory. Or it needs a token bucket that does not wait.
    ///
    /// For a [`Limiter`](crate::Limiter), make the rule's key [`Key::global`] and this one
    /// [`Key::manual`]. The key of each call is then its tenant.
    pub fn fair_by(mut self, tenant: Key) -> Self {
        self.fair_by = Some(tenant);
        self
    }

    /// Treats the cost as an estimate, which is [held](crate::Usage::held) until the handler settles it
    /// through its [`Ticket`](crate::Ticket) or [`Permit`](crate::Permit). Default: off.
    pub fn settle(mut self, settle: bool) -> Self {
        self.settle = settle;
        self
    }

    /// Keeps the charge only for HTTP responses with these statuses, such as `[401, 403]` or `400..500`.
    /// Errors, dropped requests, gRPC calls and Connect streams keep it too. Until the response it is
    /// [held](crate::Usage::held). Default: every request counts.
    pub fn count_statuses(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
        self.count_statuses.get_or_insert_default().extend(statuses);
        self
    }

    /// Where a request's [`Plan`] comes from. Default: all get the rule's own numbers.
    pub fn plan(mut self, source: PlanSource) -> Self {
        self.plan = Some(source);
        self
    }

    /// Adds plans that [`Plan::named`] can choose.
    pub fn plans<N: Into<String>>(mut self, plans: impl IntoIterator<Item = (N, Plan)>) -> Self {
        self.plans.extend(plans.into_iter().map(|(name, plan)| (name.into(), plan)));
        self
    }

    /// What happens to a request without the key. Default: such requests share one bucket, but a
    /// server that gives no peer address answers 500.
    pub fn on_missing_key(mut self, action: OnMissingKey) -> Self {
        self.on_missing_key = Some(action);
        self
    }

    /// Blocks a key each time it is refused for being over the limit: first for the first of up to 16
    /// times, then for the second, and so on. The last one repeats. Requests during a block neither
    /// lengthen it nor move up the list, and a refusal that only [holds](crate::Usage::held) have
    /// caused blocks nobody. Default: no blocks.
    pub fn block_for(mut self, times: impl IntoIterator<Item = Duration>) -> Self {
        self.block_for.get_or_insert_default().extend(times);
        self
    }

    /// A key that has gone unblocked for this long starts again from the first time of
    /// [`block_for`](Self::block_for). Default: 24 hours.
    pub fn block_memory(mut self, time: Duration) -> Self {
        self.block_memory = Some(time);
        self
    }

    /// The most keys held in memory. Past it, the least used are forgotten. Default:
    /// 1,000,000, which is 26 MB for a bucket.
    pub fn max_keys(mut self, keys: usize) -> Self {
        self.max_keys = Some(keys);
        self
    }

    /// Keeps count and reports what it would have done, but affects no request or header. Default: off.
    pub fn shadow(mut self, shadow: bool) -> Self {
        self.shadow = shadow;
        self
    }

    /// Marks the key as no secret, such as a user's name. Events and listings then show its text in place of
    /// a digest, and a shared store keeps that text while the key is blocked. Default: off.
    pub fn show_key(mut self, show: bool) -> Self {
        self.show_key = show;
        self
    }

    /// Counts in memory even if the layer's store is a shared one. It also accepts that a restart
    /// forgets a quota. Default: off.
    pub fn local(mut self, local: bool) -> Self {
        self.local = local;
        self
    }

    /// In a shared store: takes up to this many tokens ahead and spends them locally. With k instances a span
    /// admits up to k times that many more. For a plain token bucket only. Default: off.
    pub fn prefetch(mut self, tokens: u64) -> Self {
        self.prefetch = Some(tokens);
        self
    }

    /// In a shared store: splits each key into up to 64 buckets that Redis Cluster spreads out, each with its share
    /// of the limit. For a plain token bucket only. Default: 1.
    pub fn shards(mut self, shards: u8) -> Self {
        self.shards = Some(shards);
        self
    }

    /// What it does while its store is out of reach. Default: [`OnStoreError::Local`].
    pub fn on_store_error(mut self, action: OnStoreError) -> Self {
        self.on_store_error = Some(action);
        self
    }

    /// Whether a limiter's caller brings the key or the tenant.
    pub(super) fn is_manual(&self) -> bool {
        self.fair_by.as_ref().unwrap_or(&self.key).is_manual()
    }

    pub(super) fn waits(&self) -> bool {
        self.max_wait.is_some() || self.max_queue.is_some()
    }

    pub(super) fn has_holds(&self) -> bool {
        self.settle || self.count_statuses.is_some()
    }
}
