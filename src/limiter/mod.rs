//! Taking a request through its limits: wait, give back, settle. Nothing here knows HTTP.

mod gate;
mod handle;
mod hold;
#[cfg(feature = "stream")]
mod paced;
mod passage;
mod permit;
mod quota;
mod refusal;
#[cfg(feature = "redis")]
mod remote;
mod reservation;
mod site;
mod step;

pub(crate) use gate::Gate;
pub use handle::Limiter;
#[cfg(feature = "stream")]
pub use paced::Paced;
pub(crate) use passage::{Passage, Progress, USUAL_GATES};
pub(crate) use permit::Admitted;
pub use permit::Permit;
pub(crate) use quota::Quota;
pub use quota::Usage;
pub use refusal::Refusal;
pub(crate) use refusal::Wording;
pub(crate) use reservation::Caller;
pub use reservation::Reservation;
pub(crate) use site::{Options, Site};
