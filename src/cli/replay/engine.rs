//! Sends recorded requests through a real layer on a manual clock.
//!
//! The futures are polled here, one at a time, so that each event is known to belong to the request being polled.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::convert::Infallible;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker, ready};

use http::request::Parts;
use http::{Request, Response, StatusCode};
use tower_layer::Layer;
use tower_service::Service;

use super::requests::{Recorded, Requests};
use super::traffic;
use super::traffic::Traffic;
use crate::cli::columns::CustomValues;
use crate::cli::output::{Failure, progress};
use crate::clock::{Clock, ManualClock};
use crate::config::RuleName;
use crate::config::gauge::Gauge;
use crate::config::policy::Policy;
use crate::http::future::ResponseFuture;
use crate::http::layer::RateLimitLayer;
use crate::http::ticket::Ticket;
use crate::monitor::event::{Event, Outcome};
use crate::monitor::snapshot::Snapshot;
use crate::store::Store;
use crate::sync::lock;
use crate::time::{FOREVER, Nanos};

pub(super) struct Decision {
    pub log: u16,
    pub line: u32,
    pub arrived: Nanos,
    pub outcome: Outcome,
    pub wait: Nanos,
    /// The rule that refused the request, or delayed it longest.
    pub rule: Option<RuleName>,
    pub events: Vec<Event>,
}

#[derive(Clone)]
struct App {
    clock: Clock,
    /// The head of the last request that reached the app, until [`Engine::poll`] takes it.
    called_with: Rc<Cell<Option<Parts>>>,
}

impl Service<Request<Recorded>> for App {
    type Response = Response<String>;
    type Error = Infallible;
    type Future = Handling;

    fn poll_ready(&mut self, _cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Recorded>) -> Handling {
        let (mut head, Recorded { status, duration }) = request.into_parts();
        // The head is reused for the next request, and a `Ticket` left in it would keep this request's holds open.
        head.extensions.remove::<Ticket>();
        self.called_with.set(Some(head));
        let end = (duration > 0).then(|| self.clock.after(duration));
        Handling { status, end: end.map(|end| Box::pin(async move { end.reached().await }) as _) }
    }
}

struct Handling {
    status: StatusCode,
    end: Option<Pin<Box<dyn Future<Output = ()>>>>,
}

impl Future for Handling {
    type Output = Result<Response<String>, Infallible>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(end) = &mut self.end {
            ready!(end.as_mut().poll(cx));
        }
        let mut response = Response::new(String::new());
        *response.status_mut() = self.status;
        Poll::Ready(Ok(response))
    }
}

type Running = ResponseFuture<App, Recorded>;

struct Alarm {
    request: usize,
    woken: Arc<Mutex<VecDeque<usize>>>,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        lock(&self.woken).push_back(self.request);
    }
}

struct Engine {
    clock: ManualClock,
    called_with: Rc<Cell<Option<Parts>>>,
    spare: Option<Parts>,
    events: Arc<Mutex<Vec<Event>>>,
    woken: Arc<Mutex<VecDeque<usize>>>,
    running: HashMap<usize, Running>,
    /// The decisions from request number `reported` on, each with whether it is final yet.
    unreported: VecDeque<(Decision, bool)>,
    reported: usize,
}

/// Calls `report` for each request, in the order of their arrival.
pub(super) fn replay(
    policy: Policy,
    traffic: &Traffic,
    gauges: &BTreeMap<String, Gauge>,
    mut report: impl FnMut(&Decision) -> std::io::Result<()>,
) -> Result<Snapshot, Failure> {
    let mut engine = Engine {
        clock: ManualClock::new(),
        called_with: Rc::default(),
        spare: None,
        events: Arc::default(),
        woken: Arc::default(),
        running: HashMap::new(),
        unreported: VecDeque::new(),
        reported: 0,
    };
    engine.clock.advance_to(traffic.span().0);
    let requests = Requests::new(&policy, traffic);
    let events = Arc::clone(&engine.events);
    let layer = RateLimitLayer::builder(policy)
        .store(Store::memory())
        .clock(engine.clock.clone())
        .on_event(move |event| lock(&events).push(event.clone()))
        .build()?;
    let mut service = layer.layer(App {
        clock: engine.clock.clone().into(),
        called_with: Rc::clone(&engine.called_with),
    });

    let progress = progress("replaying".to_owned(), Some(traffic.len() as u64));
    for (number, recorded) in traffic.iter().enumerate() {
        if number % 4096 == 0 {
            progress.set_position(number as u64);
        }
        let request = requests.build(&recorded, engine.spare.take());
        engine.arrive(&recorded, request.extensions().get(), gauges);
        engine.poll(number, service.call(request));
        engine.report(&mut report)?;
    }
    engine.run_until(FOREVER);
    engine.report(&mut report)?;
    Ok(layer.snapshot())
}

impl Engine {
    fn arrive(
        &mut self,
        &traffic::Request { log, line, time: arrived, .. }: &traffic::Request<'_>,
        values: Option<&CustomValues>,
        gauges: &BTreeMap<String, Gauge>,
    ) {
        self.run_until(arrived);
        for gauge in gauges.values() {
            if let Some(reading) = values.and_then(|values| values.get(gauge.name())) {
                gauge.set(reading.replace(',', ".").parse().unwrap_or(f64::NAN));
                // The new reading may have made room for waiting requests.
                self.run_until(arrived);
            }
        }
        let decision = Decision {
            log,
            line,
            arrived,
            outcome: Outcome::Pass,
            wait: 0,
            rule: None,
            events: Vec::new(),
        };
        self.unreported.push_back((decision, false));
    }

    fn run_until(&mut self, time: Nanos) {
        while !self.running.is_empty() {
            let woken = lock(&self.woken).pop_front();
            match (woken, self.clock.next_wake().filter(|wake| *wake <= time)) {
                (Some(number), _) => {
                    if let Some(future) = self.running.remove(&number) {
                        self.poll(number, future);
                    }
                }
                (None, Some(wake)) => self.clock.advance_to(wake),
                (None, None) => break,
            }
        }
        // In a log of whole seconds, most requests have the time of the one before.
        if time > self.clock.now() {
            self.clock.advance_to(time);
        }
    }

    fn poll(&mut self, number: usize, mut future: Running) {
        let mut is_ready =
            |waker: &Waker| Pin::new(&mut future).poll(&mut Context::from_waker(waker)).is_ready();
        // Most requests finish at the first poll, so try a no-op waker before allocating an `Alarm`.
        let alarm = || Arc::new(Alarm { request: number, woken: Arc::clone(&self.woken) }).into();
        let is_done = is_ready(Waker::noop()) || is_ready(&alarm());
        let head = self.called_with.take();
        let was_called = head.is_some();
        if was_called {
            self.spare = head;
        }
        if let Some((decision, is_decided @ false)) =
            number.checked_sub(self.reported).and_then(|index| self.unreported.get_mut(index))
        {
            decision.events.append(&mut lock(&self.events));
            *is_decided = was_called || is_done;
            decision.wait = self.clock.now() - decision.arrived;
            let decisive = decision
                .events
                .iter()
                .filter(|event| !event.shadow)
                .max_by_key(|event| (event.reason.is_some(), event.wait));
            (decision.outcome, decision.rule) =
                decisive.map_or((Outcome::Pass, None), |event| (event.outcome(), Some(event.rule)));
        }
        if !is_done {
            self.running.insert(number, future);
        }
    }

    fn report(
        &mut self,
        report: &mut impl FnMut(&Decision) -> std::io::Result<()>,
    ) -> std::io::Result<()> {
        while let Some((decision, true)) = self.unreported.front() {
            report(decision)?;
            self.unreported.pop_front();
            self.reported += 1;
        }
        Ok(())
    }
}
