//! Reading a PostgreSQL URL. The driver reads all of it but the options for TLS, which have libpq's meaning.

use std::error::Error as _;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::error::Error;
use crate::store::tls::TlsSettings;

const TLS_OPTIONS: [&str; 4] = ["sslmode", "sslrootcert", "sslcert", "sslkey"];

/// How to reach the server.
#[derive(Clone)]
pub(in crate::store::database) struct Access {
    pub config: Config,
    tls: TlsSettings,
}

/// No message quotes the URL, since a mistake may have put the password anywhere in it.
fn malformed(problem: impl std::fmt::Display) -> Error {
    Error::new(format!("the PostgreSQL URL {problem}"))
}

impl Access {
    pub(in crate::store::database) fn from_url(url: &str) -> Result<Self, Error> {
        let Some((_, rest)) = url.split_once(':').filter(|(_, rest)| rest.starts_with("//")) else {
            return Err(malformed("must begin with postgres://"));
        };
        // The driver takes all before the first @ for the login, and would show what follows as the host.
        if rest[2..].rsplit_once('@').is_some_and(|(login, _)| login.contains(['@', '/', '?'])) {
            return Err(malformed(
                "is ambiguous: in a user, a password or an option, write @ as %40, / as %2F and ? as %3F",
            ));
        }
        let (place, query) = url.split_once('?').unwrap_or((url, ""));
        let (mut tls_options, mut others) = ([const { None }; 4], Vec::new());
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            match TLS_OPTIONS.iter().position(|known| *known == name) {
                Some(index) => {
                    tls_options[index] = Some(percent_decode_str(value).decode_utf8_lossy());
                }
                None => others.push(option),
            }
        }
        let mut config: Config = format!("{place}?{}", others.join("&")).parse().map_err(
            |error: tokio_postgres::Error| {
                malformed(format_args!("is malformed: {}", error.source().unwrap_or(&error)))
            },
        )?;
        if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
            return Err(malformed("has no host, expected postgres://USER:PASSWORD@HOST/DATABASE"));
        }
        if config.get_application_name().is_none() {
            config.application_name("tower-sluice");
        }
        let (mode, tls) = tls_of(tls_options.each_ref().map(Option::as_deref))?;
        config.ssl_mode(mode);
        Ok(Self { config, tls })
    }

    pub(super) fn hosts(&self) -> Vec<String> {
        let name = |host: &Host| match host {
            Host::Tcp(name) => name.clone(),
            #[cfg(unix)]
            Host::Unix(path) => path.display().to_string(),
        };
        self.config.get_hosts().iter().map(name).collect()
    }

    pub(super) fn connector(&self) -> Result<MakeRustlsConnect, Error> {
        let mut config = self.tls.client_config(&[])?;
        // `sslnegotiation=direct` needs it.
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(MakeRustlsConnect::new(config))
    }
}

/// Takes the values of [`TLS_OPTIONS`].
fn tls_of(
    [mode, root, certificate, key]: [Option<&str>; 4],
) -> Result<(SslMode, TlsSettings), Error> {
    let read = |option: &str, path: &str| {
        std::fs::read(path).map_err(|cause| malformed(format!("has `{option}` {path:?}: {cause}")))
    };
    let mut tls = TlsSettings::new(["`sslrootcert`", "`sslcert` or `sslkey`"]);
    let trusts_system = root == Some("system");
    tls.root = root.filter(|_| !trusts_system).map(|path| read("sslrootcert", path)).transpose()?;
    tls.identity = match (certificate, key) {
        (Some(certificate), Some(key)) => {
            Some((read("sslcert", certificate)?, read("sslkey", key)?))
        }
        (None, None) => None,
        _ => return Err(malformed("needs both `sslcert` and `sslkey`, or neither")),
    };
    let mode = mode.unwrap_or(if trusts_system { "verify-full" } else { "prefer" });
    tls.accepts_any_certificate = !mode.starts_with("verify") && root.is_none();
    // Anyone can get a certificate that the system trusts, so under those only the name proves anything.
    tls.accepts_any_name = mode != "verify-full" && tls.root.is_some();
    let mode = match mode {
        "disable" => SslMode::Disable,
        "allow" | "prefer" => SslMode::Prefer,
        "require" | "verify-ca" | "verify-full" => SslMode::Require,
        _ => {
            let expected = "disable, allow, prefer, require, verify-ca or verify-full";
            return Err(malformed(format!("has an unknown `sslmode`, expected {expected}")));
        }
    };
    Ok((mode, tls))
}
