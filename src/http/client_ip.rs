//! Finding the client's address, believing no more than the policy says.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::ControlFlow::{self, Break, Continue};
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ipnet::IpNet;

use super::forwarded;
use crate::config::client_ip::ClientIp;
use crate::config::key_writer::address_bits;
use crate::config::request::RequestHead;

/// How many requests are searched for a forwarding header that the policy ignores. Behind a proxy
/// the first has one, and a server that has no proxy must not search for ever.
const REQUESTS_TO_INSPECT: usize = 1000;

/// Finds a request's client by a policy's settings.
pub(super) struct ClientResolver {
    settings: ClientIp,
    trusted: Vec<RangeInclusive<u128>>,
    exempt: Vec<RangeInclusive<u128>>,
    /// Whether the header is RFC 7239's `Forwarded`, and not a plain list.
    is_standard: bool,
    inspections_left: AtomicUsize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Client {
    Known(Address),
    /// The walk ended early. This is probably a proxy, so it is counted but never exempt.
    Assumed(Address),
    Unknown,
    /// A mistake in the server's set-up.
    NoPeer,
}

/// The bits of an IPv6 address, with IPv4 mapped. An `IpAddr` is 17 unaligned bytes, and each copy
/// of one stalls the CPU.
#[derive(Clone, Copy, Debug)]
pub(super) struct Address(pub u128);

impl Address {
    #[inline]
    fn of(address: IpAddr) -> Self {
        Self(address_bits(address))
    }

    fn ip(self) -> IpAddr {
        Ipv6Addr::from_bits(self.0).to_canonical()
    }

    fn is_in(self, networks: &[RangeInclusive<u128>]) -> bool {
        networks.iter().any(|network| network.contains(&self.0))
    }
}

impl Client {
    pub(super) fn ip(self) -> Option<IpAddr> {
        match self {
            Self::Known(address) | Self::Assumed(address) => Some(address.ip()),
            Self::Unknown | Self::NoPeer => None,
        }
    }
}

impl ClientResolver {
    pub(super) fn new(settings: ClientIp) -> Self {
        let (trusted, exempt) = (ranges(&settings.trusted), ranges(&settings.exempt));
        let is_standard = settings.header.as_str() == "forwarded";
        Self {
            settings,
            is_standard,
            trusted,
            exempt,
            inspections_left: REQUESTS_TO_INSPECT.into(),
        }
    }

    pub(super) fn find(&self, request: &RequestHead<'_>) -> Client {
        match (self.settings.hops, peer(request)) {
            (Some(hops), peer) => self.count_hops(request, hops, peer),
            (None, None) => Client::NoPeer,
            (None, Some(peer)) if !self.trusted.is_empty() => self.walk_trusted(request, peer),
            (None, Some(peer)) => {
                if self.inspections_left.load(Relaxed) > 0 {
                    self.warn_of_ignored_headers(request);
                }
                Client::Known(peer)
            }
        }
    }

    /// Calls `visit` with the forwarding header's entries from the right, until it finds the client.
    fn walk(
        &self,
        request: &RequestHead<'_>,
        mut visit: impl FnMut(Option<Address>) -> ControlFlow<Client>,
    ) -> Option<Client> {
        let mut lines = self.settings.header.values(request).rev();
        let walk = lines.try_for_each(|line| {
            forwarded::visit_from_right(line, self.is_standard, |entry| {
                visit(entry.map(Address::of))
            })
        });
        walk.break_value()
    }

    fn walk_trusted(&self, request: &RequestHead<'_>, peer: Address) -> Client {
        if !peer.is_in(&self.trusted) {
            return Client::Known(peer);
        }
        let mut last_good = peer;
        let client = self.walk(request, |entry| match entry {
            Some(proxy) if proxy.is_in(&self.trusted) => {
                last_good = proxy;
                Continue(())
            }
            Some(address) => Break(Client::Known(address)),
            None => Break(Client::Assumed(last_good)),
        });
        client.unwrap_or(Client::Assumed(last_good))
    }

    fn count_hops(&self, request: &RequestHead<'_>, hops: usize, peer: Option<Address>) -> Client {
        let assumed = |address: Option<Address>| address.map_or(Client::Unknown, Client::Assumed);
        let (mut hop, mut last_good) = (0, peer);
        let client = self.walk(request, |entry| {
            hop += 1;
            match entry {
                Some(address) if hop == hops => return Break(Client::Known(address)),
                Some(address) => last_good = Some(address),
                None => return Break(assumed(last_good)),
            }
            Continue(())
        });
        client.unwrap_or(assumed(peer))
    }

    pub(super) fn has_exemptions(&self) -> bool {
        !self.exempt.is_empty()
    }

    pub(super) fn exempts(&self, client: Client) -> bool {
        matches!(client, Client::Known(address) if address.is_in(&self.exempt))
    }

    #[cold]
    fn warn_of_ignored_headers(&self, request: &RequestHead<'_>) {
        let mut names = ["x-forwarded-for", "forwarded", "x-real-ip"].into_iter();
        let Some(header) = names.find(|name| request.headers.contains_key(*name)) else {
            let _ =
                self.inspections_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
            return;
        };
        if self.inspections_left.swap(0, Relaxed) > 0 {
            tracing::warn!(%header, "ignoring a forwarding header: behind a proxy, set `trusted_proxies`, or all clients count as one");
        }
    }
}

#[inline]
fn peer(request: &RequestHead<'_>) -> Option<Address> {
    let extensions = request.extensions;
    #[cfg(feature = "axum")]
    if let Some(info) = extensions.get::<axum::extract::ConnectInfo<SocketAddr>>() {
        return Some(Address::of(info.0.ip()));
    }
    #[cfg(feature = "tonic")]
    {
        use tonic::transport::server::{Connected, TcpConnectInfo};
        // tonic exports this name only with a TLS provider, which is for the app to choose.
        type TlsConnectInfo =
            <tokio_rustls::server::TlsStream<tokio::net::TcpStream> as Connected>::ConnectInfo;
        let over_tls = || extensions.get::<TlsConnectInfo>().map(TlsConnectInfo::get_ref);
        if let Some(address) =
            extensions.get().or_else(over_tls).and_then(TcpConnectInfo::remote_addr)
        {
            return Some(Address::of(address.ip()));
        }
    }
    #[cfg(feature = "axum")]
    if let Some(info) = extensions.get::<axum::extract::connect_info::MockConnectInfo<SocketAddr>>()
    {
        return Some(Address::of(info.0.ip()));
    }
    extensions.get::<SocketAddr>().map(|peer| Address::of(peer.ip()))
}

/// The addresses in `networks`. An IPv6 network, such as `::/0`, takes in no IPv4 address.
fn ranges(networks: &[IpNet]) -> Vec<RangeInclusive<u128>> {
    let [first_ipv4, last_ipv4] =
        [Ipv4Addr::UNSPECIFIED, Ipv4Addr::BROADCAST].map(|address| Address::of(address.into()).0);
    let mut ranges = Vec::new();
    for network in networks {
        let [first, last] =
            [network.network(), network.broadcast()].map(|address| Address::of(address).0);
        if first < first_ipv4 && last >= last_ipv4 {
            ranges.extend([first..=first_ipv4 - 1, last_ipv4 + 1..=last]);
        } else {
            ranges.push(first..=last);
        }
    }
    ranges
}
