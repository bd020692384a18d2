//! The adaptive concurrency limit.

use tower_sluice::{Adaptive, Key, Limit, Reason, Refusal, Rule};

use crate::harness::*;

#[test]
fn a_full_limit_refuses_with_503_and_tells_no_quota() {
    let limit = Limit::adaptive(Adaptive::new().initial(2));
    let app = App::new([Rule::new("backend", Key::global(), limit)]);
    let answers = [(); 3].map(|()| app.answer(get("/")));
    assert_eq!(answers.each_ref().map(|answer| answer.status().as_u16()), [200, 200, 503]);
    assert_eq!(answers[2].extensions().get::<Refusal>().unwrap().reason(), Reason::Overloaded);
    assert!(answers.iter().all(|answer| header(answer, "ratelimit").is_empty()));
    assert_eq!(app.layer.snapshot().rules[0].adaptive_limit, Some(2));
}
