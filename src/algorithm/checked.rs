//! The list of algorithms.

use std::ops::Deref;

use super::adaptive::AdaptiveSlots;
use super::breaker::CircuitBreaker;
use super::bucket::Bucket;
use super::interface::{Numbers, Properties};
use super::shed::Shedding;
use super::slots::Slots;
use super::warm_up::WarmUp;
use super::window::{Shape, Window};

/// Gets an algorithm's own numbers out of a [`CheckedLimit`] that is known to be of its kind.
pub(crate) trait FromLimit {
    fn from_limit(limit: &CheckedLimit) -> Self;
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
                fn from_limit(limit: &CheckedLimit) -> Self {
                    match limit.params {
                        Params::$name(params) => params,
                        _ => unreachable!("a rule's plans and reloads keep its algorithm"),
                    }
                }
            }
        )*
    };
}

algorithms!(Bucket, WarmUp, Window, Slots, AdaptiveSlots, CircuitBreaker, Shedding);

/// A limit whose numbers have been checked. It derefs to its [`Properties`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CheckedLimit {
    pub params: Params,
    properties: Properties,
}

impl CheckedLimit {
    /// The same limit with other numbers.
    pub(crate) fn with_numbers(&self, numbers: Numbers) -> Self {
        let Numbers { count, period, capacity, anchor } = numbers;
        match self.params {
            Params::Bucket(bucket) => bucket.resized(count, period, capacity).into(),
            Params::WarmUp(warm_up) => WarmUp { count, period, ..warm_up }.into(),
            Params::Window(window) => window.resized(count, period, anchor).into(),
            Params::Slots(_) => Slots { count }.into(),
            Params::AdaptiveSlots(_) | Params::CircuitBreaker(_) | Params::Shedding(_) => *self,
        }
    }

    pub(crate) fn is_log(&self) -> bool {
        matches!(self.params, Params::Window(Window { shape: Shape::Log, .. }))
    }

    /// One instance's share of `whole`, which is this limit's or a plan's numbers: divided by
    /// `instances`, and rounded up.
    pub(crate) fn share_of(&self, whole: Numbers, instances: u64) -> Numbers {
        // A pay-later limit's capacity is its burst plus one request. Only the burst is divided.
        let on_top = u64::from(self.takes_any_cost).min(whole.capacity);
        let capacity = (whole.capacity - on_top).div_ceil(instances) + on_top;
        Numbers { count: whole.count.div_ceil(instances), capacity, ..whole }
    }
}

impl Deref for CheckedLimit {
    type Target = Properties;

    fn deref(&self) -> &Properties {
        &self.properties
    }
}
