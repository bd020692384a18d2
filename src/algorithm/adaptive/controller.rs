//! Placeholder: a fixed limit behind the controller's interface.

use crate::algorithm::interface::CallResult;
use crate::time::Nanos;

#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub min: u64,
    pub max: u64,
}

#[derive(Clone)]
pub(super) struct Controller {
    limit: u64,
}

impl Controller {
    pub(super) fn new(limit: u64, _now: Nanos) -> Self {
        Self { limit }
    }

    pub(super) fn limit(&self) -> u64 {
        self.limit
    }

    pub(super) fn unloaded_latency(&self) -> Option<Nanos> {
        None
    }

    pub(super) fn pass_time(&mut self, _now: Nanos, _in_flight: u64) {}

    pub(super) fn on_arrival(
        &mut self,
        _: Bounds,
        _now: Nanos,
        _in_flight: u64,
        _is_held_up: bool,
    ) {
    }

    pub(super) fn on_completion(
        &mut self,
        _: Bounds,
        _now: Nanos,
        _in_flight: u64,
        result: CallResult,
    ) {
        _ = result.held_for;
    }

    pub(super) fn keep_within(&mut self, bounds: Bounds) {
        self.limit = self.limit.clamp(bounds.min, bounds.max);
    }

    pub(super) fn restart_clock(&mut self, _now: Nanos) {}
}
