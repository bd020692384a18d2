//! Finding the client's address, believing no more than the policy says.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

#[cfg(feature = "axum")]
use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
use ipnet::IpNet;

use super::forwarded::Syntax;
use crate::config::{ClientIp, RequestHead, address_bits};

/// How many requests are inspected for signs that the proxy settings are wrong. Wrong settings show in
/// the first few, and a server whose settings are right must not pay for the check for ever.
const REQUESTS_TO_INSPECT: usize = 1000;

const FORWARDING_HEADERS: [&str; 3] = ["x-forwarded-for", "forwarded", "x-real-ip"];

/// Finds a request's client by a policy's settings.
pub(super) struct ClientResolver {
    settings: ClientIp,
    trusted: Vec<RangeInclusive<Address>>,
    exempt: Vec<RangeInclusive<Address>>,
    syntax: Syntax,
    inspections_left: AtomicUsize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Client {
    Known(Address),
    /// The forwarding header names no client. This is probably a proxy, so it is counted but never exempt.
    LastProxy(Address),
    Unknown,
    /// The server passes on no peer address, which is a mistake in its set-up.
    NoPeer,
}

/// The bits of an IPv6 address, with IPv4 mapped. An `IpAddr` is 17 unaligned bytes, and each copy
/// of one stalls the CPU.
type Address = u128;

impl Client {
    pub(super) fn ip(self) -> Option<IpAddr> {
        let (Self::Known(address) | Self::LastProxy(address)) = self else { return None };
        Some(Ipv6Addr::from_bits(address).to_canonical())
    }
}

impl ClientResolver {
    pub(super) fn new(settings: ClientIp) -> Self {
        let (trusted, exempt) = (ranges(&settings.trusted), ranges(&settings.exempt));
        let syntax = Syntax::of_header(settings.header.as_str());
        Self { settings, syntax, trusted, exempt, inspections_left: REQUESTS_TO_INSPECT.into() }
    }

    #[inline]
    pub(super) fn find(&self, request: &RequestHead<'_>) -> Client {
        let peer = peer(request);
        if self.settings.hops.is_some() || peer.is_some_and(|peer| contains(&self.trusted, peer)) {
            return self.behind_proxies(request, peer);
        }
        peer.map_or(Client::NoPeer, Client::Known)
    }

    /// Walks the forwarding header from the right, to the first entry that is not a proxy.
    #[inline(never)]
    fn behind_proxies(&self, request: &RequestHead<'_>, peer: Option<Address>) -> Client {
        let fall_back_to =
            |address: Option<Address>| address.map_or(Client::Unknown, Client::LastProxy);
        let (mut hop, mut last_proxy) = (0, peer);
        for line in self.settings.header.values(request).rev() {
            for entry in self.syntax.entries_from_right(line) {
                let Some(address) = entry.map(address_bits) else {
                    return fall_back_to(last_proxy);
                };
                hop += 1;
                let is_proxy = self.settings.hops.is_some_and(|hops| hop < hops);
                if !is_proxy && !contains(&self.trusted, address) {
                    return Client::Known(address);
                }
                last_proxy = Some(address);
            }
        }
        // With fewer entries than hops, the client may have written them all.
        fall_back_to(if self.settings.hops.is_some() { peer } else { last_proxy })
    }

    /// `client` is called only if the policy exempts some address.
    #[inline]
    pub(super) fn exempts(&self, client: impl FnOnce() -> Client) -> bool {
        !self.exempt.is_empty()
            && matches!(client(), Client::Known(address) if contains(&self.exempt, address))
    }

    /// Warns, once, if the settings make a proxy's clients count as the proxy.
    #[inline]
    pub(super) fn warn_if_misconfigured(&self, request: &RequestHead<'_>, client: Client) {
        if self.inspections_left.load(Relaxed) == 0 {
            return;
        }
        let Some(fix) = self.mistake(request, client) else {
            _ = self.inspections_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
            return;
        };
        if self.inspections_left.swap(0, Relaxed) > 0 {
            tracing::warn!("{fix}, or all clients count as one");
        }
    }

    #[cold]
    fn mistake(&self, request: &RequestHead<'_>, client: Client) -> Option<String> {
        let own = &self.settings.header;
        let mut names = FORWARDING_HEADERS.into_iter().chain([own.as_str()]);
        let sent = names.find(|name| request.headers.contains_key(*name))?;
        let last_entry = |line| self.syntax.entries_from_right(line).next();
        let has_no_proxies = self.trusted.is_empty() && self.settings.hops.is_none();
        match (client, own.values(request).next_back().and_then(last_entry)) {
            _ if has_no_proxies => Some(format!(
                "ignoring a forwarding header, {sent}: behind a proxy, set `trusted_proxies`"
            )),
            (Client::LastProxy(_) | Client::Unknown, None | Some(None)) => Some(format!(
                "a proxy sent {sent}, but no address in {own}: name the header that has it in `client_ip.header`"
            )),
            // Anyone on the internet can send the header, so only a private address is taken for a proxy.
            (Client::Known(address), _) if Some(address) == peer(request) => {
                let peer = client.ip().filter(|peer| is_private(*peer))?;
                Some(format!(
                    "ignoring {sent} from {peer}: if that is a proxy, add it to `trusted_proxies`"
                ))
            }
            _ => None,
        }
    }
}

fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_private() || address.is_loopback(),
        IpAddr::V6(address) => address.is_unique_local() || address.is_loopback(),
    }
}

#[inline(always)]
fn peer(request: &RequestHead<'_>) -> Option<Address> {
    let extensions = request.extensions;
    #[cfg(feature = "axum")]
    if let Some(ConnectInfo::<SocketAddr>(peer)) = extensions.get() {
        return Some(address_bits(peer.ip()));
    }
    #[cfg(feature = "tonic")]
    if let Some(peer) = tonic_peer(extensions) {
        return Some(address_bits(peer.ip()));
    }
    #[cfg(feature = "axum")]
    if let Some(MockConnectInfo::<SocketAddr>(peer)) = extensions.get() {
        return Some(address_bits(peer.ip()));
    }
    extensions.get::<SocketAddr>().map(|peer| address_bits(peer.ip()))
}

#[cfg(feature = "tonic")]
fn tonic_peer(extensions: &http::Extensions) -> Option<SocketAddr> {
    use tonic::transport::server::{Connected, TcpConnectInfo};
    // tonic exports the name of this stream's info only with a TLS provider, which is for the app to choose.
    type TlsStream = tokio_rustls::server::TlsStream<tokio::net::TcpStream>;
    let over_tls = || Some(extensions.get::<<TlsStream as Connected>::ConnectInfo>()?.get_ref());
    extensions.get::<TcpConnectInfo>().or_else(over_tls)?.remote_addr()
}

fn contains(networks: &[RangeInclusive<Address>], address: Address) -> bool {
    networks.iter().any(|network| network.contains(&address))
}

/// The addresses in `networks`. An IPv6 network, such as `::/0`, takes in no IPv4 address.
fn ranges(networks: &[IpNet]) -> Vec<RangeInclusive<Address>> {
    let first_ipv4 = address_bits(Ipv4Addr::UNSPECIFIED.into());
    let last_ipv4 = address_bits(Ipv4Addr::BROADCAST.into());
    let mut ranges = Vec::new();
    for network in networks {
        let (first, last) = (address_bits(network.network()), address_bits(network.broadcast()));
        if first < first_ipv4 && last >= last_ipv4 {
            ranges.extend([first..=first_ipv4 - 1, last_ipv4 + 1..=last]);
        } else {
            ranges.push(first..=last);
        }
    }
    ranges
}
