//! A store's URL: which servers it has, and how to log in to them.

use std::fmt;
use std::path::PathBuf;

use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo};

use crate::error::Error;

#[derive(Clone)]
pub(crate) struct Url {
    pub topology: Topology,
    /// The server, the Sentinels, or some of the cluster's nodes. Never empty.
    pub seeds: Vec<Address>,
    pub login: RedisConnectionInfo,
    pub is_tls: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Topology {
    Standalone,
    Sentinel { master: String },
    Cluster,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Address {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl Address {
    /// Another node that this one names. An empty host means its own.
    pub(crate) fn peer(&self, host: &str, port: u16) -> Self {
        match self {
            Self::Tcp(own, _) if host.is_empty() => Self::Tcp(own.clone(), port),
            _ => Self::Tcp(host.trim_matches(['[', ']']).to_owned(), port),
        }
    }

    fn of(info: &ConnectionInfo) -> Result<Self, Error> {
        match info.addr() {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                Ok(Self::Tcp(host.clone(), *port))
            }
            ConnectionAddr::Unix(path) => Ok(Self::Unix(path.clone())),
            _ => Err(malformed("has an unknown scheme")),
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

impl Url {
    pub(crate) fn parse(url: &str) -> Result<Self, Error> {
        let (scheme, rest) =
            url.trim().split_once("://").ok_or_else(|| malformed("has no scheme"))?;
        if rest.ends_with("#insecure") {
            return Err(Error::new(
                "the Redis URL ends in `#insecure`: remove that, and set `tls_root`, or else `tls_accept_any_certificate`",
            ));
        }
        if rest.contains('#') {
            return Err(malformed("has a `#`"));
        }
        let scheme = scheme.to_ascii_lowercase();
        let (base, mode) = scheme.split_once('+').unwrap_or((&scheme, ""));
        let (topology, urls) = if base == "unix" || mode == "unix" {
            (Topology::Standalone, vec![format!("{scheme}://{rest}")])
        } else {
            split_by_host(base, mode, rest)?
        };
        let infos: Result<Vec<_>, _> =
            urls.iter().map(|url| url.as_str().into_connection_info()).collect();
        let infos = infos
            .map_err(|_| malformed("has a scheme, host, port or database that cannot be read"))?;
        Ok(Self {
            topology,
            seeds: infos.iter().map(Address::of).collect::<Result<_, _>>()?,
            login: infos[0].redis_settings().clone(),
            is_tls: matches!(infos[0].addr(), ConnectionAddr::TcpTls { .. }),
        })
    }
}

/// Makes a plain URL, which the `redis` crate can read, for each host.
fn split_by_host(base: &str, mode: &str, rest: &str) -> Result<(Topology, Vec<String>), Error> {
    let (credentials, rest) = rest.split_at(rest.rfind('@').map_or(0, |at| at + 1));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
    if credentials.contains(['/', '?']) || (mode.is_empty() && hosts.contains(',')) {
        return Err(malformed("has a `/` or `?` in its password, or several hosts for one server"));
    }
    let (topology, database) = match mode {
        "" => (Topology::Standalone, path),
        "cluster" => (Topology::Cluster, path),
        "sentinel" if path.is_empty() => return Err(malformed("names no master")),
        "sentinel" => {
            let (master, database) = path.split_once('/').unwrap_or((path, ""));
            (Topology::Sentinel { master: master.to_owned() }, database)
        }
        _ => return Err(malformed("has an unknown scheme")),
    };
    let database = match query.split('&').find_map(|pair| pair.strip_prefix("db=")) {
        Some(other) if !database.is_empty() && other != database => {
            return Err(malformed("names two databases"));
        }
        other => other.unwrap_or(database),
    };
    let url_of = |host: &str| {
        let has_port = host.contains(':') && !host.ends_with(']');
        let port = if mode == "sentinel" && !has_port { ":26379" } else { "" };
        format!("{base}://{credentials}{host}{port}/{database}?{query}")
    };
    Ok((topology, hosts.split(',').map(url_of).collect()))
}

/// Never quotes the URL: any part of a malformed one could be the password.
fn malformed(problem: &str) -> Error {
    Error::new(format!(
        "the Redis URL {problem}, expected redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], redis+cluster://HOST:PORT,…[/DB] or \
         redis+sentinel://HOST:PORT,…/MASTER, with rediss for TLS and special characters percent-encoded"
    ))
}
