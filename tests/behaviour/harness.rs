//! A layer on a manual clock, polled by hand, so that every test sees exact times.

use std::cell::RefCell;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::Pin;
use std::time::Duration;

use futures_util::FutureExt;
use http::request::Builder as Head;
use http::{Request, Response};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_sluice::service::ResponseBody;
use tower_sluice::{
    Builder, Key, Limit, Limiter, ManualClock, Policy, PolicyBuilder, Rate, RateLimitLayer, Rule,
    Store, Ticket,
};

pub type Answer = Response<ResponseBody<String>>;
pub type Call = Pin<Box<dyn Future<Output = Answer>>>;

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub fn bucket(per_second: u64) -> Limit {
    Limit::token_bucket(Rate::per_second(per_second))
}

pub fn per_ip(limit: Limit) -> Rule {
    Rule::new("per-ip", Key::ip(), limit)
}

/// One request an hour for each key.
pub fn once(key: Key) -> Rule {
    Rule::new("once", key, Limit::token_bucket(Rate::per_hour(1)))
}

pub fn policy(rules: impl IntoIterator<Item = Rule>) -> PolicyBuilder {
    rules.into_iter().fold(Policy::builder(), PolicyBuilder::rule)
}

pub fn from(address: &str) -> Head {
    Request::builder().extension(SocketAddr::new(address.parse().unwrap(), 4711))
}

pub fn get(path: &str) -> Head {
    from("192.0.2.1").uri(path)
}

pub fn now<F: Future>(future: F) -> F::Output {
    future.now_or_never().expect("it had to wait")
}

pub fn poll<F: Future + Unpin>(future: &mut F) -> Option<F::Output> {
    future.now_or_never()
}

pub fn header<'a, B>(response: &'a Response<B>, name: &str) -> &'a str {
    response.headers().get(name).map_or("", |value| value.to_str().unwrap())
}

pub fn manual(limit: Limit) -> Rule {
    Rule::new("manual", Key::manual(), limit)
}

pub fn limiter(rule: Rule) -> (Limiter, ManualClock) {
    let clock = ManualClock::new();
    (Limiter::builder(rule).clock(clock.clone()).store(Store::memory()).build().unwrap(), clock)
}

/// Its service answers with the status in `x-status`, and passes the ticket on in the response.
pub struct App {
    pub layer: RateLimitLayer,
    pub clock: ManualClock,
}

impl App {
    pub fn new(rules: impl IntoIterator<Item = Rule>) -> Self {
        Self::with(policy(rules), |builder| builder)
    }

    pub fn of(policy: PolicyBuilder) -> Self {
        Self::with(policy, |builder| builder)
    }

    pub fn with(
        policy: PolicyBuilder,
        settings: impl FnOnce(Builder<Policy>) -> Builder<Policy>,
    ) -> Self {
        let clock = ManualClock::new();
        let builder = RateLimitLayer::builder(policy.build().unwrap()).store(Store::memory());
        Self { layer: settings(builder.clock(clock.clone())).build().unwrap(), clock }
    }

    pub fn call(&self, request: Head) -> Call {
        let mut service = self.layer.layer(service_fn(async |request: Request<()>| {
            let status =
                request.headers().get("x-status").map_or(&b"200"[..], |status| status.as_bytes());
            let mut response = Response::builder().status(status).body("hello".to_owned()).unwrap();
            request
                .extensions()
                .get::<Ticket>()
                .map(|ticket| response.extensions_mut().insert(ticket.clone()));
            Ok::<_, Infallible>(response)
        }));
        Box::pin(now(service.ready()).unwrap().call(request.body(()).unwrap()).map(Result::unwrap))
    }

    pub fn answer(&self, request: Head) -> Answer {
        now(self.call(request))
    }

    pub fn status(&self, request: Head) -> u16 {
        self.answer(request).status().as_u16()
    }

    pub fn passing(&self, count: usize, request: impl Fn() -> Head) -> usize {
        (0..count).filter(|_| self.status(request()) == 200).count()
    }

    /// Steps the clock by milliseconds until all are answered. Returns when each passed, if it did.
    pub fn finish(&self, calls: impl IntoIterator<Item = Call>) -> Vec<Option<u64>> {
        let mut calls: Vec<_> = calls.into_iter().map(|call| (Some(call), None)).collect();
        for elapsed in 0..100_000 {
            for (call, passed_at) in &mut calls {
                if let Some(answer) = call.as_mut().and_then(poll) {
                    (*call, *passed_at) = (None, answer.status().is_success().then_some(elapsed));
                }
            }
            if calls.iter().all(|(call, _)| call.is_none()) {
                return calls.into_iter().map(|(_, passed_at)| passed_at).collect();
            }
            self.clock.advance(ms(1));
        }
        panic!("still waiting after 100 s");
    }

    /// When each of `count` requests that arrive together passes. The others were refused.
    pub fn volley(&self, count: usize) -> Vec<u64> {
        self.finish((0..count).map(|_| self.call(get("/")))).into_iter().flatten().collect()
    }
}

/// What `work` logs on this thread.
pub fn logged(work: impl FnOnce()) -> String {
    use tracing_subscriber::util::SubscriberInitExt;
    struct Sink;
    thread_local!(static LOG: RefCell<Vec<u8>> = RefCell::default());
    impl std::io::Write for Sink {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            LOG.with_borrow_mut(|log| log.write(bytes))
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    // One subscriber for all tests: tracing caches per call site whether anyone listens.
    static INSTALLED: std::sync::Once = std::sync::Once::new();
    INSTALLED.call_once(|| {
        tracing_subscriber::fmt()
            .with_env_filter("tower_sluice=debug")
            .with_ansi(false)
            .with_writer(|| Sink)
            .finish()
            .init()
    });
    LOG.take();
    work();
    String::from_utf8(LOG.take()).unwrap()
}
