//! A Redis store's settings, and the URL that most of them come from.

use std::fmt;
use std::path::PathBuf;

use redis::io::tcp::TcpSettings;
use redis::{ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo, TlsCertificates};

use crate::error::{Error, ensure};
use crate::time::{HOUR, MILLISECOND, Nanos, SECOND};

#[derive(Clone)]
pub(super) struct Config {
    pub topology: Topology,
    /// The server, the Sentinels, or some of the cluster's nodes. Never empty.
    pub seeds: Vec<Address>,
    pub login: RedisConnectionInfo,
    pub sentinel_login: RedisConnectionInfo,
    pub is_tls: bool,
    pub certificates: TlsCertificates,
    pub prefix: String,
    pub deadline: Nanos,
    pub lease: Nanos,
    pub instances: u64,
    #[cfg(test)]
    pub test_clock: Option<crate::ManualClock>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Topology {
    Standalone,
    Sentinel { master: String },
    Cluster,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Address {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl Address {
    /// Another node that this one names. An empty host means its own.
    pub(super) fn peer(&self, host: &str, port: u16) -> Self {
        match self {
            Self::Tcp(own, _) if host.is_empty() => Self::Tcp(own.clone(), port),
            _ => Self::Tcp(host.trim_matches(['[', ']']).to_owned(), port),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

/// Never quotes the URL: any part of a malformed one could be the password.
fn malformed(problem: &str) -> Error {
    Error::new(format!(
        "the Redis URL {problem}, expected redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], redis+cluster://HOST:PORT,… or \
         redis+sentinel://HOST:PORT,…/MASTER, with rediss for TLS and special characters percent-encoded"
    ))
}

impl Config {
    pub(super) fn from_url(url: &str) -> Result<Self, Error> {
        let (scheme, rest) =
            url.trim().split_once("://").ok_or_else(|| malformed("has no scheme"))?;
        let scheme = scheme.to_ascii_lowercase();
        let (base, mode) = scheme.split_once('+').unwrap_or((&scheme, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (credentials, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let url_of =
            |host: &str, database: &str| format!("{base}://{credentials}{host}/{database}");
        let (topology, urls): (_, Vec<_>) = match mode {
            _ if rest.contains('#') => return Err(malformed("has a `#`")),
            "" | "unix" => (Topology::Standalone, vec![format!("{scheme}://{rest}")]),
            "cluster" if matches!(path, "" | "0") => {
                (Topology::Cluster, hosts.split(',').map(|host| url_of(host, "")).collect())
            }
            "cluster" => return Err(malformed("names a database, which a cluster does not have")),
            "sentinel" if path.is_empty() => return Err(malformed("names no master")),
            "sentinel" => {
                let (master, database) = path.split_once('/').unwrap_or((path, ""));
                let with_port = |host: &str| {
                    if host.ends_with(']') || !host.contains(':') {
                        format!("{host}:26379")
                    } else {
                        host.to_owned()
                    }
                };
                (
                    Topology::Sentinel { master: master.to_owned() },
                    hosts.split(',').map(|host| url_of(&with_port(host), database)).collect(),
                )
            }
            _ => return Err(malformed("has an unknown scheme")),
        };
        if mode != "unix"
            && base != "unix"
            && (path.contains('@') || (mode.is_empty() && hosts.contains(',')))
        {
            return Err(malformed("has a `/` in its password, or several hosts for one server"));
        }
        let infos = urls
            .iter()
            .map(|url| url.as_str().into_connection_info())
            .collect::<Result<Vec<_>, _>>();
        let infos = infos
            .map_err(|_| malformed("has a scheme, host, port or database that cannot be read"))?;
        let address = |info: &redis::ConnectionInfo| match info.addr() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                Ok(Address::Tcp(host.clone(), *port))
            }
            ConnectionAddr::Unix(path) => Ok(Address::Unix(path.clone())),
            _ => Err(malformed("has an unknown scheme")),
        };
        Ok(Self {
            topology,
            seeds: infos.iter().map(address).collect::<Result<_, _>>()?,
            login: infos[0].redis_settings().clone().set_skip_set_lib_name(),
            sentinel_login: RedisConnectionInfo::default().set_skip_set_lib_name(),
            is_tls: matches!(infos[0].addr(), ConnectionAddr::TcpTls { .. }),
            certificates: TlsCertificates { client_tls: None, root_cert: None },
            prefix: "sluice:v1:".to_owned(),
            deadline: 100 * MILLISECOND,
            lease: 10 * SECOND,
            instances: 1,
            #[cfg(test)]
            test_clock: None,
        })
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        if self.prefix.contains(['{', '}']) {
            return Err(Error::expected(
                "prefix",
                &self.prefix,
                "no braces, which would put every key in one cluster slot",
            ));
        }
        ensure(
            (MILLISECOND..=HOUR).contains(&self.deadline),
            "deadline",
            "is out of range, expected 1 ms to 1 h",
        )?;
        ensure(
            (100 * MILLISECOND..=HOUR).contains(&self.lease),
            "lease",
            "is out of range, expected 100 ms to 1 h",
        )?;
        ensure(self.instances > 0, "instances", "is 0, expected at least 1")?;
        let has_certificates =
            self.certificates.root_cert.is_some() || self.certificates.client_tls.is_some();
        ensure(
            self.is_tls || !has_certificates,
            "tls_root",
            "and `tls_identity` need a URL that begins with rediss",
        )?;
        self.client(&self.seeds[0], &self.login).map(drop)
    }

    pub(super) fn client(
        &self,
        address: &Address,
        login: &RedisConnectionInfo,
    ) -> Result<redis::Client, Error> {
        let address = match address.clone() {
            Address::Tcp(host, port) if self.is_tls => {
                ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None }
            }
            Address::Tcp(host, port) => ConnectionAddr::Tcp(host, port),
            Address::Unix(path) => ConnectionAddr::Unix(path),
        };
        let client = address.into_connection_info().and_then(|info| {
            let info = info
                .set_redis_settings(login.clone())
                .set_tcp_settings(TcpSettings::default().set_nodelay(true));
            if self.is_tls {
                redis::Client::build_with_tls(info, self.certificates.clone())
            } else {
                redis::Client::open(info)
            }
        });
        client.map_err(super::connection::explain)
    }
}
