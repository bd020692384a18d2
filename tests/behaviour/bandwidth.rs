//! Pacing a body by its bytes.

use std::convert::Infallible;

use bytes::Bytes;
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Full, StreamBody};
use tokio::time::Instant;
use tower_sluice::{Clock, Limit, Limiter, Rate, Refusal, Rule};

use crate::harness::*;

fn bandwidth(rule: Rule) -> Limiter {
    Limiter::builder(rule).clock(Clock::tokio()).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn chunks_of_any_size_arrive_whole_at_the_rate() {
    let rate = Rate::per_second(100_000);
    for (limit, milliseconds) in [
        (Limit::token_bucket(rate), 4000),
        (Limit::token_bucket(rate).burst(1000), 4990),
        (Limit::leaky_bucket(rate), 4900),
    ] {
        let content: Bytes = (0..500_000_u32).map(|number| (number % 251) as u8).collect();
        let chunks =
            [0..0, 0..10_000, 10_000..500_000].map(|range| Frame::data(content.slice(range)));
        let trailers =
            Frame::trailers([(http::header::ETAG, "1".parse().unwrap())].into_iter().collect());
        let frames = chunks.into_iter().chain([trailers]).map(Ok::<_, Infallible>);
        let (body, started) = (StreamBody::new(futures_util::stream::iter(frames)), Instant::now());
        let collected = bandwidth(manual(limit)).pace_body((), body).collect().await.unwrap();
        assert_eq!((started.elapsed(), collected.trailers().unwrap().len()), (ms(milliseconds), 1));
        assert_eq!(collected.to_bytes(), content);
    }
}

#[tokio::test(start_paused = true)]
async fn bodies_of_one_key_share_its_rate_and_know_their_length() {
    let (limiter, started) = (bandwidth(manual(bucket(1000))), Instant::now());
    let mut bodies =
        ["a", "a", "b"].map(|key| limiter.pace_body(key, Full::new(Bytes::from(vec![0; 3000]))));
    bodies[0].frame().await.unwrap().unwrap();
    assert_eq!((bodies[0].size_hint().exact(), bodies[0].is_end_stream()), (Some(2000), false));
    futures_util::future::try_join_all(bodies.map(BodyExt::collect)).await.unwrap();
    assert_eq!(started.elapsed(), ms(5000));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_the_body_s_error() {
    let limiter = bandwidth(manual(bucket(1000)).max_wait(ms(10)));
    let error =
        limiter.pace_body((), Full::new(Bytes::from(vec![0; 3000]))).collect().await.unwrap_err();
    assert!(error.is::<Refusal>());
}

#[tokio::test(start_paused = true)]
async fn bodies_are_finished_past_max_waiters_and_after_close() {
    let limiter = bandwidth(manual(bucket(1000)));
    let download = |key| {
        let body = limiter.pace_body(key, Full::new(Bytes::from(vec![0; 3000])));
        tokio::spawn(async { body.collect().await.map(|body| body.to_bytes().len()).ok() })
    };
    let downloads: Vec<_> = (0..11_000).map(download).collect();
    tokio::time::sleep(ms(500)).await;
    assert_eq!(limiter.snapshot().rules[0].waiting, 11_000);
    limiter.close();
    for download in downloads {
        assert_eq!(download.await.unwrap(), Some(3000));
    }
}
