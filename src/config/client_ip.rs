//! The settings that say who a request's client is.

use std::net::IpAddr;

use ipnet::IpNet;

use super::key_writer::DEFAULT_IPV6_PREFIX;
use super::request::HeaderSetting;
use crate::error::{Error, ensure, require};

/// The settings as users write them, unchecked.
#[derive(Clone, Debug, Default)]
pub(crate) struct ClientIpSettings {
    pub trusted: Vec<String>,
    pub exempt: Vec<String>,
    pub hops: Option<usize>,
    pub header: Option<String>,
    pub ipv6_prefix: Option<u8>,
}

/// [`ClientIpSettings`], parsed and validated.
#[derive(Clone)]
pub(crate) struct ClientIp {
    pub trusted: Vec<IpNet>,
    pub exempt: Vec<IpNet>,
    pub hops: Option<usize>,
    pub header: HeaderSetting,
    pub ipv6_prefix: u8,
}

impl ClientIp {
    pub(crate) fn new(settings: &ClientIpSettings) -> Result<Self, Error> {
        let ClientIpSettings { trusted, exempt, hops, header, ipv6_prefix } = settings;
        let why = "does not go with `trusted_proxies`: choose one";
        ensure(hops.is_none() || trusted.is_empty(), "proxy_hops", why)?;
        ensure(*hops != Some(0), "proxy_hops", "is 0, expected at least 1")?;
        let why = "is read only with `trusted_proxies` or `proxy_hops`";
        ensure(header.is_none() || hops.is_some() || !trusted.is_empty(), "header", why)?;
        let header = HeaderSetting::new(header.as_deref().unwrap_or("x-forwarded-for"));
        header.check("header")?;
        let ipv6_prefix = checked_ipv6_prefix(*ipv6_prefix)?;
        let trusted = networks("trusted_proxies", trusted)?;
        let exempt = networks("exempt_ips", exempt)?;
        Ok(Self { trusted, exempt, hops: *hops, header, ipv6_prefix })
    }
}

pub(crate) fn checked_ipv6_prefix(bits: Option<u8>) -> Result<u8, Error> {
    let bits = bits.unwrap_or(DEFAULT_IPV6_PREFIX);
    require((1..=128).contains(&bits), "ipv6_prefix", bits, "1 to 128").map(|()| bits)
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
