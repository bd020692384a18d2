//! A seeded simulation of clients, a limit and a backend, on virtual time.
//!
//! Arrivals are open-loop: they do not slow down when the backend does. A client gives up after 20
//! times the mean work, and the backend does not notice, so it still does that work. Times are seconds.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use fastrand::Rng;

/// When the last of several instances starts.
const LATE_START: f64 = 60.0;
/// How long a client waits, and the length of a [`Span`], in units of the mean work.
const PATIENCE: f64 = 20.0;

/// A limit under test.
pub trait Gate {
    type Call;

    fn admit(&mut self, now: f64) -> Option<Self::Call>;
    /// The head of the response arrives.
    fn respond(&mut self, now: f64, call: &mut Self::Call, status: u16);
    /// The body has been read, or the client has left without a response.
    fn end(&mut self, now: f64, call: Self::Call);
    fn limit(&self) -> u64;
}

#[derive(Clone, Copy)]
pub struct Scenario {
    pub workers: usize,
    /// The mean time that a request needs a worker for. It is lognormal, with σ = 0.5.
    pub work: f64,
    /// Nine requests in ten are a hundred times quicker than the rest.
    pub is_mixed: bool,
    /// The requests offered, as a multiple of the capacity at the start.
    pub load: f64,
    pub duration: f64,
    pub measured_from: f64,
    /// Excess requests slow all the others down, and do not queue.
    pub shares_processor: bool,
    /// Excess requests are answered 503 at once, and do not queue.
    pub sheds: bool,
    /// From a time on: the number of workers, and how many times longer the work takes.
    pub changes: &'static [(f64, usize, f64)],
    pub instances: usize,
    /// How far apart the dates of the first and the last instance are.
    pub skew: f64,
    /// How many requests arrive together.
    pub burst: usize,
    /// How often a client tries again after a failure, about 100 ms later.
    pub retries: u8,
    /// Traffic that reaches the backend past the limit, as a multiple of the capacity.
    pub other_load: f64,
    /// A share of the responses, and the mean time for which their bodies are read.
    pub bodies: (f64, f64),
    /// A share of the requests, and the status that they get at once, whatever the load.
    pub faults: (f64, u16),
    /// The share of clients that hang up at once, before the backend has begun.
    pub hang_ups: f64,
}

pub const A: Scenario = Scenario {
    workers: 20,
    work: 0.05,
    is_mixed: false,
    load: 3.0,
    duration: 120.0,
    measured_from: 0.0,
    shares_processor: false,
    sheds: false,
    changes: &[],
    instances: 1,
    skew: 0.02,
    burst: 1,
    retries: 0,
    other_load: 0.0,
    bodies: (0.0, 0.0),
    faults: (0.0, 500),
    hang_ups: 0.0,
};
/// A, for a minute after a minute to learn in.
pub const WARM: Scenario = Scenario { measured_from: 60.0, ..A };
pub const A_SHARED: Scenario = Scenario { shares_processor: true, ..A };
pub const B: Scenario =
    Scenario { changes: &[(60.0, 10, 1.0), (120.0, 20, 1.0)], duration: 180.0, ..WARM };
pub const C: Scenario = Scenario { changes: &[(60.0, 20, 3.0)], duration: 180.0, ..WARM };
pub const D: Scenario = Scenario { is_mixed: true, work: 0.0545, load: 0.5, duration: 300.0, ..A };
pub const E: Scenario = Scenario { workers: 500, work: 0.02, duration: 30.0, ..A };
pub const F: Scenario = Scenario { workers: 8, work: 5.0, duration: 3600.0, ..A };
pub const G: Scenario = Scenario { instances: 4, duration: 600.0, ..WARM };
pub const H: Scenario = Scenario { load: 2.0, duration: 3600.0, measured_from: 3000.0, ..A };
pub const NEARLY_FULL: Scenario = Scenario { load: 0.85, duration: 300.0, ..A };

pub const STREAMS: Scenario = Scenario { bodies: (1.0, 0.5), ..WARM };
pub const SLOW_READERS: Scenario = Scenario { bodies: (0.02, 10.0), ..WARM };
pub const BURSTS: Scenario = Scenario { burst: 20, ..WARM };
pub const RETRIES: Scenario = Scenario { load: 1.5, retries: 2, ..WARM };
pub const OTHER_TRAFFIC: Scenario = Scenario { other_load: 0.5, ..WARM };
pub const STEADY_500: Scenario = Scenario { faults: (0.3, 500), ..WARM };
pub const STEADY_503: Scenario = Scenario { faults: (0.3, 503), ..WARM };
pub const HANG_UPS: Scenario = Scenario { hang_ups: 0.5, ..WARM };
pub const SHEDDING: Scenario = Scenario { sheds: true, ..WARM };
pub const OUTAGE: Scenario =
    Scenario { changes: &[(40.0, 0, 1.0), (60.0, 20, 1.0)], duration: 180.0, ..WARM };

#[derive(Debug, Default)]
pub struct Outcome {
    /// The work that clients got, over the capacity that other traffic left.
    pub goodput: f64,
    /// The latency of admitted requests, over the same percentile without load.
    pub median: f64,
    pub p99: f64,
    /// The shares of requests that the limit refused, and of admitted ones that failed.
    pub refused: f64,
    pub failed: f64,
    /// The longest time from the start or a change until three spans in a row each had 85% goodput,
    /// at no more than twice the unloaded mean latency.
    pub settled_in: f64,
    /// What the least served instance got of an equal share, in the second half.
    pub least_share: f64,
    /// The first instance's lowest limit, at the ends of the measured spans.
    pub lowest_limit: u64,
    pub spans: Vec<Span>,
}

/// Sums over 20 times the mean work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub limit: u64,
    pub capacity: f64,
    pub work_done: f64,
    /// In units of the unloaded mean.
    pub latency: f64,
    pub calls: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Change(usize),
    SpanEnd,
    Arrivals,
    OtherArrival,
    Retry(u8),
    BodyEnd(usize),
}

/// A heap of the earliest first. The bits of floats that are not negative sort as the floats do.
struct Agenda<T>(BinaryHeap<Reverse<(u64, T)>>);

impl<T: Ord> Agenda<T> {
    fn add(&mut self, time: f64, item: T) {
        self.0.push(Reverse((time.to_bits(), item)));
    }

    fn next_time(&self) -> f64 {
        self.0.peek().map_or(f64::INFINITY, |first| f64::from_bits(first.0.0))
    }

    fn take(&mut self) -> T {
        self.0.pop().unwrap().0.1
    }
}

struct Request<C> {
    call: Option<C>,
    is_answered: bool,
    instance: usize,
    retries: u8,
    start: f64,
    work: f64,
    slowdown: f64,
}

struct World<'a, G: Gate> {
    scenario: &'a Scenario,
    gates: Vec<G>,
    random: Rng,
    now: f64,
    events: Agenda<Event>,
    workers: usize,
    slowdown: f64,
    /// The work that a job running since the start would have had. Jobs end at a value of this.
    progress: f64,
    /// A job has the number of its request, unless it is other traffic.
    running: Agenda<Option<usize>>,
    queue: VecDeque<(f64, Option<usize>)>,
    requests: Vec<Request<G::Call>>,
    oldest_unanswered: usize,
    span: Span,
    spans: Vec<Span>,
    latencies: Vec<f64>,
    served: Vec<f64>,
    offered: f64,
    refused: f64,
    failed: f64,
}

fn lognormal(random: &mut Rng, sigma: f64) -> f64 {
    let normal = (2.0 * exponential(random)).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
    (sigma * normal - sigma * sigma / 2.0).exp()
}

fn exponential(random: &mut Rng) -> f64 {
    -(1.0 - random.f64()).ln()
}

fn percentile(values: &mut [f64], share: f64) -> f64 {
    let Some(last) = values.len().checked_sub(1) else { return f64::INFINITY };
    *values.select_nth_unstable_by((last as f64 * share) as usize, f64::total_cmp).1
}

impl Scenario {
    /// `new_gate` is given the date at which the simulation starts, by that instance's clock.
    pub fn run<G: Gate>(&self, seed: u64, new_gate: impl Fn(f64) -> G) -> Outcome {
        let mut random = Rng::with_seed(seed);
        let date = 1.8e9 + 1e4 * random.f64();
        let skew = |instance| self.skew * instance as f64 / (self.instances - 1).max(1) as f64;
        let mut world = World {
            scenario: self,
            gates: (0..self.instances).map(|instance| new_gate(date + skew(instance))).collect(),
            random,
            now: 0.0,
            events: Agenda(BinaryHeap::new()),
            workers: self.workers,
            slowdown: 1.0,
            progress: 0.0,
            running: Agenda(BinaryHeap::new()),
            queue: VecDeque::new(),
            requests: Vec::new(),
            oldest_unanswered: 0,
            span: Span::default(),
            spans: Vec::new(),
            latencies: Vec::new(),
            served: vec![0.0; self.instances],
            offered: 0.0,
            refused: 0.0,
            failed: 0.0,
        };
        world.events.add(0.0, Event::Arrivals);
        world.events.add(self.span(), Event::SpanEnd);
        if self.other_load > 0.0 {
            world.events.add(0.0, Event::OtherArrival);
        }
        for (index, change) in self.changes.iter().enumerate() {
            world.events.add(change.0, Event::Change(index));
        }
        while world.now <= self.duration {
            world.step();
        }
        world.outcome()
    }

    pub fn span(&self) -> f64 {
        PATIENCE * self.work
    }

    fn draw_work(&self, random: &mut Rng) -> f64 {
        if !self.is_mixed {
            return self.work * lognormal(random, 0.5);
        }
        let quick = self.work / (0.9 + 0.1 * 100.0);
        quick * lognormal(random, 0.1) * if random.f64() < 0.9 { 1.0 } else { 100.0 }
    }
}

impl<G: Gate> World<'_, G> {
    fn step(&mut self) {
        while self.requests.get(self.oldest_unanswered).is_some_and(|oldest| oldest.is_answered) {
            self.oldest_unanswered += 1;
        }
        let oldest = self.requests.get(self.oldest_unanswered);
        let give_up = oldest.map_or(f64::INFINITY, |oldest| oldest.start + self.scenario.span());
        let mut speed = 1.0;
        if self.scenario.shares_processor && self.running.0.len() > self.workers {
            speed = self.workers as f64 / self.running.0.len() as f64;
        }
        let job_end = self.now + (self.running.next_time() - self.progress).max(0.0) / speed;
        let next = self.events.next_time().min(give_up).min(job_end);
        self.progress += (next - self.now) * speed;
        let others = self.scenario.other_load * self.scenario.workers as f64;
        self.span.capacity += (next - self.now) * (self.workers as f64 - others);
        self.now = next;

        if next == job_end {
            if let Some(number) = self.running.take() {
                self.answer(number, Some(200));
            }
        } else if next == give_up {
            self.answer(self.oldest_unanswered, None);
        } else {
            let event = self.events.take();
            self.handle(event);
        }
        while (self.scenario.shares_processor || self.running.0.len() < self.workers)
            && let Some((work, number)) = self.queue.pop_front()
        {
            self.running.add(self.progress + work, number);
        }
    }

    fn handle(&mut self, event: Event) {
        let scenario = self.scenario;
        match event {
            Event::Change(index) => (_, self.workers, self.slowdown) = scenario.changes[index],
            Event::SpanEnd => {
                self.span.limit = self.gates[0].limit();
                self.spans.push(std::mem::take(&mut self.span));
                self.events.add((self.spans.len() + 1) as f64 * scenario.span(), event);
            }
            Event::Arrivals => {
                (0..scenario.burst).for_each(|_| self.arrive(scenario.retries));
                self.repeat(event, scenario.load / scenario.burst as f64);
            }
            Event::OtherArrival => {
                self.queue.push_back((scenario.draw_work(&mut self.random) * self.slowdown, None));
                self.repeat(event, scenario.other_load);
            }
            Event::Retry(retries) => self.arrive(retries),
            Event::BodyEnd(number) => self.end(number),
        }
    }

    fn repeat(&mut self, event: Event, load: f64) {
        let mean_gap = self.scenario.work / self.scenario.workers as f64 / load;
        self.events.add(self.now + mean_gap * exponential(&mut self.random), event);
    }

    fn arrive(&mut self, retries: u8) {
        let scenario = self.scenario;
        let instance = self.random.usize(..scenario.instances);
        if instance > 0 && instance == scenario.instances - 1 && self.now < LATE_START {
            return;
        }
        let weight = f64::from(self.now >= scenario.measured_from);
        self.offered += weight;
        let Some(call) = self.gates[instance].admit(self.now) else {
            self.refused += weight;
            return self.retry(retries);
        };
        if self.random.f64() < scenario.hang_ups {
            return self.gates[instance].end(self.now, call);
        }
        let (number, start, slowdown) = (self.requests.len(), self.now, self.slowdown);
        let (call, work) = (Some(call), scenario.draw_work(&mut self.random) * slowdown);
        let request =
            Request { call, is_answered: false, instance, retries, start, work, slowdown };
        self.requests.push(request);
        if self.random.f64() < scenario.faults.0 {
            self.answer(number, Some(scenario.faults.1));
        } else if scenario.sheds && self.running.0.len() + self.queue.len() >= self.workers {
            self.answer(number, Some(503));
        } else {
            self.queue.push_back((work, Some(number)));
        }
    }

    fn retry(&mut self, retries: u8) {
        if let Some(left) = retries.checked_sub(1) {
            self.events.add(self.now + 0.05 + 0.1 * self.random.f64(), Event::Retry(left));
        }
    }

    /// With no status, the client gives up.
    fn answer(&mut self, number: usize, status: Option<u16>) {
        let (scenario, request) = (self.scenario, &mut self.requests[number]);
        if std::mem::replace(&mut request.is_answered, true) {
            return;
        }
        if let Some(status) = status {
            self.gates[request.instance].respond(self.now, request.call.as_mut().unwrap(), status);
        }
        let is_measured = self.now >= scenario.measured_from;
        // Quick failures are left out, as they would flatter the latency.
        if matches!(status, None | Some(200)) {
            let latency = (self.now - request.start) / request.slowdown;
            self.span.latency += latency / scenario.work;
            self.span.calls += 1.0;
            self.latencies.extend(is_measured.then_some(latency));
        }
        if status == Some(200) {
            self.span.work_done += request.work;
            self.served[request.instance] += f64::from(self.now > scenario.duration / 2.0);
            if self.random.f64() < scenario.bodies.0 {
                let end = self.now + scenario.bodies.1 * lognormal(&mut self.random, 0.5);
                return self.events.add(end, Event::BodyEnd(number));
            }
        } else {
            self.failed += f64::from(is_measured);
            let retries = request.retries;
            self.retry(retries);
        }
        self.end(number);
    }

    fn end(&mut self, number: usize) {
        let request = &mut self.requests[number];
        self.gates[request.instance].end(self.now, request.call.take().unwrap());
    }

    fn outcome(mut self) -> Outcome {
        let scenario = self.scenario;
        let mut unloaded: Vec<_> =
            (0..50_000).map(|_| scenario.draw_work(&mut self.random)).collect();
        let spans_from = |time: f64| &self.spans[(time / scenario.span()).round() as usize..];
        let is_good = |span: &Span| {
            span.work_done >= 0.85 * span.capacity && span.latency <= 2.0 * span.calls
        };
        let settled_in = |time: f64| {
            let spans = spans_from(time).windows(3).position(|three| three.iter().all(is_good));
            spans.map_or(f64::INFINITY, |spans| spans as f64 * scenario.span())
        };
        // A backend with no workers has nothing to settle at.
        let changes = scenario.changes.iter().filter(|change| change.1 > 0).map(|change| change.0);
        let late_start = (scenario.instances > 1).then_some(LATE_START);
        let measured = spans_from(scenario.measured_from);
        let total = |part: fn(&Span) -> f64| measured.iter().map(part).sum::<f64>();
        let equal_share = self.served.iter().sum::<f64>().max(1.0) / scenario.instances as f64;
        Outcome {
            goodput: total(|span| span.work_done) / total(|span| span.capacity),
            median: percentile(&mut self.latencies, 0.5) / percentile(&mut unloaded, 0.5),
            p99: percentile(&mut self.latencies, 0.99) / percentile(&mut unloaded, 0.99),
            refused: self.refused / self.offered,
            failed: self.failed / (self.offered - self.refused),
            settled_in: changes.chain(late_start).map(settled_in).fold(settled_in(0.0), f64::max),
            least_share: percentile(&mut self.served, 0.0) / equal_share,
            lowest_limit: measured.iter().map(|span| span.limit).min().unwrap(),
            spans: self.spans,
        }
    }
}
