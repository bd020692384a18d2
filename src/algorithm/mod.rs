//! The arithmetic of every limit, a file for each. Nothing here reads a clock, locks or does I/O.

pub(crate) mod adaptive;
pub(crate) mod anchor;
pub(crate) mod block;
pub(crate) mod breaker;
pub(crate) mod bucket;
pub(crate) mod calendar;
pub(crate) mod checked;
pub(crate) mod fair_bucket;
pub(crate) mod interface;
pub(crate) mod learnt;
pub(crate) mod shed;
pub(crate) mod slots;
pub(crate) mod warm_up;
pub(crate) mod window;

pub(crate) use self::adaptive::AdaptiveSlots;
pub use self::anchor::Anchor;
pub(crate) use self::block::{Block, BlockSchedule};
pub(crate) use self::breaker::CircuitBreaker;
pub(crate) use self::bucket::{Bucket, FullAt};
pub(crate) use self::checked::{CheckedLimit, FromLimit, Params};
pub(crate) use self::fair_bucket::FairBucket;
pub(crate) use self::interface::{
    Algorithm, Booking, CallResult, Completion, Conversion, DateStep, HeldUntil, KeyState, Level,
    Moves, Numbers, Properties, Tenant, is_slower,
};
pub(crate) use self::learnt::{Evidence, Learnt};
pub(crate) use self::shed::{Credit, Shedding};
pub(crate) use self::slots::Slots;
pub(crate) use self::warm_up::WarmUp;
pub(crate) use self::window::{Shape, Window};
