//! The settings that say who a request's client is.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};

use super::key_writer::DEFAULT_IPV6_PREFIX;
use super::request::HeaderSetting;
use crate::error::{Error, ensure};

/// As users write them.
#[derive(Clone, Debug, Default)]
pub(crate) struct ClientIpSettings {
    pub trusted: Vec<String>,
    pub exempt: Vec<String>,
    pub hops: Option<usize>,
    pub header: Option<String>,
    pub ipv6_prefix: Option<u8>,
}

/// [`ClientIpSettings`] without mistakes.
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
        Ok(Self { trusted, exempt, hops: *hops, header, ipv6_prefix })
    }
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
