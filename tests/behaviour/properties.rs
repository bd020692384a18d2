//! Seeded random traffic against naive models that keep every event.

use std::time::Duration;

use fastrand::Rng;
use tower_sluice::{Limit, Rate, Reservation};

use crate::harness::*;

/// A turn in nanoseconds, and a cost.
type Event = (i128, i128);

#[derive(Clone, Copy, Debug)]
enum Model {
    Bucket { burst: i128, pays_later: bool },
    WarmUp(i128),
    Fixed { aligned: bool },
    Cells(i128),
    Log,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    model: Model,
    count: i128,
    period: i128,
}

impl Case {
    fn random(seed: u64, random: &mut Rng) -> Self {
        let burst = random.i128(3..12);
        let models = [
            Model::Bucket { burst, pays_later: false },
            Model::Bucket { burst, pays_later: true },
            Model::Bucket { burst: 0, pays_later: true },
            Model::WarmUp(burst * 300_000_000),
            Model::Fixed { aligned: false },
            Model::Fixed { aligned: true },
            Model::Cells([1, 4, 10][seed as usize % 3]),
            Model::Log,
        ];
        Self {
            model: models[seed as usize % models.len()],
            count: random.i128(3..14),
            period: random.i128(1..4) * 500_000_000,
        }
    }

    fn limit(self) -> Limit {
        let rate = Rate::new(self.count as u64, Duration::from_nanos(self.period as u64));
        match self.model {
            Model::Bucket { burst: 0, .. } => Limit::leaky_bucket(rate),
            Model::Bucket { burst, pays_later } => {
                Limit::token_bucket(rate).burst(burst as u64).pay_later(pays_later)
            }
            Model::WarmUp(time) => {
                Limit::token_bucket(rate).warm_up(Duration::from_nanos(time as u64))
            }
            Model::Fixed { aligned } => Limit::fixed_window(rate).aligned(aligned),
            Model::Cells(cells) => Limit::sliding_window(rate).cells(cells as u32),
            Model::Log => Limit::sliding_log(rate),
        }
    }

    /// How many nanoseconds a turn may be off: one tick of a bucket, or the rounding of floats.
    fn slack(self) -> i128 {
        match self.model {
            Model::Bucket { .. } => 1,
            Model::WarmUp(_) => 1000,
            _ => 0,
        }
    }

    fn fits(self, past: &[Event], (time, cost): Event) -> bool {
        let Self { count, period, .. } = self;
        let within = |is_alive: &dyn Fn(i128) -> bool| {
            cost + past
                .iter()
                .filter(|(turn, _)| is_alive(*turn))
                .map(|(_, cost)| cost)
                .sum::<i128>()
                <= count
        };
        match self.model {
            _ if past.last().is_some_and(|(turn, _)| *turn > time) => false,
            // Every span that ends here admits at most burst + rate · span.
            Model::Bucket { burst, pays_later } => {
                let mut taken = if pays_later { 0 } else { cost };
                past.iter().rev().all(|(turn, cost)| {
                    taken += cost;
                    (taken - burst) * period <= (time - turn) * count
                })
            }
            Model::WarmUp(warm_up) => {
                guava_free_at(past, period as f64 / count as f64, warm_up as f64) <= time as f64
            }
            Model::Fixed { aligned: true } => within(&|turn| turn / period == time / period),
            Model::Fixed { aligned: false } => {
                let opened = past.iter().fold(-period, |opened, (turn, _)| {
                    if *turn >= opened + period { *turn } else { opened }
                });
                within(&|turn| turn >= opened && time < opened + period)
            }
            Model::Cells(cells) => {
                within(&|turn| turn * cells / period + cells >= time * cells / period)
            }
            Model::Log => within(&|turn| turn + period > time),
        }
    }

    /// What still holds when some turns are cancelled and go unused.
    fn guarantee(self) -> Self {
        match self.model {
            Model::WarmUp(_) => {
                Self { model: Model::Bucket { burst: 0, pays_later: true }, ..self }
            }
            // A cancelled request may have opened the window, so its edges are not known.
            Model::Fixed { aligned: false } => {
                Self { model: Model::Log, count: 2 * self.count, ..self }
            }
            Model::Cells(_) => Self { model: Model::Log, ..self },
            _ => self,
        }
    }
}

/// Stored permits, spent in thin slices, each at the height of the ramp where it lies.
fn guava_free_at(past: &[Event], interval: f64, warm_up: f64) -> f64 {
    let most = warm_up / interval;
    let height = |stored: f64| interval * (1.0 + 2.0 * (2.0 * stored / most - 1.0).max(0.0));
    let (mut stored, mut free_at) = (most, 0.0_f64);
    for (turn, cost) in past {
        stored = most.min(stored + (*turn as f64 - free_at).max(0.0) / interval);
        let on_ramp = (stored - most / 2.0).clamp(0.0, *cost as f64);
        free_at = free_at.max(*turn as f64)
            + on_ramp * height(stored - on_ramp / 2.0)
            + (*cost as f64 - on_ramp) * interval;
        stored = (stored - *cost as f64).max(0.0);
    }
    free_at
}

fn pause(random: &mut Rng) -> u64 {
    [0, 0, random.u64(..200_000_000), random.u64(..900_000_000), random.u64(..3_000_000_000)]
        [random.usize(..5)]
}

#[test]
fn every_turn_and_retry_time_is_the_earliest_that_fits() {
    for seed in 0..160 {
        let random = &mut Rng::with_seed(seed);
        let case = Case::random(seed, random);
        let (limiter, clock) = limiter(manual(case.limit()));
        let (mut time, mut past, mut kept) = (0, Vec::new(), Vec::new());
        for _ in 0..120 {
            let (pause, cost) = (pause(random), random.u64(1..=3));
            clock.advance(Duration::from_nanos(pause));
            time += i128::from(pause);
            let (wait, is_taken) = if random.bool() {
                kept.push(now(limiter.reserve((), cost)).unwrap());
                (kept.last().and_then(Reservation::wait).unwrap(), true)
            } else {
                // The model never hears of a refusal, so one that changed anything would show later.
                limiter.try_acquire_sync((), cost).map_or_else(
                    |refusal| (refusal.retry_after().unwrap(), false),
                    |_| (Duration::ZERO, true),
                )
            };
            let (turn, cost) = (time + wait.as_nanos() as i128, cost.into());
            assert!(
                case.fits(&past, (turn + case.slack(), cost)),
                "seed {seed}, {case:?}: too early at {turn}"
            );
            assert!(
                wait.is_zero() || !case.fits(&past, (turn - 1 - case.slack(), cost)),
                "seed {seed}, {case:?}: too late at {turn}"
            );
            past.extend(is_taken.then_some((turn, cost)));
        }
    }
}

#[test]
fn the_guarantee_holds_with_waiting_and_cancelling() {
    for seed in 0..160 {
        let random = &mut Rng::with_seed(seed);
        let case = Case::random(seed, random);
        let (limiter, clock) = limiter(manual(case.limit()).max_wait(ms(5000)));
        let (mut time, mut reserved) = (0, Vec::<(Event, Reservation)>::new());
        for _ in 0..200 {
            let (pause, cost) = (pause(random) / 4, random.u64(1..=3));
            clock.advance(Duration::from_nanos(pause));
            time += i128::from(pause);
            let first_waiter = reserved.partition_point(|((turn, _), _)| *turn <= time);
            if first_waiter < reserved.len() && random.u8(..3) == 0 {
                drop(reserved.remove(random.usize(first_waiter..reserved.len())));
            } else if let Ok(reservation) = now(limiter.reserve((), cost)) {
                reserved.push((
                    (time + reservation.wait().unwrap().as_nanos() as i128, cost.into()),
                    reservation,
                ));
            }
        }
        let (events, guarantee): (Vec<_>, _) =
            (reserved.iter().map(|(event, _)| *event).collect(), case.guarantee());
        for (index, (turn, cost)) in events.iter().enumerate() {
            assert!(
                guarantee.fits(&events[..index], (turn + guarantee.slack(), *cost)),
                "seed {seed}, {case:?}: event {index}"
            );
        }
    }
}

#[test]
fn slots_go_first_in_first_out_and_never_past_the_limit() {
    for seed in 0..50 {
        let random = &mut Rng::with_seed(seed);
        let slots = random.u64(2..7);
        let (limiter, _) = limiter(manual(Limit::concurrency(slots)));
        let mut requests = Vec::new();
        for _ in 0..200 {
            if requests.is_empty() || random.bool() {
                let cost = random.u64(1..=2);
                requests.push((cost, Box::pin(limiter.acquire((), cost)), None));
            } else {
                drop(requests.remove(random.usize(..requests.len())));
            }
            let mut ahead = 0;
            for (cost, call, permit) in &mut requests {
                *permit = permit.take().or_else(|| poll(call).map(Result::unwrap));
                ahead += *cost;
                assert_eq!(permit.is_some(), ahead <= slots, "seed {seed}");
            }
        }
    }
}
