//! A layer with its calls in progress, and the events that happen to it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake};
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use http::{Request, Response};
use jiff::{SignedDuration, Timestamp};
use tower::{Layer, Service, service_fn};
use tower_sluice::service::ResponseBody;
use tower_sluice::{
    Gauge, Limiter, ManualClock, ParsedKey, Permit, RateLimitLayer, Reason, Refusal, Store, Ticket,
};

use crate::model::{Entry, KeyModel, Moment};
use crate::policies::{Kind, PolicySpec, RuleSpec, reader};
use crate::traffic::{CLIENTS, MISSING, Tier, Visit};

const DAY: u64 = 86_400;
const FLOOD: u32 = 50;

#[derive(Debug)]
enum Event {
    Request(Visit),
    /// A call of the limiter of the manual rule with this index.
    Acquire(usize, Visit),
    Settle {
        call: usize,
        cost: u64,
    },
    Respond {
        call: usize,
        status: u16,
    },
    /// The caller leaves, or has read the whole response.
    Drop {
        call: usize,
    },
    Advance(Duration),
    StepDate(SignedDuration),
    Reload,
    ChangePlan {
        client: usize,
        tier: Tier,
    },
    Ban {
        rule: usize,
        client: u32,
        time: Duration,
    },
    Unblock {
        rule: usize,
        client: u32,
    },
    Reset {
        rule: usize,
        client: u32,
    },
    Flood,
    Load(f64),
    Close,
}

/// What the simulation and a call's handler tell each other.
#[derive(Default)]
struct Handler {
    is_called: bool,
    ticket: Option<Ticket>,
    permit: Option<Permit>,
    status: Option<u16>,
}

/// The response, if it is an HTTP call's.
type Answer = Result<Option<Response<ResponseBody<String>>>, Refusal>;

struct Call {
    future: Option<Pin<Box<dyn Future<Output = Answer>>>>,
    /// Only a call that has been woken is polled, so that a lost wake-up shows.
    alarm: Arc<Alarm>,
    handler: Rc<RefCell<Handler>>,
    is_admitted: bool,
    /// Its body has not been read.
    response: Option<Response<ResponseBody<String>>>,
    keys: Vec<(Rc<RuleSpec>, Rc<RefCell<KeyModel>>)>,
    /// The rules' names and keys whose bans apply to it, also under an unlimited plan.
    bannable: Vec<(String, String)>,
    /// The number of the policy that it arrived under.
    policy: usize,
}

struct Alarm(AtomicBool);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// A rule in force, and the models of its keys.
struct RuleModel {
    spec: Rc<RuleSpec>,
    keys: BTreeMap<String, Rc<RefCell<KeyModel>>>,
    keys_forgotten: u64,
}

/// How often each thing was seen, which shows that the checks are not empty.
#[derive(Debug, Default)]
pub struct Totals(BTreeMap<String, u64>);

impl Totals {
    fn count(&mut self, what: impl Into<String>) {
        *self.0.entry(what.into()).or_default() += 1;
    }

    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(what, count)| *self.0.entry(what.clone()).or_default() += count);
    }

    pub fn assert_nothing_is_rare(&self) {
        let refusals =
            ["OverLimit", "Blocked", "banned", "Overloaded", "BreakerOpen", "Shed", "Closed"];
        for what in ["limit checked", "refused by holds", "waited", "kept through a flood"]
            .iter()
            .chain(&refusals)
        {
            assert!(self.0.get(*what) > Some(&20), "{what} is rare in {self:?}");
        }
    }
}

pub struct World {
    random: Rng,
    clock: ManualClock,
    now: Moment,
    gauge: Gauge,
    layer: RateLimitLayer,
    /// Every policy so far. The last is in force.
    policies: Vec<PolicySpec>,
    rules: Vec<RuleModel>,
    /// When each ban ends, by the rule's name and the key. No reload changes them.
    bans: BTreeMap<(String, String), Duration>,
    tiers: [Tier; CLIENTS as usize],
    calls: BTreeMap<usize, Call>,
    calls_made: usize,
    strangers: u32,
    /// In a gentle run every handler settles at 0 or succeeds, so that keys have holds and no final charge.
    is_gentle: bool,
    history: Vec<String>,
    totals: Totals,
}

impl World {
    pub fn new(seed: u64, store: Store) -> Self {
        let mut random = Rng::with_seed(seed);
        let date = Timestamp::from_second(1_800_000_000 + random.i64(0..60_000_000)).unwrap();
        let (clock, gauge) =
            (ManualClock::starting_at(date.try_into().unwrap()), Gauge::new("load"));
        let spec = PolicySpec::new(&mut random);
        let builder = RateLimitLayer::builder(reader(&gauge).parse(&spec.to_string()).unwrap());
        let builder = builder.store(store).clock(clock.clone()).max_waiters(random.usize(4..40));
        Self {
            now: Moment { step: 0, time: Duration::ZERO, date },
            layer: builder.build().unwrap(),
            rules: spec.rules.iter().map(RuleModel::new).collect(),
            policies: vec![spec],
            bans: BTreeMap::new(),
            tiers: Default::default(),
            calls: BTreeMap::new(),
            calls_made: 0,
            strangers: 0,
            is_gentle: random.u8(..3) == 0,
            history: Vec::new(),
            totals: Totals::default(),
            random,
            clock,
            gauge,
        }
    }

    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    /// The latest policies and events. `SIMULATION_HISTORY=N` shows more.
    pub fn history(&self) -> String {
        let lines = std::env::var("SIMULATION_HISTORY").map_or(30, |text| text.parse().unwrap());
        let policies =
            self.policies.iter().enumerate().skip(self.policies.len().saturating_sub(lines / 15));
        let policies: String =
            policies.map(|(number, policy)| format!("# Policy {number}\n{policy}\n")).collect();
        policies + &self.history[self.history.len().saturating_sub(lines)..].join("\n")
    }

    pub fn step(&mut self) {
        let event = self.draw_event();
        self.apply(event);
    }

    fn draw_event(&mut self) -> Event {
        let random = &mut self.random;
        let call = random.choice(self.calls.keys()).copied();
        let (rule, client) = (random.usize(..self.rules.len()), random.u32(..CLIENTS));
        let is_running = call.is_some_and(|call| self.calls[&call].is_admitted);
        let is_answered = call.is_some_and(|call| self.calls[&call].future.is_none());
        let mut length = |longest: &[u64]| {
            Duration::from_millis(
                random.choice(longest).map(|most| random.u64(1..most * 1000)).unwrap(),
            )
        };
        let (pause, step, ban) = (
            length(&[1, 1, 1, 1, 1, 1, 5, 100, 5000, 20 * DAY]),
            length(&[5, 3 * 3600, 50 * DAY]),
            length(&[5, 3600]),
        );
        match (random.u16(..1000), call) {
            (0..120, Some(call)) if is_running => {
                Event::Settle { call, cost: if self.is_gentle { 0 } else { random.u64(..5) } }
            }
            (0..430, Some(call)) if is_running && !is_answered => {
                let statuses: &[u16] =
                    if self.is_gentle { &[500] } else { &[200, 200, 200, 401, 415, 503] };
                Event::Respond { call, status: *random.choice(statuses).unwrap() }
            }
            (0..430, Some(call)) if is_answered => Event::Drop { call },
            (430..460, Some(call)) if !(self.is_gentle && is_running) => Event::Drop { call },
            (460..580, _) => Event::Advance(pause),
            (580..600, _) => Event::StepDate(
                SignedDuration::try_from(step).unwrap() * if random.bool() { 1 } else { -1 },
            ),
            (600..618, _) => Event::Reload,
            (618..635, _) => {
                let tier = random
                    .choice([Tier::Basic, Tier::Basic, Tier::Pro, Tier::Billed, Tier::Staff])
                    .unwrap();
                Event::ChangePlan { client: client as usize, tier }
            }
            (635..644, _) => Event::Ban { rule, client, time: ban },
            (644..647, _) => Event::Unblock { rule, client },
            (647..657, _) => Event::Reset { rule, client },
            (657..663, _) => Event::Flood,
            (663..678, _) => Event::Load(random.f64() * 9.0),
            (678, _) => Event::Close,
            _ if self.rules[rule].spec.is_manual() => {
                Event::Acquire(rule, Visit::new(random, &self.tiers))
            }
            _ => Event::Request(Visit::new(random, &self.tiers)),
        }
    }

    fn apply(&mut self, event: Event) {
        self.now.step += 1;
        self.history.push(format!("{:?} ({}): {event:?}", self.now.time, self.now.date));
        match event {
            Event::Request(visit) => _ = self.start(visit, None),
            Event::Acquire(rule, visit) => _ = self.start(visit, Some(rule)),
            Event::Settle { call, cost } => self.settle(call, cost),
            Event::Respond { call, status } => self.respond(call, status),
            Event::Drop { call } => self.end(call),
            Event::Advance(time) => {
                (self.now.time, self.now.date) = (self.now.time + time, self.now.date + time);
                self.clock.advance(time);
            }
            Event::StepDate(step) => {
                let old = self.now.date;
                self.now.date += step;
                self.clock.set_date(self.now.date.try_into().unwrap());
                for RuleModel { spec, keys, .. } in &self.rules {
                    keys.values().for_each(|key| key.borrow_mut().step_date(spec, old, self.now));
                }
            }
            Event::Reload => {
                self.history.push(format!("  policy {} is in force", self.policies.len()));
                self.reload();
            }
            Event::ChangePlan { client, tier } => self.tiers[client] = tier,
            Event::Ban { rule, client, time } => {
                let name = Visit::plain(client).key(&self.rules[rule].spec);
                let (limiter, key) = self.name(rule, &name);
                let spec = &self.rules[rule].spec;
                assert_eq!(now(limiter.block(key, time)).is_ok(), !spec.has("shadow"));
                if !spec.has("shadow") {
                    let until = self.bans.entry((spec.name.clone(), name)).or_default();
                    *until = (self.now.time + time).max(*until);
                }
            }
            Event::Unblock { rule, client } => {
                let name = Visit::plain(client).key(&self.rules[rule].spec);
                let (limiter, key) = self.name(rule, &name);
                let was_blocked = now(limiter.unblock(key)).unwrap();
                self.rules[rule].key(&name).borrow_mut().unblock();
                let ban = self.bans.remove(&(self.rules[rule].spec.name.clone(), name));
                assert!(was_blocked || ban <= Some(self.now.time), "its ban was not found");
            }
            Event::Reset { rule, client } => {
                let name = Visit::plain(client).key(&self.rules[rule].spec);
                let (limiter, key) = self.name(rule, &name);
                now(limiter.reset(key)).unwrap();
                self.rules[rule].key(&name).borrow_mut().reset(self.now);
                self.bans.remove(&(self.rules[rule].spec.name.clone(), name));
            }
            Event::Flood => self.flood(),
            Event::Load(load) => self.gauge.set(load),
            Event::Close => self.layer.close(),
        }
        self.poll_calls();
    }

    fn name(&self, rule: usize, key: &str) -> (Limiter, ParsedKey) {
        let limiter = self.layer.limiter(&self.rules[rule].spec.name).unwrap();
        let key = limiter.parse_key(key).unwrap();
        (limiter, key)
    }

    /// Sends a request through the layer, or calls the limiter of the `manual` rule.
    fn start(&mut self, visit: Visit, manual: Option<usize>) -> usize {
        let (number, handler) = (self.calls_made, Rc::<RefCell<Handler>>::default());
        self.calls_made += 1;
        let (mut keys, mut bannable) = (Vec::new(), Vec::new());
        for (index, rule) in self.rules.iter_mut().enumerate() {
            let is_asked = manual.map_or(!rule.spec.is_manual(), |manual| manual == index);
            let if_limited = Visit { tier: Tier::Basic, ..visit }.ask(&rule.spec);
            let covered = if_limited.filter(|_| is_asked && !rule.spec.has("shadow"));
            bannable.extend(covered.map(|ask| (rule.spec.name.clone(), ask.key)));
            if let Some(ask) = visit.ask(&rule.spec).filter(|_| is_asked) {
                let key = rule.key(&ask.key);
                key.borrow_mut().arrive(Entry::new(number, Rc::clone(&rule.spec), ask, self.now));
                keys.push((Rc::clone(&rule.spec), key));
            }
        }
        let future = match manual {
            Some(rule) => self.acquire(rule, visit, Rc::clone(&handler)).boxed_local(),
            None => self.request(visit, Rc::clone(&handler)).boxed_local(),
        };
        let (future, alarm, policy) =
            (Some(future), Arc::new(Alarm(true.into())), self.policies.len());
        self.calls.insert(
            number,
            Call {
                future,
                alarm,
                handler,
                is_admitted: false,
                response: None,
                keys,
                bannable,
                policy,
            },
        );
        self.poll_calls();
        if let Some(call) = self.calls.get(&number).filter(|call| !call.is_admitted) {
            call.keys.iter().for_each(|(_, key)| key.borrow_mut().wait(number));
            self.history.push(format!("  call {number} waits"));
            self.totals.count("waited");
        }
        number
    }

    fn request(
        &self,
        visit: Visit,
        handler: Rc<RefCell<Handler>>,
    ) -> impl Future<Output = Answer> + use<> {
        let mut service = self.layer.layer(service_fn(move |request: Request<()>| {
            handler.borrow_mut().ticket = request.extensions().get().cloned();
            work(Rc::clone(&handler)).map(|status| {
                Ok::<_, Infallible>(
                    Response::builder().status(status).body("hello".to_owned()).unwrap(),
                )
            })
        }));
        service.call(visit.request()).map(|response| {
            let Ok(mut response) = response;
            response.extensions_mut().remove().map_or(Ok(Some(response)), Err)
        })
    }

    fn acquire(
        &self,
        rule: usize,
        visit: Visit,
        handler: Rc<RefCell<Handler>>,
    ) -> impl Future<Output = Answer> + use<> {
        let spec = &self.rules[rule].spec;
        let limiter = self.layer.limiter(&spec.name).unwrap().with_plan(visit.tier.plan());
        let max_wait = if spec.waits() { Duration::MAX } else { Duration::ZERO };
        let acquiring = limiter.acquire_within(visit.user(), 1, max_wait);
        async move {
            let permit = acquiring.await?;
            handler.borrow_mut().permit = Some(permit);
            work(handler).await;
            Ok(None)
        }
    }

    /// Polls the calls that have been woken, until none has. The newest goes first, since it has been
    /// decided already and may be what woke the others.
    fn poll_calls(&mut self) {
        while let Some((&number, call)) =
            self.calls.iter_mut().rfind(|(_, call)| call.alarm.0.swap(false, Relaxed))
        {
            let Some(future) = &mut call.future else { continue };
            let poll =
                future.as_mut().poll(&mut Context::from_waker(&Arc::clone(&call.alarm).into()));
            self.excuse_evictions();
            self.note_admission(number);
            let call = self.calls.get_mut(&number).unwrap();
            match poll {
                Poll::Pending => {}
                Poll::Ready(Ok(response)) => (call.future, call.response) = (None, response),
                Poll::Ready(Err(refusal)) => self.note_refusal(number, &refusal),
            }
        }
        self.excuse_evictions();
    }

    /// The models of a call's keys under the rules whose counts are still in force.
    fn current_keys(&self, call: usize) -> Vec<(Rc<RuleSpec>, Rc<RefCell<KeyModel>>)> {
        let call = &self.calls[&call];
        let is_current = |spec: &RuleSpec| {
            self.policies[call.policy..]
                .iter()
                .all(|later| later.rules.iter().any(|next| spec.is_continued_by(next)))
        };
        call.keys.iter().filter(|(spec, _)| is_current(spec)).cloned().collect()
    }

    /// The names of the call's rules that have a ban of its key.
    fn banned_under(&self, call: usize) -> impl Iterator<Item = &String> {
        let is_banned = |name: &&(String, String)| self.bans.get(*name) > Some(&self.now.time);
        self.calls[&call].bannable.iter().filter(is_banned).map(|(rule, _)| rule)
    }

    fn note_admission(&mut self, number: usize) {
        let call = self.calls.get_mut(&number).unwrap();
        if call.handler.borrow().is_called && !std::mem::replace(&mut call.is_admitted, true) {
            self.history.push(format!("  call {number} is admitted"));
            assert_eq!(self.banned_under(number).next(), None, "it has passed a ban");
            for (_, key) in self.current_keys(number) {
                if key.borrow_mut().admit(number, self.now) {
                    self.totals.count("limit checked");
                }
            }
        }
    }

    fn note_refusal(&mut self, number: usize, refusal: &Refusal) {
        self.history.push(format!("  call {number}: {refusal:?}"));
        self.totals.count(format!("{:?}", refusal.reason()));
        let is_banned = self.banned_under(number).any(|rule| rule == refusal.rule());
        if is_banned && refusal.reason() == Reason::Blocked {
            self.totals.count("banned");
            return self.end(number);
        }
        let applies = self.calls[&number].keys.iter().any(|(spec, _)| spec.name == refusal.rule());
        assert!(applies, "it was refused by a rule that does not apply");
        let any_waits = self.calls[&number].keys.iter().any(|(spec, _)| spec.waits());
        let is_own = refusal.violated_rules().count() == 1 && !any_waits;
        for (_, key) in
            self.current_keys(number).iter().filter(|(spec, _)| spec.name == refusal.rule())
        {
            if key.borrow_mut().refuse(number, refusal, is_own, self.now) {
                self.totals.count("refused by holds");
            }
        }
        self.end(number);
    }

    fn excuse_evictions(&mut self) {
        if self.rules.iter().all(|rule| !rule.spec.has("max_keys") && rule.keys_forgotten == 0) {
            return;
        }
        let snapshot = self.layer.snapshot();
        for rule in &mut self.rules {
            let forgotten = snapshot.rule(&rule.spec.name).unwrap().keys_forgotten;
            if std::mem::replace(&mut rule.keys_forgotten, forgotten) < forgotten {
                rule.keys.values().for_each(|key| key.borrow_mut().excuse_eviction(self.now));
            }
        }
    }

    fn settle(&mut self, number: usize, cost: u64) {
        let call = &self.calls[&number];
        for (spec, key) in &call.keys {
            let handler = call.handler.borrow();
            let by_ticket =
                handler.ticket.as_ref().is_some_and(|ticket| ticket.settle(&spec.name, cost));
            if by_ticket || handler.permit.as_ref().is_some_and(|permit| permit.settle(cost)) {
                key.borrow_mut().settle(number, cost, true, self.now);
            }
        }
    }

    fn respond(&mut self, number: usize, status: u16) {
        let call = &self.calls[&number];
        call.handler.borrow_mut().status = Some(status);
        call.alarm.0.store(true, Relaxed);
        for (spec, key) in call.keys.iter().filter(|(spec, _)| spec.settles() && !spec.is_manual())
        {
            let is_counted = spec
                .get("count_statuses")
                .map(|list| status == 401 || (list != "401" && status / 100 == 4));
            match is_counted {
                Some(false) => key.borrow_mut().settle(number, 0, true, self.now),
                Some(true) if !spec.has("settle") => {
                    key.borrow_mut().settle(number, u64::MAX, true, self.now)
                }
                None if status >= 400 => key.borrow_mut().settle(number, 0, false, self.now),
                _ => {}
            }
        }
    }

    fn end(&mut self, number: usize) {
        let call = self.calls.remove(&number).unwrap();
        call.keys.iter().for_each(|(_, key)| key.borrow_mut().end(number, self.now));
    }

    fn reload(&mut self) {
        let policy = self.policies.last().unwrap().changed(&mut self.random);
        self.layer.reload(reader(&self.gauge).parse(&policy.to_string()).unwrap()).unwrap();
        let mut old_rules = std::mem::take(&mut self.rules).into_iter();
        for spec in &policy.rules {
            let mut rule = RuleModel::new(spec);
            if let Some(old) = old_rules.next().filter(|old| old.spec.is_continued_by(spec)) {
                old.keys
                    .values()
                    .for_each(|key| key.borrow_mut().reload(&old.spec, spec, self.now));
                rule = RuleModel { spec: rule.spec, ..old };
            }
            self.rules.push(rule);
        }
        self.policies.push(policy);
    }

    /// Keys that make one cheap request each. They must not evict a key that has used more.
    fn flood(&mut self) {
        let (heavy_keys, lines, calls) = (self.heavy_keys(), self.history.len(), self.calls.len());
        for _ in 0..FLOOD {
            self.strangers += 1;
            let visit = Visit::plain(CLIENTS + self.strangers);
            let manual = self.rules.iter().position(|rule| rule.spec.is_manual());
            let call = self.start(visit, manual.filter(|_| self.strangers.is_multiple_of(2)));
            if self.calls.contains_key(&call) {
                self.end(call);
            }
            self.poll_calls();
        }
        self.history.truncate(lines);
        // A waiter that the flood has displaced was rightly refunded.
        if self.calls.len() < calls {
            return;
        }
        let after = self.heavy_keys();
        for (key, used) in heavy_keys {
            assert!(
                after.get(&key) >= Some(&used),
                "the flood has erased {key:?}, which had used {used}"
            );
            self.totals.count("kept through a flood");
        }
    }

    /// The regular clients' keys that have used more than one request of a flood can, with their final charges.
    fn heavy_keys(&self) -> BTreeMap<(usize, String), u64> {
        let mut heavy = BTreeMap::new();
        for (index, RuleModel { spec, .. }) in self.rules.iter().enumerate() {
            let is_window =
                matches!(spec.kind, Kind::FixedWindow | Kind::SlidingWindow | Kind::SlidingLog);
            for name in (0..CLIENTS).map(|client| Visit::plain(client).key(spec)) {
                let (limiter, key) = self.name(index, &name);
                let used = now(limiter.usage(key)).unwrap().used();
                if is_window && spec.has("max_keys") && used > 4 && name.contains(['u', '8']) {
                    heavy.insert((index, name), used);
                }
            }
        }
        heavy
    }

    /// Lets traffic stop, and checks that nothing is left and that a fresh request passes.
    pub fn wind_down(&mut self) {
        self.apply(Event::Load(0.0));
        // Every waiter is served or refused in the end, if those before it finish.
        let (mut pause, started) = (Duration::from_secs(1), self.now.time);
        loop {
            while let Some((&call, _)) = self.calls.iter().find(|(_, call)| call.is_admitted) {
                self.apply(Event::Drop { call });
            }
            if self.calls.is_empty() {
                break;
            }
            let waiting = self.calls.len();
            assert!(
                (self.now.time - started).as_secs() < 150 * 365 * DAY,
                "calls {:?} wait for ever",
                self.calls.keys()
            );
            self.apply(Event::Advance(pause));
            // A leaky bucket's waiters are all late after a long pause, and then only one passes.
            let has_moved = self.calls.values().filter(|call| !call.is_admitted).count() < waiting;
            pause *= if has_moved { 1 } else { 2 };
        }
        let snapshot = self.layer.snapshot();
        assert_eq!(
            snapshot.in_progress + snapshot.rules.iter().map(|rule| rule.waiting).sum::<usize>(),
            0
        );
        for (index, rule) in self.rules.iter().enumerate() {
            for name in rule.keys.keys().filter(|name| *name != MISSING) {
                let (limiter, key) = self.name(index, name);
                let usage = now(limiter.usage(key)).unwrap();
                let slots = if rule.spec.kind == Kind::Slots { usage.used() } else { 0 };
                assert_eq!((usage.held(), slots), (0, 0), "a hold or a slot is left at {name:?}");
            }
        }
        for client in 0..CLIENTS {
            self.apply(Event::Advance(Duration::from_secs(
                if client == 0 { 40 } else { 5 } * 365 * DAY,
            )));
            let manual: Vec<_> =
                (0..self.rules.len()).filter(|rule| self.rules[*rule].spec.is_manual()).collect();
            let requests =
                manual.into_iter().map(|rule| Event::Acquire(rule, Visit::plain(client)));
            for event in requests.chain([Event::Request(Visit::plain(client))]) {
                let call = self.calls_made;
                self.apply(event);
                assert!(
                    self.calls.get(&call).is_some_and(|call| call.is_admitted),
                    "a fresh request did not pass"
                );
                self.apply(Event::Drop { call });
            }
        }
    }
}

impl RuleModel {
    fn new(spec: &RuleSpec) -> Self {
        Self { spec: Rc::new(spec.clone()), keys: BTreeMap::new(), keys_forgotten: 0 }
    }

    fn key(&mut self, name: &str) -> Rc<RefCell<KeyModel>> {
        Rc::clone(self.keys.entry(name.to_owned()).or_default())
    }
}

/// A handler's work, which lasts until it is told its status.
fn work(handler: Rc<RefCell<Handler>>) -> impl Future<Output = u16> {
    handler.borrow_mut().is_called = true;
    poll_fn(move |_| handler.borrow().status.map_or(Poll::Pending, Poll::Ready))
}

fn now<F: Future>(future: F) -> F::Output {
    future.now_or_never().expect("memory answers at once")
}
