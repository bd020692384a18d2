//! Opening a connection: the socket, TLS and the login.

use std::sync::{Arc, OnceLock};

use redis::RedisConnectionInfo;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::connection::{Socket, explain};
use super::url::{Address, Url};
use crate::error::{Error, ensure};
use crate::store::remote::backend::BoxFuture;
use crate::store::tls::TlsSettings;

/// Gives a user name and a password.
pub(crate) type Credentials =
    Arc<dyn Fn() -> BoxFuture<Result<(String, String), Error>> + Send + Sync>;

/// How to reach a store's servers.
#[derive(Clone)]
pub(crate) struct Access {
    pub url: Url,
    pub tls: TlsSettings,
    pub sentinel_login: RedisConnectionInfo,
    /// Takes the place of the URL's user and password.
    pub credentials: Option<Credentials>,
}

impl Access {
    pub(crate) fn from_url(url: &str) -> Result<Self, Error> {
        let tls = TlsSettings::new(["`tls_root`", "`tls_identity`"]);
        let sentinel_login = RedisConnectionInfo::default();
        Ok(Self { url: Url::parse(url)?, tls, sentinel_login, credentials: None })
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.tls == TlsSettings::new(self.tls.names) {
            return Ok(());
        }
        ensure(
            self.url.is_tls,
            "tls_root",
            "and the other TLS settings need a URL that begins with rediss",
        )?;
        self.connector().map(drop)
    }

    fn connector(&self) -> Result<TlsConnector, Error> {
        let hosts = self.url.seeds.iter().filter_map(|seed| match seed {
            Address::Tcp(host, _) => Some(host.as_str()),
            Address::Unix(_) => None,
        });
        Ok(Arc::new(self.tls.client_config(&hosts.collect::<Vec<_>>())?).into())
    }
}

pub(crate) struct Dialer {
    pub access: Access,
    /// Made on first use, by when the app has installed its rustls provider.
    connector: OnceLock<Result<TlsConnector, Error>>,
}

impl Dialer {
    pub(crate) fn new(access: Access) -> Self {
        Self { access, connector: OnceLock::new() }
    }

    /// Connects to a server that holds data.
    pub(crate) async fn connect(&self, address: &Address) -> Result<Socket, Error> {
        let mut login = self.access.url.login.clone();
        if let Some(credentials) = &self.access.credentials {
            let (user, password) = credentials().await?;
            login = login.set_username(user).set_password(password);
        }
        let has_password = login.password().is_some();
        let mut connection = self.connect_as(address, login).await?;
        // A server that wants a password hangs up on a command as long as our script, and would not say why.
        if !has_password
            && let Err(error) = connection.exchange(redis::cmd("PING")).await?.extract_error()
            && error.code() == Some("NOAUTH")
        {
            return Err(explain(error));
        }
        Ok(connection)
    }

    pub(super) async fn connect_as(
        &self,
        address: &Address,
        login: RedisConnectionInfo,
    ) -> Result<Socket, Error> {
        let failed = |error: std::io::Error| explain(error.into());
        let (host, port) = match address {
            Address::Tcp(host, port) => (host, *port),
            #[cfg(unix)]
            Address::Unix(path) => {
                let stream = tokio::net::UnixStream::connect(path).await.map_err(failed)?;
                return Socket::log_in(stream, login).await;
            }
            #[cfg(not(unix))]
            Address::Unix(_) => return Err(Error::new("this system has no Unix sockets")),
        };
        let stream = TcpStream::connect((host.as_str(), port)).await.map_err(failed)?;
        stream.set_nodelay(true).map_err(failed)?;
        if !self.access.url.is_tls {
            return Socket::log_in(stream, login).await;
        }
        let connector = self.connector.get_or_init(|| self.access.connector()).clone()?;
        let name = ServerName::try_from(host.clone())
            .map_err(|_| Error::new(format!("{host:?} is no host name that TLS can check")))?;
        Socket::log_in(connector.connect(name, stream).await.map_err(failed)?, login).await
    }
}
