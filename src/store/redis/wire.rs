//! The bytes that go to the script. Unlike stored values these are no format to keep:
//! each release sends its own script.

use bytes::BufMut;
use smallvec::SmallVec;

use super::script::{Part, Parts};
use crate::algorithm::Params;
use crate::algorithm::calendar::Calendar;
use crate::algorithm::window::Shape;
use crate::config::AnchorSource;
use crate::store::remote::command::{Action, BatchCommands, Command, Terms};
use crate::time::Nanos;

/// The most window edges in a command. A waiter whose turn lies beyond them asks again when it comes.
const MAX_EDGES: usize = 64;

/// What `script/fast_path.lua` may decide of a command.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FastPath {
    Nothing,
    Passes,
    PassesAndRefusals,
}

/// A batch as the script's arguments.
pub(super) struct Arguments {
    /// What the script needs for it.
    pub parts: Parts,
    commands: Vec<u8>,
    items: Vec<u8>,
    /// The keys that follow the batch's own, each as its bucket's index and a tenant. `None` stands for all
    /// new tenants together.
    tenant_keys: Vec<(usize, Option<u64>)>,
}

fn micros(time: Nanos) -> u64 {
    time / 1_000
}

impl Arguments {
    /// `date` is the server's, as far as it is known here.
    pub(super) fn of(batch: &BatchCommands<'_>, date: &dyn Fn() -> Nanos) -> Self {
        let mut arguments = Self {
            parts: Parts::default(),
            commands: Vec::with_capacity(144 * batch.commands.len()),
            items: Vec::with_capacity(8 * batch.items.len()),
            tenant_keys: Vec::new(),
        };
        let write = |command| arguments.write_command(command, batch.keys.len(), date);
        let offsets: SmallVec<[usize; 8]> = batch.commands.iter().map(write).collect();
        // Lua counts from 1.
        for item in &batch.items {
            arguments.items.put_u16_le(item.key as u16 + 1);
            arguments.items.put_u32_le(offsets[item.command] as u32 + 1);
            arguments.items.put_u16_le(item.times as u16);
        }
        let has_long_logs = batch.keys.iter().any(|(_, is_long_log)| *is_long_log);
        if fast_path(&batch.commands[0]) != FastPath::Nothing && !has_long_logs {
            arguments.parts.add(Part::FastPath);
        }
        arguments
    }

    /// With a `time`, the script takes that in place of the server's.
    pub(super) fn into_command(
        self,
        batch: &BatchCommands<'_>,
        prefix: &str,
        by_hash: bool,
        time: Option<Nanos>,
    ) -> redis::Cmd {
        let ((verb, script), keys) = (self.parts.script().call(by_hash), &batch.keys);
        let bytes = 64 + script.len() + 80 * keys.len() + self.commands.len() + self.items.len();
        let mut command = redis::Cmd::with_capacity(keys.len() + 7, bytes);
        command.arg(verb).arg(script).arg(keys.len() + self.tenant_keys.len());
        let mut text = Vec::with_capacity(128);
        for (name, _) in keys {
            text.clear();
            name.write(&mut text);
            command.arg(&text[..]);
        }
        // The braces put a tenant's key in its bucket's cluster slot.
        for (bucket, tenant) in self.tenant_keys {
            text.clear();
            text.extend_from_slice(prefix.as_bytes());
            text.push(b'{');
            keys[bucket].0.write(&mut text);
            let tenant = tenant.map_or_else(|| "strangers".to_owned(), |id| format!("{id:016x}"));
            text.extend_from_slice(b"}:");
            text.extend_from_slice(tenant.as_bytes());
            command.arg(&text[..]);
        }
        command.arg(&self.commands[..]).arg(&self.items[..]);
        if keys.iter().any(|(_, is_long_log)| *is_long_log) {
            text.clear();
            text.extend(keys.iter().map(|(_, is_long_log)| if *is_long_log { b'L' } else { b'-' }));
            command.arg(&text[..]);
        }
        command.arg(time.map(micros));
        command
    }

    /// Returns where it begins. `script/main.lua` reads it.
    fn write_command(
        &mut self,
        command: &Command,
        own_keys: usize,
        date: &dyn Fn() -> Nanos,
    ) -> usize {
        let Command { action, ends_call, limit, lease, age, cost, .. } = command;
        let (algorithm, size) = match limit.params {
            Params::Bucket(bucket) => (Part::Bucket, bucket.burst as f64),
            Params::WarmUp(warm_up) => (Part::WarmUp, warm_up.warm_up.div_ceil(1_000) as f64),
            Params::Window(window) => match window.shape {
                Shape::Cells(cells) => (Part::Window, cells.into()),
                Shape::Log => (Part::Window, 0.0),
                Shape::FromFirstRequest => (Part::Window, -1.0),
                Shape::Aligned => (Part::Window, -2.0),
                Shape::Months(_) => (Part::Window, -3.0),
            },
            _ => (Part::Slots, 0.0),
        };
        let (operation, arguments) = operation(action, limit.has_slots());
        let (extras, offset) = (self.extras(command, own_keys, date), self.commands.len());
        let period = if limit.has_rate() { limit.period } else { *lease };
        // A limit of 0 is refused before it gets here, but may still be reset.
        let [count, period] = [limit.count.max(1), period.div_ceil(1_000)].map(|it| it as f64);
        // What the fast path reads comes first. It ends in the fields from `skew` to `size` of a plain value.
        let out = &mut self.commands;
        out.put_slice(&[(*ends_call).into(), algorithm as u8 + 1, limit.takes_any_cost.into()]);
        out.put_u8(fast_path(command) as u8);
        let numbers = [count, period, size, *cost as f64, 0.0, 0.0, 0.0, count, period, size];
        out.put_slice(numbers.map(f64::to_le_bytes).as_flattened());
        out.put_slice(&[operation, command.tenant.is_some().into(), extras.len() as u8]);
        out.put_f64_le(micros(*age) as f64);
        out.put_slice(arguments.map(f64::to_le_bytes).as_flattened());
        extras.iter().for_each(|number| out.put_f64_le(*number));
        self.parts.add(algorithm);
        if operation > 2 {
            self.parts.add(Part::Writes);
        }
        if command.tenant.is_some() {
            self.parts.add(Part::Fair);
        }
        if command.has_holds {
            self.parts.add(Part::Holds);
        }
        offset
    }

    /// The lease of holds, the calendar, and what a strike, a fair share or a report needs. Mostly empty.
    fn extras(&mut self, command: &Command, own_keys: usize, date: &dyn Fn() -> Nanos) -> Vec<f64> {
        let (phase, edges) = calendar(command, date);
        let schedule = |is_room_certain: bool| {
            let Some(schedule) = &command.block_for else { return Vec::new() };
            let times = std::iter::once(&schedule.memory).chain(&*schedule.times);
            let times = times.map(|time| time.div_ceil(1_000));
            std::iter::once(is_room_certain.into()).chain(times).collect()
        };
        let rest: Vec<u64> = match (command.tenant, command.action) {
            (Some(tenant), _) => {
                let [own, new] = [Some(tenant.id), None]
                    .map(|id| (own_keys + self.tenant_key(tenant.key, id) + 1) as u64);
                vec![tenant.weight.into(), own, new]
            }
            (_, Action::Take(terms)) => schedule(terms.is_room_certain),
            (_, Action::Block { is_strike: true, .. }) => schedule(true),
            (_, Action::ReportSlots(_)) => command
                .waiters
                .iter()
                .flat_map(|(number, cost)| [(*number).into(), *cost])
                .collect(),
            _ => Vec::new(),
        };
        let has_anchor = command.limit.anchor.is_some() && can_open_window(command);
        let anchor = if has_anchor { 1 + command.anchor_source as u64 } else { 0 };
        let lease = if command.has_holds { micros(command.lease) } else { 0 };
        let head = [lease, anchor, micros(phase), edges.len() as u64];
        if head == [0; 4] && rest.is_empty() {
            return Vec::new();
        }
        let numbers = head.into_iter().chain(edges.into_iter().map(micros)).chain(rest);
        numbers.map(|number| number as f64).collect()
    }

    fn tenant_key(&mut self, bucket: usize, tenant: Option<u64>) -> usize {
        self.tenant_keys.iter().position(|key| *key == (bucket, tenant)).unwrap_or_else(|| {
            self.tenant_keys.push((bucket, tenant));
            self.tenant_keys.len() - 1
        })
    }
}

/// The action's number in `script/start.lua`, and its arguments.
fn operation(action: &Action, has_slots: bool) -> (u8, [f64; 6]) {
    let terms = |terms: Terms| {
        let most = if has_slots { terms.max_held } else { terms.max_abandoned };
        [micros(terms.max_wait), terms.room, most, terms.prefetch, terms.holder, 0]
    };
    let (operation, arguments) = match *action {
        Action::Take(asked) => (1, terms(asked)),
        Action::Peek(asked) => (2, terms(asked)),
        Action::GiveBack { booking, previous, hold } => {
            let entry = hold.entry.into();
            (3, [booking.turn, booking.epoch, hold.holder, entry, previous.at, previous.cost])
        }
        Action::Settle { booking, actual, hold } => {
            (4, [booking.turn, booking.epoch, hold.holder, hold.entry.into(), actual, 0])
        }
        Action::Reset => (5, [0; 6]),
        Action::Unblock => (10, [0; 6]),
        Action::Raise => (11, [0; 6]),
        Action::Block { time, .. } => (6, [time.div_ceil(1_000), 0, 0, 0, 0, 0]),
        Action::RenewHolds { holder } => (7, [holder, 0, 0, 0, 0, 0]),
        Action::ReportSlots(report) => {
            let [holder, held, requested] =
                [report.holder, report.held, report.requested].map(|it| it as f64);
            return (8, [holder, report.change as f64, held, requested, 0.0, 0.0]);
        }
        Action::Charge { amount, expires_in } => {
            return (9, [amount as f64, micros(expires_in) as f64, 0.0, 0.0, 0.0, 0.0]);
        }
    };
    (operation, arguments.map(|argument| argument as f64))
}

fn fast_path(command: &Command) -> FastPath {
    let has_plain_state = match command.limit.params {
        Params::Bucket(_) => command.tenant.is_none(),
        // A plan's anchor is noted in the key's trailer.
        Params::Window(window) => {
            window.is_fixed()
                && (window.anchor.is_none() || command.anchor_source == AnchorSource::Rule)
        }
        _ => false,
    };
    let is_plain_take = matches!(command.action, Action::Take(terms) if terms.prefetch == 0);
    match command.block_for {
        _ if !has_plain_state || !is_plain_take || command.has_holds || command.cost == 0 => {
            FastPath::Nothing
        }
        Some(_) => FastPath::Passes,
        None => FastPath::PassesAndRefusals,
    }
}

fn can_open_window(command: &Command) -> bool {
    match command.action {
        Action::Take(_) | Action::Peek(_) | Action::Charge { .. } | Action::Raise => true,
        Action::Settle { actual, .. } => actual > command.cost,
        _ => false,
    }
}

/// The phase of even edges, or else the edges themselves: from the window before the present one to
/// the window after the latest turn that the command may take. So the script needs no calendar.
fn calendar(command: &Command, date: &dyn Fn() -> Nanos) -> (Nanos, Vec<Nanos>) {
    let Params::Window(window) = command.limit.params else { return Default::default() };
    if !command.limit.follows_calendar || !can_open_window(command) {
        return Default::default();
    }
    let max_wait = if let Action::Take(terms) = command.action { terms.max_wait } else { 0 };
    let count =
        usize::try_from(max_wait.div_ceil(window.period)).map_or(MAX_EDGES, |windows| windows + 4);
    match window.calendar() {
        Calendar::Even { phase, .. } => (phase, Vec::new()),
        Calendar::Uneven(edges) => {
            (0, edges.around(date(), -1).take(count.min(MAX_EDGES)).collect())
        }
    }
}
