//! Warnings that a log may have been misread, each with the way to fix it.

use std::net::IpAddr;

use super::notes::BadCosts;
use super::traffic::{FORWARDED_LIST, Traffic};
use crate::cli::output::grouped;
use crate::config::{ClientIp, Policy};
use crate::http::forwarded::parse_address;
use crate::monitor::snapshot::Snapshot;
use crate::time::SECOND;

/// With fewer requests, one client for all of them is no surprise.
const MIN_FOR_ONE_CLIENT: u64 = 20;

/// `traffic` must be sorted.
pub(super) fn find(clients: &ClientCounts, settings: &ClientIp, traffic: &Traffic) -> Vec<String> {
    let notes = &traffic.notes;
    let mut warnings = Vec::new();
    if traffic.unreadable > traffic.len() as u64 {
        warnings.push(
            "most lines could not be read: if they are requests, describe them with --format or --field"
                .to_owned(),
        );
    }
    if let Some(format) = notes.suggested_format {
        warnings
            .push(format!("the log looks like one for --format {format}, which reads more of it"));
    }
    if traffic.wanted.address && traffic.has("ip") {
        warnings.extend(clients.warnings(settings, traffic.len() as u64));
        if let Some((taken, other)) = &notes.other_client {
            warnings.push(format!(
                "the client was taken from `{taken}`, but `{other}` has another address: choose \
                 with --field ip={taken} or --field ip={other}"
            ));
        }
    }
    warnings.extend(missing_values(traffic));
    if let Some(BadCosts { count, field, line }) = &notes.bad_costs {
        warnings.push(format!(
            "default_cost was used where a cost is not a whole number ({} in all, first in `{field}` \
             on line {line}): correct the values, or name another field with --field",
            grouped(*count)
        ));
    }
    if notes.has_short_durations && !notes.has_fractions {
        warnings.push(
            "the times are whole seconds, so short requests of one second overlap more than they \
             did: log a finer time, such as nginx's $msec"
                .to_owned(),
        );
    }
    // A spreadsheet writes a recent date as a number of days, such as 45730.5. Read as seconds,
    // that falls on 1 January 1970.
    let (first, last) = traffic.span();
    if first > 36_500 * SECOND && last < 55_000 * SECOND {
        warnings.push(
            "the times were read as seconds; if they are a spreadsheet's days, save them as dates"
                .to_owned(),
        );
    }
    warnings
}

/// Warns of values that only some requests have. A value that no request has is reported by
/// `gaps.rs`, with the rule that needs it.
fn missing_values(traffic: &Traffic) -> Vec<String> {
    let (wanted, total) = (&traffic.wanted, traffic.len() as u64);
    let mut warnings = Vec::new();
    for (column, is_wanted, default) in [
        ("method", wanted.path, "GET"),
        ("path", wanted.path, "/"),
        ("status", wanted.status, "200"),
        ("duration", wanted.duration, "0 s"),
    ] {
        let count = traffic.count(column);
        if is_wanted && (1..total).contains(&count) {
            let (missing, total) = (grouped(total - count), grouped(total));
            warnings.push(format!(
                "{missing} of {total} requests have no {column}, and count as {default}"
            ));
        }
    }
    warnings
}

/// Counts the requests that may be attributed to the wrong client.
#[derive(Default)]
pub(super) struct ClientCounts {
    without_address: u64,
    /// Requests from a trusted proxy, with no forwarded address.
    not_forwarded: u64,
    /// Requests with a forwarded address, from a peer that the policy does not trust.
    not_trusted: u64,
    /// The private address that every request comes from, with nothing forwarded.
    only_peer: Option<IpAddr>,
}

impl ClientCounts {
    /// Call this before `traffic` is sorted: it is fastest while the requests are visited in memory order.
    pub(super) fn new(settings: &ClientIp, traffic: &Traffic) -> Self {
        let header = settings.header.as_str().to_lowercase();
        let is_forwarded = traffic.has(&header) || traffic.has_forwarded_lists();
        let mut counts = Self::default();
        if !is_forwarded {
            let mut peers = traffic.iter().map(|request| request.address);
            let first = peers.next().flatten().filter(is_private);
            counts.only_peer = first.filter(|first| peers.all(|peer| peer == Some(*first)));
        }
        if !is_forwarded && settings.trusted.is_empty() {
            counts.without_address = traffic.len() as u64 - traffic.count("ip");
            return counts;
        }
        let header = traffic.column(&header);
        for request in traffic.iter() {
            let mut fields = request.fields.iter();
            let forwarded = fields.find(|(n, _)| Some(*n) == header || *n == FORWARDED_LIST);
            counts.add(request.address, forwarded.map(|(_, list)| &**list), settings);
        }
        counts
    }

    fn add(&mut self, peer: Option<IpAddr>, forwarded: Option<&[u8]>, settings: &ClientIp) {
        if forwarded.is_some() && settings.hops.is_some() {
            return;
        }
        let Some(peer) = peer else {
            self.without_address += 1;
            return;
        };
        let is_trusted = settings.trusted.iter().any(|network| network.contains(&peer));
        match forwarded {
            None | Some(b"-") => self.not_forwarded += u64::from(is_trusted),
            Some(list) => {
                self.not_trusted += u64::from(!is_trusted && parse_address(list) != Some(peer));
            }
        }
    }

    fn warnings(&self, settings: &ClientIp, total: u64) -> Vec<String> {
        let header = settings.header.as_str();
        let share = |count: u64| format!("{} of {} requests", grouped(count), grouped(total));
        // Any log has a few health checks from a proxy, and a few clients that forge the header.
        let is_many = |count: u64| count * 10 >= total;
        let mut warnings = Vec::new();
        if self.without_address > 0 {
            warnings.push(format!(
                "{} have no address, and count as the one client 0.0.0.0: if another field has it, \
                 pass --field ip=FIELD",
                share(self.without_address)
            ));
        }
        if is_many(self.not_trusted) {
            warnings.push(format!(
                "{} were forwarded by an address that the policy does not trust, and count as that \
                 address: if it is your proxy, add it to `trusted_proxies` under [client_ip]",
                share(self.not_trusted)
            ));
        }
        if is_many(self.not_forwarded) {
            warnings.push(format!(
                "{} come from a trusted proxy with no {header} in the log, and count as the proxy: \
                 if a field has the client, pass --field header:{header}=FIELD",
                share(self.not_forwarded)
            ));
        } else if let Some(peer) = self.only_peer
            && total >= MIN_FOR_ONE_CLIENT
        {
            warnings.push(format!(
                "every request comes from {peer}: if that is a proxy, log the client's address too, \
                 and name it with --field ip=FIELD"
            ));
        }
        warnings
    }
}

/// Warns of each rule by host that counted nothing, since the log's `host` may be the server's own address.
pub(super) fn unmatched_hosts(policy: &Policy, snapshot: &Snapshot) -> Vec<String> {
    let by_host = policy.0.rules.iter().filter(|rule| !rule.hosts.is_empty());
    let rules = by_host.filter_map(|rule| snapshot.rule(&rule.name));
    let unused = rules.filter(|rule| rule.passed + rule.delayed + rule.rejected == 0);
    let advice = "if another field has the Host header, pass --field host=FIELD";
    unused.map(|rule| format!("rule {} counted no request: {advice}", rule.name)).collect()
}

fn is_private(address: &IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_private() || address.is_loopback(),
        IpAddr::V6(address) => address.is_unique_local() || address.is_loopback(),
    }
}
