//! The flows of a slot queue, sorted for serving, dropping and forgetting. Each step takes logarithmic time.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use foldhash::HashMap;

use crate::time::Nanos;

/// One tenant's requests of one priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct FlowId {
    pub priority: i8,
    /// `None` for the shared flow: requests without a tenant, and tenants that have never been served.
    pub tenant: Option<u64>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Flow {
    /// The slot time that the flow has had, divided by its weight. The lowest is served first.
    pub virtual_time: u128,
    /// How long its requests have lately held a slot. 0 until one has ended.
    pub mean_slot_time: Nanos,
    pub waiting: usize,
    pub running: usize,
    /// The time from which the flow counts as backlogged: a whole `max_wait` after it last had no waiter.
    pub backlogged_at: Nanos,
    /// The id of its latest request that got a slot.
    pub last_served: u64,
    /// Whether the tenant has been served twice. A flood's one-off keys have not, and are forgotten first.
    pub has_returned: bool,
}

#[derive(Default)]
pub(super) struct Flows {
    all: HashMap<FlowId, Flow>,
    /// The flows with waiters, in the order in which they are served.
    by_turn: BTreeSet<(Reverse<i8>, u128, FlowId)>,
    /// The flows with waiters, in the order in which a full queue drops their waiters.
    by_length: BTreeSet<(i8, Reverse<usize>, FlowId)>,
    /// The flows with no requests, in the order in which they are forgotten.
    idle: BTreeSet<(bool, u64, FlowId)>,
}

impl Flows {
    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn get(&self, id: FlowId) -> Option<&Flow> {
        self.all.get(&id)
    }

    pub(super) fn next_to_serve(&self) -> Option<FlowId> {
        self.by_turn.first().map(|(.., id)| *id)
    }

    /// The longest queue of the lowest priority, and its length.
    pub(super) fn next_to_drop_from(&self) -> Option<(FlowId, usize)> {
        self.by_length.first().map(|(_, length, id)| (*id, length.0))
    }

    pub(super) fn forget_one(&mut self) {
        if let Some((.., id)) = self.idle.pop_first() {
            self.all.remove(&id);
        }
    }

    /// Changes a flow, which is made if it is new, and keeps the three sorted sets up to date.
    pub(super) fn change<R>(&mut self, id: FlowId, change: impl FnOnce(&mut Flow) -> R) -> R {
        let flow = self.all.entry(id).or_default();
        if flow.waiting > 0 {
            self.by_turn.remove(&(Reverse(id.priority), flow.virtual_time, id));
            self.by_length.remove(&(id.priority, Reverse(flow.waiting), id));
        } else if flow.running == 0 {
            self.idle.remove(&(flow.has_returned, flow.last_served, id));
        }
        let result = change(flow);
        if flow.waiting > 0 {
            self.by_turn.insert((Reverse(id.priority), flow.virtual_time, id));
            self.by_length.insert((id.priority, Reverse(flow.waiting), id));
        } else if flow.running == 0 {
            self.idle.insert((flow.has_returned, flow.last_served, id));
        }
        result
    }
}
