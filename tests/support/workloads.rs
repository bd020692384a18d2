//! Seeded traffic for a [`Backend`], and clients that send it through a layer on tokio's paused clock.
//! Arrivals do not slow down for the service. Times are seconds.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use axum::body::Body;
use fastrand::Rng;
use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceExt, service_fn};
use tower_sluice::{Adaptive, Clock, Key, Limit, Policy, RateLimitLayer, Rule};

use super::backend::{Backend, Preamble, Work};

pub type App = BoxCloneSyncService<Request<Body>, Response<Body>, std::convert::Infallible>;

#[derive(Clone, Copy, Debug)]
pub struct Visit {
    pub at: f64,
    pub work: Work,
    /// How long the client waits for its answer.
    pub patience: f64,
    /// 0 is the noisy one.
    pub tenant: u64,
    pub is_counted: bool,
}

pub struct Traffic {
    pub visits: Vec<Visit>,
    pub workers: usize,
    /// An answer within this time is prompt.
    pub prompt: f64,
    random: Rng,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Prompt,
    Refused,
    /// The service answered with an error.
    Failed,
    /// The answer was late, or the client left.
    Late,
}

/// Shares of the counted requests.
#[derive(Clone, Copy, Debug)]
pub struct Tally {
    pub prompt: f64,
    pub refused: f64,
    pub failed: f64,
    /// Of those that are not the noisy tenant's.
    pub quiet_prompt: f64,
}

/// Makes a seed's traffic.
pub type Workload = fn(&mut Traffic);

pub fn visit(work: Work) -> Visit {
    Visit { at: 0.0, work, patience: 120.0, tenant: 1, is_counted: true }
}

/// A lognormal time with this mean, and σ = 0.5.
pub fn about(random: &mut Rng, mean: f64) -> f64 {
    let normal = (2.0 * gap(random)).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
    mean * (normal / 2.0 - 0.125).exp()
}

/// An exponential time with a mean of 1.
pub fn gap(random: &mut Rng) -> f64 {
    -(1.0 - random.f64()).ln()
}

pub fn wait(random: &mut Rng, mean: f64) -> Visit {
    visit(Work::Wait(about(random, mean)))
}

/// 100 ms of a worker's time, for a client that waits 2 s.
pub fn query(random: &mut Rng) -> Visit {
    Visit { patience: 2.0, ..visit(Work::Pool(about(random, 0.1))) }
}

/// A browser that listens for ten minutes.
pub fn listener(first_event: f64) -> Visit {
    Visit { patience: 600.0, is_counted: false, ..visit(Work::Events(first_event)) }
}

/// An answer that keeps its seat for 4 s on average, at a `speed` of 1.
pub fn chat(random: &mut Rng, speed: f64, preamble: Preamble) -> Visit {
    let frames = about(random, 11.25) as usize + 1;
    Visit { patience: 30.0 / speed, ..visit(Work::Generate { frames, speed, preamble }) }
}

impl Traffic {
    pub fn new(workload: Workload, seed: u64) -> Self {
        let mut traffic =
            Self { visits: Vec::new(), workers: 20, prompt: 1.0, random: Rng::with_seed(seed) };
        workload(&mut traffic);
        traffic.visits.sort_by(|a, b| a.at.total_cmp(&b.at));
        traffic
    }

    /// Poisson arrivals, spread over nine quiet tenants. `make` is given each one's time.
    pub fn steady(
        &mut self,
        times: Range<f64>,
        rate: f64,
        make: impl Fn(&mut Rng, f64) -> Visit,
    ) -> &mut Self {
        let mut at = times.start + gap(&mut self.random) / rate;
        while at < times.end {
            let made = make(&mut self.random, at);
            self.visits.push(Visit { at, tenant: made.tenant * self.random.u64(1..10), ..made });
            at += gap(&mut self.random) / rate;
        }
        self
    }

    /// `count` requests at once, every `period` from the start of `times`.
    pub fn bursts(
        &mut self,
        times: Range<f64>,
        period: f64,
        count: usize,
        make: impl Fn(&mut Rng) -> Visit,
    ) -> &mut Self {
        for at in (0..)
            .map(|burst| times.start + period * f64::from(burst))
            .take_while(|at| *at < times.end)
        {
            self.visits.extend((0..count).map(|_| Visit { at, ..make(&mut self.random) }));
        }
        self
    }

    pub fn counted_from(&mut self, time: f64) {
        self.visits.iter_mut().for_each(|visit| visit.is_counted &= visit.at >= time);
    }

    /// Sends each visit at its time.
    pub async fn send<F: Future<Output = Fate> + Send + 'static>(
        &self,
        client: impl Fn(usize, Visit) -> F,
    ) -> Tally {
        let (start, mut counted) = (Instant::now(), Vec::new());
        for (number, visit) in self.visits.iter().enumerate() {
            sleep_until(start + Duration::from_secs_f64(visit.at)).await;
            let task = tokio::spawn(client(number, *visit));
            counted.extend(visit.is_counted.then_some((visit.tenant, task)));
        }
        let (mut all, mut quiet) = (Vec::new(), Vec::new());
        for (tenant, task) in counted {
            all.push(task.await.unwrap());
            quiet.extend(all.last().copied().filter(|_| tenant != 0));
        }
        let share = |fates: &[Fate], fate| {
            fates.iter().filter(|one| **one == fate).count() as f64 / fates.len() as f64
        };
        let [prompt, refused, failed] =
            [Fate::Prompt, Fate::Refused, Fate::Failed].map(|fate| share(&all, fate));
        Tally { prompt, refused, failed, quiet_prompt: share(&quiet, Fate::Prompt) }
    }

    /// The backend behind a rule, or behind none.
    pub fn app(&self, rule: Option<Rule>, clock: Clock) -> App {
        let backend = Backend::new(self.workers);
        let service = service_fn(move |request| backend.clone().serve(request));
        App::new(layer(rule, clock).layer(service).map_response(|response| response.map(Body::new)))
    }

    /// Runs on virtual time.
    pub fn run(&self, rule: Option<Rule>) -> Tally {
        on_virtual_time(async |clock| {
            let (app, prompt) = (self.app(rule, clock), self.prompt);
            self.send(|_, visit| {
                let mut request = Request::new(Body::empty());
                request.extensions_mut().insert(visit.work);
                request.extensions_mut().insert(visit.tenant);
                if let Work::Messages { .. } = visit.work {
                    request
                        .headers_mut()
                        .insert("grpc-timeout", format!("{}S", visit.patience).parse().unwrap());
                }
                let app = app.clone();
                fate_of(visit, prompt, async move { app.oneshot(request).await.ok() })
            })
            .await
        })
    }
}

pub fn layer(rule: Option<Rule>, clock: Clock) -> RateLimitLayer {
    let policy = rule.into_iter().fold(Policy::builder(), |policy, rule| policy.rule(rule));
    RateLimitLayer::builder(policy.build().unwrap()).tickets(true).clock(clock).build().unwrap()
}

/// The rule of `RateLimitLayer::adaptive()`.
pub fn adaptive() -> Rule {
    Rule::new("backend", Key::global(), Limit::adaptive(Adaptive::new()))
}

/// The rule of the manual's recipe.
pub fn fair() -> Rule {
    adaptive().fair_by(Key::extension::<u64>()).max_wait(Duration::from_millis(500))
}

pub fn fixed(slots: u64) -> Rule {
    Rule::new("backend", Key::global(), Limit::concurrency(slots))
}

/// tokio's paused clock, moved on to the start of a period of the adaptive limit's searches.
/// Those follow the date, so on a plain `Clock::tokio()` a result would depend on when the test ran.
pub async fn repeatable_clock() -> Clock {
    const PERIOD: u128 = 1_024_000_000_000;
    #[expect(clippy::disallowed_methods, reason = "tokio's clock starts at the real date")]
    let (date, clock) = (SystemTime::now(), Clock::tokio());
    let past = date.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_nanos() % PERIOD;
    sleep(Duration::from_nanos((PERIOD - past) as u64)).await;
    clock
}

pub fn on_virtual_time<T>(run: impl AsyncFnOnce(Clock) -> T) -> T {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async { run(repeatable_clock().await).await })
}

/// The answer is an LLM's first token, or any other response's end. Generation is then read to its end.
pub async fn fate_of<B: http_body::Body<Data = bytes::Bytes> + Unpin>(
    visit: Visit,
    prompt: f64,
    response: impl Future<Output = Option<Response<B>>>,
) -> Fate {
    let start = Instant::now();
    let answer = async {
        let mut response = response.await.ok_or(Fate::Failed)?;
        if response.status() != 200 {
            return Err(if response.headers().contains_key("retry-after") {
                Fate::Refused
            } else {
                Fate::Failed
            });
        }
        let is_token = |frame: &http_body::Frame<bytes::Bytes>| {
            frame.data_ref().is_some_and(|data| data.ends_with(b"tokens\n\n"))
        };
        while response.frame().await.is_some_and(|frame| frame.is_ok_and(|frame| !is_token(&frame)))
        {
        }
        Ok(response)
    };
    let mut response = match timeout(Duration::from_secs_f64(visit.patience), answer).await {
        Ok(Ok(response)) => response,
        Ok(Err(fate)) => return fate,
        Err(_) => return Fate::Late,
    };
    let fate = if start.elapsed().as_secs_f64() <= prompt { Fate::Prompt } else { Fate::Late };
    while response.frame().await.is_some_and(|frame| frame.is_ok()) {}
    fate
}

/// Services that need no limit. The pool has 20 workers unless a row says otherwise.
#[rustfmt::skip]
pub const HEALTHY: [(&str, Workload); 19] = [
    ("pages of 100 requests", |t| _ = t.bursts(0.0..150.0, 10.0, 100, |r| wait(r, 0.15))),
    ("a cold start with calls of 10 s", |t| _ = t.steady(0.0..40.0, 100.0, |r, _| wait(r, 10.0))),
    ("a cold start with exponential calls", |t| _ = t.steady(0.0..20.0, 200.0, |r, _| visit(Work::Wait(5.0 * gap(r))))),
    ("a heavy tail", |t| _ = t.steady(0.0..40.0, 100.0, |r, _| visit(Work::Wait((0.02 / (1.0 - r.f64())).min(60.0))))),
    ("1,500 event streams", |t| _ = t.steady(0.0..30.0, 50.0, |_, _| listener(0.0)).steady(0.0..60.0, 20.0, |r, _| wait(r, 0.02))),
    ("silent streams that are left", |t| _ = t.steady(0.0..60.0, 20.0, |r, _| Visit { patience: 20.0 * r.f64(), ..listener(15.0) }).steady(0.0..60.0, 10.0, |r, _| wait(r, 0.02))),
    ("long polls, of which a third are left", |t| _ = t.steady(0.0..100.0, 15.0, |r, _| Visit { patience: 80.0 * r.f64(), ..visit(Work::Wait((100.0 * r.f64()).min(30.0))) }).steady(0.0..100.0, 20.0, |r, _| wait(r, 0.02))),
    ("uploads set in", |t| _ = t.steady(0.0..60.0, 40.0, |r, _| wait(r, 0.02)).steady(20.0..60.0, 10.0, |r, _| wait(r, 10.0))),
    ("a cache is flushed", |t| _ = t.steady(0.0..40.0, 100.0, |r, at| { let is_miss = r.f64() < if at < 10.0 { 0.05 } else { (1.0 - at / 10.0).exp() }; wait(r, if is_miss { 0.3 } else { 0.002 }) })),
    ("from 50 ms to 2 s at once", |t| t.steady(0.0..50.0, 100.0, |r, at| wait(r, if at < 10.0 { 0.05 } else { 2.0 })).counted_from(10.0)),
    ("half a second slower at once", |t| t.steady(0.0..40.0, 100.0, |r, at| visit(Work::Wait(about(r, 0.03) + if at < 10.0 { 0.0 } else { 0.5 }))).counted_from(10.0)),
    ("ten times slower by degrees", |t| t.steady(0.0..50.0, 100.0, |r, at| wait(r, 0.05 + 0.45 * ((at - 10.0) / 30.0).clamp(0.0, 1.0))).counted_from(10.0)),
    ("a dependency stalls for 2 s in every 20", |t| _ = t.steady(0.0..50.0, 100.0, |r, at| visit(Work::Wait(about(r, 0.03) + (20.0 - at % 20.0) * f64::from(at % 20.0 > 18.0))))),
    ("one route hangs", |t| _ = t.steady(0.0..40.0, 80.0, |r, _| wait(r, 0.03)).steady(10.0..40.0, 20.0, |_, _| visit(Work::Fail(5.0, 504)))),
    ("the minutes after a dependency timed out", |t| t.steady(0.0..120.0, 30.0, |r, at| if (10.0..20.0).contains(&at) { visit(Work::Fail(1.0, 504)) } else { wait(r, 0.02) }).counted_from(21.0)),
    ("a pool at 90%", |t| _ = t.steady(0.0..40.0, 180.0, |r, _| query(r))),
    ("bursts of 60 on 4 workers", |t| { t.workers = 4; t.steady(0.0..100.0, 10.0, |r, _| visit(Work::Pool(about(r, 0.05)))).bursts(0.0..100.0, 5.0, 60, |r| visit(Work::Pool(about(r, 0.05)))); }),
    ("pages, soon after an overload", |t| t.steady(0.0..10.0, 400.0, |r, _| query(r)).steady(10.0..40.0, 50.0, |r, _| query(r)).bursts(15.0..40.0, 5.0, 200, |r| wait(r, 0.15)).counted_from(15.0)),
    ("an LLM at 70%", |t| { t.workers = 32; t.steady(0.0..200.0, 5.0, |r, _| chat(r, 1.0, Preamble::None)); }),
];

/// Services that are offered too much, each with a fixed limit within a point of the best. The pool
/// completes 200 requests a second, and the LLM about 7.
#[rustfmt::skip]
pub const OVERLOADED: [(&str, u64, Workload); 10] = [
    ("a pool at 2×", 128, |t| t.steady(0.0..10.0, 100.0, |r, _| query(r)).steady(10.0..30.0, 400.0, |r, _| query(r)).counted_from(10.0)),
    ("a pool at 3×, for 5 s in every 30", 128, |t| for start in [10.0, 40.0] { t.steady(start - 10.0..start, 50.0, |r, _| Visit { is_counted: false, ..query(r) }).steady(start..start + 5.0, 600.0, |r, _| query(r)); }),
    ("a pool at 1.05×", 128, |t| _ = t.steady(0.0..200.0, 210.0, |r, _| query(r))),
    ("a pool at 2×, beside quick routes", 128, |t| _ = t.steady(0.0..15.0, 400.0, |r, _| query(r)).steady(0.0..15.0, 400.0, |r, _| Visit { is_counted: false, ..wait(r, 0.002) })),
    ("a pool at 2×, beside 200 event streams", 330, |t| _ = t.bursts(0.0..1.0, 1.0, 200, |_| listener(0.0)).steady(1.0..21.0, 400.0, |r, _| query(r))),
    ("a pool at 2×, beside 200 streams that are silent", 330, |t| t.bursts(0.0..1.0, 1.0, 200, |_| listener(600.0)).steady(0.0..10.0, 100.0, |r, _| query(r)).steady(10.0..30.0, 400.0, |r, _| query(r)).counted_from(10.0)),
    ("gRPC streams at 2×, with a deadline of 3 s", 64, grpc_at_twice),
    ("an LLM at 2×", 44, |t| llm_at_twice(t, Preamble::None)),
    ("the same with a preamble, and `keep_slots`", 44, |t| llm_at_twice(t, Preamble::SentAndKept)),
    ("an LLM at 6×, for 10 s in every 40", 44, |t| { (t.workers, t.prompt) = (32, 3.0); for burst in 0..12 { let start = 40.0 * f64::from(burst); t.steady(start..start + 10.0, 42.0, |r, _| chat(r, 1.0, Preamble::None)); } }),
];

/// Four requests in five are the noisy tenant's.
pub fn llm_at_twice(traffic: &mut Traffic, preamble: Preamble) {
    (traffic.workers, traffic.prompt) = (32, 3.0);
    traffic.steady(0.0..400.0, 14.0, |r, _| Visit {
        tenant: u64::from(r.f64() < 0.2),
        ..chat(r, 1.0, preamble)
    });
}

pub fn grpc_at_twice(traffic: &mut Traffic) {
    traffic.prompt = 3.0;
    let stream = Visit { patience: 3.0, ..visit(Work::Messages { count: 5, each: 0.099 }) };
    traffic.steady(0.0..60.0, 80.0, |_, _| stream);
}
