//! The settings that say who a request's client is.

use std::net::IpAddr;

use ipnet::IpNet;

use super::request::HeaderSetting;
use crate::error::{Error, ensure, require};

/// The settings as users write them, unchecked.
#[derive(Clone, Debug, Default)]
pub(crate) struct ClientIpSettings {
    pub trusted: Vec<String>,
    pub exempt: Vec<String>,
    pub hops: Option<usize>,
    pub header: Option<String>,
    pub prefixes: Prefixes,
}

/// [`ClientIpSettings`], parsed and validated.
#[derive(Clone)]
pub(crate) struct ClientIp {
    pub trusted: Vec<IpNet>,
    pub exempt: Vec<IpNet>,
    pub hops: Option<usize>,
    pub header: HeaderSetting,
    pub prefixes: Prefixes,
}

impl ClientIp {
    pub(crate) fn new(settings: &ClientIpSettings) -> Result<Self, Error> {
        let ClientIpSettings { trusted, exempt, hops, header, prefixes } = settings;
        let why = "does not go with `trusted_proxies`: choose one";
        ensure(hops.is_none() || trusted.is_empty(), "proxy_hops", why)?;
        ensure(*hops != Some(0), "proxy_hops", "is 0, expected at least 1")?;
        let why = "is read only with `trusted_proxies` or `proxy_hops`";
        ensure(header.is_none() || hops.is_some() || !trusted.is_empty(), "header", why)?;
        let header = HeaderSetting::new(header.as_deref().unwrap_or("x-forwarded-for"));
        header.check("header")?;
        let prefixes = prefixes.checked()?;
        let trusted = networks("trusted_proxies", trusted)?;
        let exempt = networks("exempt_ips", exempt)?;
        Ok(Self { trusted, exempt, hops: *hops, header, prefixes })
    }
}

/// How many leading bits of an address make one client.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Prefixes {
    pub ipv4: u8,
    pub ipv6: u8,
}

impl Default for Prefixes {
    /// Providers commonly give one customer an IPv4 address and an IPv6 /56.
    fn default() -> Self {
        Self { ipv4: 32, ipv6: 56 }
    }
}

impl Prefixes {
    /// Leaves every address as it is.
    pub(crate) const WHOLE: Self = Self { ipv4: 32, ipv6: 128 };

    pub(crate) fn checked(self) -> Result<Self, Error> {
        require((1..=32).contains(&self.ipv4), "ipv4_prefix", self.ipv4, "1 to 32")?;
        require((1..=128).contains(&self.ipv6), "ipv6_prefix", self.ipv6, "1 to 128")?;
        Ok(self)
    }

    /// The network that counts as one client with `address`.
    pub(crate) fn network_of(self, address: IpAddr) -> IpNet {
        IpNet::new_assert(address, if address.is_ipv4() { self.ipv4 } else { self.ipv6 }).trunc()
    }
}

fn networks(setting: &'static str, texts: &[String]) -> Result<Vec<IpNet>, Error> {
    let expected = "an address or a network, such as 10.0.0.0/8";
    let mistake = |text| Error::expected(setting, text, expected);
    texts.iter().map(|text| network(text.trim()).ok_or_else(|| mistake(text))).collect()
}

fn network(text: &str) -> Option<IpNet> {
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok()?;
    // Addresses are compared as IPv4 wherever they can be.
    match network.addr().to_canonical() {
        address @ IpAddr::V4(_) if network.prefix_len() >= 96 => {
            IpNet::new(address, network.prefix_len() - 96).ok()
        }
        _ => Some(network),
    }
}
