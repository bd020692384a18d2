//! The adaptive limit: in simulations beside tower-acc's algorithms, and its cost beside fixed slots.

#[path = "../../tests/behaviour/adaptive/layer_gate.rs"]
mod layer_gate;
#[path = "../../tests/support/simulation.rs"]
mod simulation;

use std::fmt::Write;
use std::hint::black_box;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tower::{Layer, Service};
use tower_acc::{Aimd, Algorithm, Gradient2, Vegas};
use tower_sluice::{Adaptive, Limit, Limiter};

use self::layer_gate::LayerGate;
use self::simulation::*;
use crate::layers::{DIRECT, bare, ours};
use crate::measure::{compare, median, time_each};

const SEEDS: u64 = 5;

const SCENARIOS: [(&str, Scenario); 25] = [
    ("A", A),
    ("A, shared processor", A_SHARED),
    ("B", B),
    ("C", C),
    ("D", D),
    ("E", E),
    ("F", F),
    ("G", G),
    ("H", H),
    ("85% load", NEARLY_FULL),
    ("streams", STREAMS),
    ("slow readers", SLOW_READERS),
    ("bursts", BURSTS),
    ("bursts at half load", Scenario { load: 0.5, ..BURSTS }),
    ("retries", RETRIES),
    ("other traffic", OTHER_TRAFFIC),
    ("steady 500s", STEADY_500),
    ("steady 503s", STEADY_503),
    ("hang-ups", HANG_UPS),
    ("shedding backend", SHEDDING),
    ("outage", OUTAGE),
    ("110% load", Scenario { load: 1.1, ..WARM }),
    ("cold slow pool", Scenario { workers: 500, work: 5.0, load: 0.5, duration: 600.0, ..A }),
    ("16 instances", Scenario { instances: 16, ..G }),
    ("dates 4 s apart", Scenario { skew: 4.0, ..G }),
];

/// One of tower-acc's algorithms. Its layer reads the real clock and queues without bound, so this
/// feeds the algorithm as that layer does, and refuses what does not fit. 5xx responses are errors.
struct Peer<A> {
    algorithm: A,
    in_flight: usize,
}

impl<A: Algorithm> Peer<A> {
    fn new(algorithm: A) -> Self {
        Self { algorithm, in_flight: 0 }
    }

    fn release(&mut self, latency: f64, is_error: bool, is_cancelled: bool) {
        self.in_flight -= 1;
        let latency = Duration::from_secs_f64(latency);
        self.algorithm.update(latency, self.in_flight, is_error, is_cancelled);
    }
}

impl<A: Algorithm> Gate for Peer<A> {
    /// When it began, until its slot is freed. tower-acc frees it with the response's head.
    type Call = Option<f64>;

    fn admit(&mut self, now: f64) -> Option<Option<f64>> {
        let fits = self.in_flight < self.algorithm.max_concurrency();
        self.in_flight += usize::from(fits);
        fits.then_some(Some(now))
    }

    fn respond(&mut self, now: f64, call: &mut Option<f64>, status: u16) {
        self.release(now - call.take().unwrap(), status >= 500, false);
    }

    fn end(&mut self, now: f64, call: Option<f64>) {
        if let Some(start) = call {
            self.release(now - start, false, true);
        }
    }

    fn limit(&self) -> u64 {
        self.algorithm.max_concurrency() as u64
    }
}

/// Prints the median over the seeds of each figure, and then the worst.
fn report<T: Gate>(name: &str, scenario: &Scenario, new_gate: impl Fn(f64) -> T) {
    let outcomes: Vec<_> = (1..=SEEDS).map(|seed| scenario.run(seed, &new_gate)).collect();
    let figure = |of: fn(&Outcome) -> f64, worse: fn(f64, f64) -> f64, digits: usize| {
        let values: Vec<_> = outcomes.iter().map(of).collect();
        let worst = values.iter().copied().reduce(worse).unwrap();
        format!("{:.digits$} ({worst:.digits$})", median(values))
    };
    println!(
        "  {name:<10}{:>14}{:>15}{:>13}{:>15}{:>15}{:>13}{:>13}{:>13}",
        figure(|outcome| 100.0 * outcome.goodput, f64::min, 1),
        figure(|outcome| outcome.median, f64::max, 2),
        figure(|outcome| outcome.p99, f64::max, 2),
        figure(|outcome| 100.0 * outcome.refused, f64::max, 2),
        figure(|outcome| 100.0 * outcome.failed, f64::max, 1),
        figure(|outcome| outcome.settled_in, f64::max, 0),
        figure(|outcome| outcome.least_share, f64::min, 2),
        figure(|outcome| outcome.lowest_limit as f64, f64::min, 0),
    );
}

pub fn simulations() {
    println!("The median of {SEEDS} seeds, and the worst in brackets.");
    println!(
        "{:>26}{:>15}{:>13}{:>15}{:>15}{:>13}{:>13}{:>13}",
        "goodput %",
        "median",
        "p99",
        "refused %",
        "failed %",
        "settled s",
        "least share",
        "low limit"
    );
    for (name, scenario) in &SCENARIOS {
        println!("{name}");
        report("ours", scenario, LayerGate::new);
        // All get bounds of 1 to 1,000. Two of them would otherwise stay between 20 and 200.
        let aimd = || Aimd::builder().min_limit(1).max_limit(1000).build();
        let gradient = || Gradient2::builder().min_limit(1).max_limit(1000).build();
        report("AIMD", scenario, |_| Peer::new(aimd()));
        report("Gradient2", scenario, |_| Peer::new(gradient()));
        report("Vegas", scenario, |_| Peer::new(Vegas::builder().build()));
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/adaptive.svg");
    std::fs::write(path, picture(&B.run(1, LayerGate::new).spans)).unwrap();
    println!("Drew docs/adaptive.svg.");
}

/// The limit and the latency in scenario B, whose spans are a second long. Both begin off the chart.
fn picture(spans: &[Span]) -> String {
    let x = |second: usize| 50.0 + 3.8 * second as f64;
    let slots = |slots: f64| 220.0 - 3.0 * slots;
    let times = |times: f64| 350.0 - 30.0 * times;
    let mut svg = String::from(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 760 385' font-family='sans-serif' \
         font-size='13' fill='#444'>\n<title>The adaptive limit follows a change in capacity</title>\n\
         <rect width='760' height='385' fill='#fff'/>\n\
         <text x='50' y='24'><tspan fill='#0b62c4' font-weight='bold'>The limit</tspan>, and the \
         backend's workers (dashed). Its dips and spikes are experiments.</text>\n\
         <text x='50' y='250'><tspan fill='#b4500a' font-weight='bold'>Mean latency</tspan>, as a \
         multiple of the unloaded one</text>\n",
    );
    let levels = [0.0, 20.0, 40.0, 60.0].map(|level| (level, slots(level)));
    for (level, y) in levels.into_iter().chain([0.0, 1.0, 2.0, 3.0].map(|at| (at, times(at)))) {
        writeln!(svg, "<path d='M50 {y}H734' stroke='#e3e3e3'/>").unwrap();
        writeln!(svg, "<text x='42' y='{}' text-anchor='end'>{level}</text>", y + 4.0).unwrap();
    }
    for second in (0..=spans.len()).step_by(30) {
        writeln!(svg, "<text x='{}' y='372' text-anchor='middle'>{second} s</text>", x(second))
            .unwrap();
    }
    let mut line = |style: &str, y: &dyn Fn(&Span) -> f64| {
        let point = |(index, span)| format!("{:.1},{:.1}", x(index + 1), y(span));
        let points = spans.iter().enumerate().map(point).collect::<Vec<_>>().join(" ");
        writeln!(svg, "<polyline fill='none' stroke-width='1.8' {style} points='{points}'/>")
            .unwrap();
    };
    line("stroke='#555' stroke-dasharray='5 4'", &|span| slots(span.capacity));
    line("stroke='#0b62c4'", &|span| slots(span.limit.min(60) as f64));
    line("stroke='#b4500a'", &|span| times((span.latency / span.calls).min(3.0)));
    svg + "</svg>\n"
}

/// Each ratio is the time under an adaptive rule over the time under fixed slots.
pub fn cost() {
    const CALLS: usize = 200_000;
    let layer = |slots: &str| {
        let policy = format!("[[rule]]\nname = 'backend'\nkey = 'global'\nconcurrency = {slots}");
        let mut service = ours(&policy).build().unwrap().layer(bare());
        move || {
            let cx = &mut Context::from_waker(Waker::noop());
            // Making the requests is not timed.
            let batch = |_| {
                let requests: Vec<_> = (0..50).map(|client| DIRECT.request(client)).collect();
                time_each(requests.len(), || {
                    for request in requests {
                        assert!(service.poll_ready(cx).is_ready());
                        let answer = std::pin::pin!(service.call(request)).poll(cx);
                        assert!(
                            matches!(answer, Poll::Ready(Ok(answer)) if answer.status() == 200)
                        );
                    }
                })
            };
            median((0..1000).map(batch).collect())
        }
    };
    let limiter = |limit: Limit| {
        let limiter = Limiter::new(limit).unwrap();
        move || {
            time_each(CALLS, || {
                (0..CALLS).for_each(|_| drop(black_box(limiter.try_acquire_sync((), 1).unwrap())));
            })
        }
    };
    compare("layer: fixed against adaptive", 15, layer("20"), layer("'adaptive'"));
    let (fixed, adaptive) = (Limit::concurrency(20), Limit::adaptive(Adaptive::new()));
    compare("Limiter: fixed against adaptive", 15, limiter(fixed), limiter(adaptive));
}
