//! The list of algorithms.

use std::ops::Deref;

use super::breaker::CircuitBreaker;
use super::bucket::Bucket;
use super::interface::Properties;
use super::shed::Shedding;
use super::slots::Slots;
use super::warm_up::WarmUp;
use super::window::Window;
use crate::time::Nanos;

/// Gets an algorithm's own numbers out of a [`CheckedLimit`] that is known to be of its kind.
pub(crate) trait FromLimit {
    fn from_limit(limit: &CheckedLimit) -> &Self;
}

macro_rules! algorithms {
    ($($name:ident),*) => {
        /// The numbers of any algorithm.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Params {
            $($name($name)),*
        }

        $(
            impl From<$name> for CheckedLimit {
                fn from(params: $name) -> Self {
                    Self { params: Params::$name(params), properties: params.properties() }
                }
            }

            impl FromLimit for $name {
                #[inline]
                fn from_limit(limit: &CheckedLimit) -> &Self {
                    match &limit.params {
                        Params::$name(params) => params,
                        _ => unreachable!("a rule's plans and reloads keep its algorithm"),
                    }
                }
            }
        )*
    };
}

algorithms!(Bucket, WarmUp, Window, Slots, CircuitBreaker, Shedding);

/// A limit whose numbers have been checked. It derefs to its [`Properties`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CheckedLimit {
    pub params: Params,
    properties: Properties,
}

impl CheckedLimit {
    /// Tells apart the plans of one rule, which differ in nothing else.
    pub(crate) fn plan_id(&self) -> PlanId {
        (self.count, self.period, self.capacity)
    }

    /// One of `instances` equal parts of this limit, rounded up.
    #[cfg(feature = "redis")]
    pub(crate) fn share(&self, instances: u64) -> Self {
        let count = self.count.div_ceil(instances);
        match self.params {
            Params::Bucket(Bucket { period, burst, pay_later, .. }) => {
                Bucket::new(count, period, burst.div_ceil(instances), pay_later).into()
            }
            Params::WarmUp(whole) => WarmUp { count, ..whole }.into(),
            Params::Window(whole) => Window { count, ..whole }.into(),
            Params::Slots(_) => Slots { count }.into(),
            Params::CircuitBreaker(_) | Params::Shedding(_) => *self,
        }
    }
}

pub(crate) type PlanId = (u64, Nanos, u64);

impl Deref for CheckedLimit {
    type Target = Properties;

    #[inline]
    fn deref(&self) -> &Properties {
        &self.properties
    }
}
