//! Finding the client's address, believing no more than the policy says.

use std::cell::OnceCell;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use ipnet::{IpNet, Ipv4Net};

use super::forwarded;
use crate::config::key_writer::DEFAULT_IPV6_PREFIX;
use crate::config::request::{HeaderSetting, RequestHead};
use crate::error::{Error, ensure};
use crate::sync::Once;

#[derive(Clone, Debug, Default)]
pub(crate) struct ClientIpSettings {
    pub trusted: Vec<String>,
    pub exempt: Vec<String>,
    pub hops: Option<usize>,
    pub header: Option<String>,
    pub ipv6_prefix: Option<u8>,
}

pub(crate) struct ClientIp {
    pub trusted: Vec<IpNet>,
    pub exempt: Vec<IpNet>,
    pub hops: Option<usize>,
    pub header: HeaderSetting,
    pub ipv6_prefix: u8,
    ignored_warning: Once,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Client {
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
pub(crate) struct Address(pub u128);

impl Address {
    #[inline(always)]
    fn of(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
            IpAddr::V6(address) => address.to_bits(),
        })
    }

    fn ip(self) -> IpAddr {
        Ipv6Addr::from_bits(self.0).to_canonical()
    }

    fn is_in(self, networks: &[IpNet]) -> bool {
        let address = self.ip();
        networks.iter().any(|network| network.contains(&address))
    }
}

impl Client {
    pub(crate) fn ip(self) -> Option<IpAddr> {
        match self {
            Self::Known(address) | Self::Assumed(address) => Some(address.ip()),
            Self::Unknown | Self::NoPeer => None,
        }
    }
}

impl ClientIp {
    pub(crate) fn new(settings: &ClientIpSettings) -> Result<Self, Error> {
        let ClientIpSettings { trusted, exempt, hops, header, ipv6_prefix } = settings;
        ensure(
            hops.is_none() || trusted.is_empty(),
            "proxy_hops",
            "does not go with `trusted_proxies`: choose one",
        )?;
        ensure(*hops != Some(0), "proxy_hops", "is 0, expected at least 1")?;
        ensure(
            header.is_none() || hops.is_some() || !trusted.is_empty(),
            "header",
            "is read only with `trusted_proxies` or `proxy_hops`",
        )?;
        let header = HeaderSetting::new(header.as_deref().unwrap_or("x-forwarded-for"));
        header.check("header")?;
        let ipv6_prefix = ipv6_prefix.unwrap_or(DEFAULT_IPV6_PREFIX);
        if !(1..=128).contains(&ipv6_prefix) {
            return Err(Error::expected("ipv6_prefix", ipv6_prefix, "1 to 128"));
        }
        let (trusted, exempt) =
            (networks("trusted_proxies", trusted)?, networks("exempt_ips", exempt)?);
        Ok(Self {
            trusted,
            exempt,
            hops: *hops,
            header,
            ipv6_prefix,
            ignored_warning: Once::default(),
        })
    }

    #[inline(always)]
    pub(crate) fn find(&self, request: &RequestHead<'_>, forwarded: &OnceCell<Client>) -> Client {
        if self.hops.is_some() || !self.trusted.is_empty() {
            return *forwarded.get_or_init(|| self.behind_proxies(request));
        }
        if !request.headers.is_empty() && !self.ignored_warning.is_done() {
            self.warn_of_ignored_headers(request);
        }
        peer(request).map_or(Client::NoPeer, Client::Known)
    }

    fn behind_proxies(&self, request: &RequestHead<'_>) -> Client {
        match (self.hops, peer(request)) {
            (Some(hops), peer) => self.count_hops(request, hops, peer),
            (None, Some(peer)) => self.walk_trusted(request, peer),
            (None, None) => Client::NoPeer,
        }
    }

    /// Right to left; `None` is an entry that cannot be read.
    fn entries<'a>(
        &'a self,
        request: &'a RequestHead<'a>,
    ) -> impl Iterator<Item = Option<Address>> + 'a {
        let is_standard = self.header.as_str() == "forwarded";
        self.header
            .values(request)
            .rev()
            .flat_map(move |line| forwarded::addresses_from_right(line, is_standard))
            .map(|entry| entry.map(Address::of))
    }

    fn walk_trusted(&self, request: &RequestHead<'_>, peer: Address) -> Client {
        if !peer.is_in(&self.trusted) {
            return Client::Known(peer);
        }
        let mut last_good = peer;
        for address in self.entries(request).map_while(|entry| entry) {
            if !address.is_in(&self.trusted) {
                return Client::Known(address);
            }
            last_good = address;
        }
        Client::Assumed(last_good)
    }

    fn count_hops(&self, request: &RequestHead<'_>, hops: usize, peer: Option<Address>) -> Client {
        let assumed = |address: Option<Address>| address.map_or(Client::Unknown, Client::Assumed);
        let mut last_good = peer;
        for (hop, entry) in (1..).zip(self.entries(request)) {
            match entry {
                Some(address) if hop == hops => return Client::Known(address),
                Some(address) => last_good = Some(address),
                None => return assumed(last_good),
            }
        }
        assumed(peer)
    }

    pub(crate) fn exempts(&self, client: Client) -> bool {
        matches!(client, Client::Known(address) if address.is_in(&self.exempt))
    }

    fn warn_of_ignored_headers(&self, request: &RequestHead<'_>) {
        let forwarding = request
            .headers
            .keys()
            .find(|name| matches!(name.as_str(), "x-forwarded-for" | "forwarded" | "x-real-ip"));
        if let Some(header) = forwarding.filter(|_| self.ignored_warning.is_first()) {
            tracing::warn!(%header, "ignoring a forwarding header: behind a proxy, set `trusted_proxies`, or all clients count as one");
        }
    }
}

#[inline(always)]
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

fn networks(setting: &'static str, texts: &[String]) -> Result<Vec<IpNet>, Error> {
    let parse = |text: &String| {
        let network =
            text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
        let network = network.map_err(|_| {
            Error::expected(setting, text, "an address or a network, such as 10.0.0.0/8")
        })?;
        // Addresses are compared as IPv4 wherever they can be.
        Ok(match (network.addr().to_canonical(), network) {
            (IpAddr::V4(address), IpNet::V6(mapped)) if mapped.prefix_len() >= 96 => {
                Ipv4Net::new(address, mapped.prefix_len() - 96).map_or(network, IpNet::V4)
            }
            _ => network,
        })
    };
    texts.iter().map(parse).collect()
}
