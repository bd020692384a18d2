//! Sends recorded requests through a real layer on a manual clock.
//!
//! The futures are polled here, one at a time, so that each event is known to be that request's.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use http::{HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use tower_layer::Layer;
use tower_service::Service;

use super::traffic::{self, Traffic};
use super::{Failure, progress};
use crate::cli::columns::CustomValues;
use crate::service::ResponseFuture;
use crate::sync::lock;
use crate::time::{FOREVER, Nanos};
use crate::{Clock, Event, Gauge, ManualClock, Outcome, Policy, RateLimitLayer, Snapshot};

pub(super) struct Decision {
    pub log: u16,
    pub line: u32,
    pub arrived: Nanos,
    pub outcome: Outcome,
    pub wait: Nanos,
    /// The rule that refused it, or held it longest.
    pub rule: &'static str,
    pub events: Vec<Event>,
}

/// What the recorded app did, carried as the request's body.
struct Recorded {
    status: StatusCode,
    duration: Nanos,
}

#[derive(Clone)]
struct App {
    clock: Clock,
    was_called: Rc<Cell<bool>>,
}

impl Service<Request<Recorded>> for App {
    type Response = Response<String>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Response<String>, Infallible>>>>;

    fn poll_ready(&mut self, _cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Recorded>) -> Self::Future {
        self.was_called.set(true);
        let Recorded { status, duration } = request.into_body();
        let end = (duration > 0).then(|| self.clock.after(duration));
        Box::pin(async move {
            if let Some(end) = end {
                end.reached().await;
            }
            let mut response = Response::new(String::new());
            *response.status_mut() = status;
            Ok(response)
        })
    }
}

type Running = Pin<Box<ResponseFuture<App, Recorded>>>;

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
    was_called: Rc<Cell<bool>>,
    events: Arc<Mutex<Vec<Event>>>,
    woken: Arc<Mutex<VecDeque<usize>>>,
    running: HashMap<usize, Running>,
    /// From request number `reported` on, each with whether it is decided yet.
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
        was_called: Rc::default(),
        events: Arc::default(),
        woken: Arc::default(),
        running: HashMap::new(),
        unreported: VecDeque::new(),
        reported: 0,
    };
    engine.clock.advance_to(traffic.span().0);
    let requests = Requests::new(&policy, traffic, gauges);
    let events = Arc::clone(&engine.events);
    let layer = RateLimitLayer::builder(policy)
        .clock(engine.clock.clone())
        .on_event(move |event| lock(&events).push(event.clone()))
        .build()?;
    let mut service = layer.layer(App {
        clock: engine.clock.clone().into(),
        was_called: Rc::clone(&engine.was_called),
    });

    let progress = progress("replaying".to_owned(), Some(traffic.len() as u64));
    for (number, recorded) in traffic.iter().enumerate() {
        engine.run_until(recorded.time);
        let request = requests.build(&recorded);
        // A gauge in this row may have made room for those who wait.
        engine.run_until(recorded.time);
        let decision = Decision {
            log: recorded.log,
            line: recorded.line,
            arrived: recorded.time,
            outcome: Outcome::Pass,
            wait: 0,
            rule: "",
            events: Vec::new(),
        };
        engine.unreported.push_back((decision, false));
        engine.poll(number, Box::pin(service.call(request)));
        engine.report(&mut report)?;
        if number % 4096 == 0 {
            progress.set_position(number as u64);
        }
    }
    engine.run_until(FOREVER);
    engine.report(&mut report)?;
    Ok(layer.snapshot())
}

impl Engine {
    fn run_until(&mut self, time: Nanos) {
        while !self.running.is_empty() {
            let woken = lock(&self.woken).pop_front();
            match (woken, self.clock.next_wake().filter(|wake| *wake <= time)) {
                (Some(number), _) => self
                    .running
                    .remove(&number)
                    .into_iter()
                    .for_each(|future| self.poll(number, future)),
                (None, Some(wake)) => self.clock.advance_to(wake),
                (None, None) => break,
            }
        }
        self.clock.advance_to(time);
    }

    fn poll(&mut self, number: usize, mut future: Running) {
        let waker =
            Waker::from(Arc::new(Alarm { request: number, woken: Arc::clone(&self.woken) }));
        let is_done = future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready();
        let was_called = self.was_called.take();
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
                decisive.map_or((Outcome::Pass, ""), |event| (event.outcome(), event.rule));
        }
        if !is_done {
            self.running.insert(number, future);
        }
    }

    fn report(
        &mut self,
        report: &mut impl FnMut(&Decision) -> std::io::Result<()>,
    ) -> std::io::Result<()> {
        while let Some((decision, _)) = self.unreported.pop_front_if(|(_, is_decided)| *is_decided)
        {
            self.reported += 1;
            report(&decision)?;
        }
        Ok(())
    }
}

/// Turns what was recorded into requests.
struct Requests {
    columns: Vec<Use>,
    /// The forwarding header and its entries, where the log has the client's address in their place.
    hops: Option<(HeaderName, usize)>,
}

enum Use {
    Header(HeaderName),
    Custom(Arc<str>, Option<Gauge>),
    Nothing,
}

impl Requests {
    fn new(policy: &Policy, traffic: &Traffic, gauges: &BTreeMap<String, Gauge>) -> Self {
        let use_of = |column: &Arc<str>| match column.strip_prefix("custom:") {
            Some(name) => Use::Custom(
                name.into(),
                gauges.values().find(|gauge| gauge.name().eq_ignore_ascii_case(name)).cloned(),
            ),
            None => column.parse().map_or(Use::Nothing, Use::Header),
        };
        let client_ip = &policy.0.client_ip;
        let header = client_ip
            .header
            .as_str()
            .parse()
            .ok()
            .filter(|_| !traffic.has(client_ip.header.as_str()));
        Self {
            columns: traffic.columns.iter().map(use_of).collect(),
            hops: header.zip(client_ip.hops.filter(|hops| *hops <= 16)),
        }
    }

    fn build(&self, recorded: &traffic::Request<'_>) -> Request<Recorded> {
        let status =
            recorded.status.and_then(|status| status.try_into().ok()).unwrap_or(StatusCode::OK);
        let mut request =
            Request::new(Recorded { status, duration: recorded.duration.unwrap_or(0) });
        if !recorded.method.is_empty() {
            *request.method_mut() =
                Method::from_bytes(&recorded.method.to_ascii_uppercase()).unwrap_or_default();
        }
        if !recorded.path.is_empty() {
            *request.uri_mut() = uri(recorded.path);
        }
        request
            .extensions_mut()
            .insert(SocketAddr::new(recorded.address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), 0));
        if let Some(((header, hops), address)) = self.hops.as_ref().zip(recorded.address) {
            let entry = format!("{}{address},", if header == "forwarded" { "for=" } else { "" });
            request.headers_mut().insert(header, header_value(entry.repeat(*hops).as_bytes()));
        }
        for (column, value) in &recorded.fields {
            match &self.columns[usize::from(*column)] {
                Use::Header(name) => {
                    drop(request.headers_mut().try_append(name, header_value(value)))
                }
                Use::Custom(name, gauge) => {
                    let value = String::from_utf8_lossy(value).into_owned();
                    gauge.iter().for_each(|gauge| {
                        gauge.set(value.replace(',', ".").parse().unwrap_or(f64::NAN))
                    });
                    request
                        .extensions_mut()
                        .get_or_insert_default::<CustomValues>()
                        .0
                        .push((Arc::clone(name), value));
                }
                Use::Nothing => {}
            }
        }
        request
    }
}

/// A log may hold bytes that a request could not, so those are escaped.
fn uri(path: &[u8]) -> Uri {
    const UNSAFE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
    let escaped = || {
        format!("{}{}", if path.starts_with(b"/") { "" } else { "/" }, percent_encode(path, UNSAFE))
            .parse()
    };
    Uri::try_from(path)
        .ok()
        .filter(|uri| !uri.path().is_empty())
        .or_else(|| escaped().ok())
        .unwrap_or_default()
}

fn header_value(value: &[u8]) -> HeaderValue {
    let escaped = |_| HeaderValue::try_from(percent_encode(value, CONTROLS).to_string());
    HeaderValue::from_bytes(value).or_else(escaped).unwrap_or(HeaderValue::from_static(""))
}
