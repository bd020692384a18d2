//! Which certificates a shared store's client trusts, and which it shows.

use std::fmt::Display;
use std::sync::Arc;

use rustls::CertificateError::{NotValidForName, NotValidForNameContext};
use rustls::Error::InvalidCertificate;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::error::Error;

#[derive(Clone, PartialEq)]
pub(crate) struct TlsSettings {
    /// What the user knows `root` and `identity` as, for errors.
    pub names: [&'static str; 2],
    /// In PEM. `None` for the system's.
    pub root: Option<Vec<u8>>,
    /// A certificate and its key, in PEM.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    pub accepts_any_certificate: bool,
    /// Whether a trusted certificate will do whatever names it has.
    pub accepts_any_name: bool,
}

impl TlsSettings {
    /// Trusts the system's certificates, and shows none.
    pub(crate) fn new(names: [&'static str; 2]) -> Self {
        let (root, identity) = (None, None);
        Self { names, root, identity, accepts_any_certificate: false, accepts_any_name: false }
    }

    /// `hosts` are those in the store's URL.
    pub(crate) fn client_config(&self, hosts: &[&str]) -> Result<ClientConfig, Error> {
        // Installing a provider is left to the app, whose own call would otherwise fail.
        #[allow(
            deprecated,
            reason = "it lacks only post-quantum key exchange, and builds wherever there is a C compiler"
        )]
        let ring = || Arc::new(crypto::ring::default_provider());
        let provider = CryptoProvider::get_default().map_or_else(ring, Arc::clone);
        let name_of = |host: &&str| ServerName::try_from(host.to_string()).ok();
        let is_host_name = |name: &ServerName<'_>| matches!(name, ServerName::DnsName(_));
        let verifier = Verifier {
            trusted: (!self.accepts_any_certificate)
                .then(|| self.trusted(&provider))
                .transpose()?,
            accepts_any_name: self.accepts_any_name,
            seed_names: hosts.iter().filter_map(name_of).filter(is_host_name).collect(),
            provider: Arc::clone(&provider),
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(unusable("the rustls provider"))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        match &self.identity {
            Some((chain, key)) => {
                let setting = self.names[1];
                let chain = certificates(chain, setting)?;
                let key = PrivateKeyDer::from_pem_slice(key)
                    .map_err(|_| Error::new(format!("{setting} has no key in PEM")))?;
                builder.with_client_auth_cert(chain, key).map_err(unusable(setting))
            }
            None => Ok(builder.with_no_client_auth()),
        }
    }

    fn trusted(&self, provider: &Arc<CryptoProvider>) -> Result<Arc<WebPkiServerVerifier>, Error> {
        let (certificates, source) = match &self.root {
            Some(pem) => (certificates(pem, self.names[0])?, self.names[0]),
            None => (rustls_native_certs::load_native_certs().certs, "the system's certificates"),
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates);
        WebPkiServerVerifier::builder_with_provider(roots.into(), Arc::clone(provider))
            .build()
            .map_err(unusable(source))
    }
}

fn certificates(pem: &[u8], setting: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    // The parser's message may quote a line, and the text may hold a key.
    let not_pem = |_| Error::new(format!("{setting} is not in PEM"));
    CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().map_err(not_pem)
}

fn unusable<E: Display>(what: &str) -> impl Fn(E) -> Error {
    move |cause| Error::new(format!("{what} cannot be used for TLS: {cause}"))
}

#[derive(Debug)]
struct Verifier {
    /// `None` accepts any certificate.
    trusted: Option<Arc<WebPkiServerVerifier>>,
    accepts_any_name: bool,
    /// A cluster or Sentinel may announce its servers by address, while their certificates have only
    /// the host name that is in the URL.
    seed_names: Vec<ServerName<'static>>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trusted) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        let verify =
            |name: &ServerName<'_>| trusted.verify_server_cert(certificate, chain, name, ocsp, now);
        // The name is checked last, so an error about it means that the rest is sound.
        verify(name).or_else(|error| match (&error, name) {
            (InvalidCertificate(NotValidForName | NotValidForNameContext { .. }), _)
                if self.accepts_any_name =>
            {
                Ok(ServerCertVerified::assertion())
            }
            (_, ServerName::IpAddress(_)) => {
                self.seed_names.iter().find_map(|seed| verify(seed).ok()).ok_or(error)
            }
            _ => Err(error),
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls12_signature(message, certificate, signature, algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
