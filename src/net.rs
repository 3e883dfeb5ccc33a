//! The HTTP client and its proxy and certificate settings.

use anyhow::{Context, ensure};
use reqwest::{NoProxy, Proxy};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, SignatureScheme};
use rustls_platform_verifier::Verifier;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use url::Url;

/// Covers one HTTP request, from connecting to the end of the response.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// Settings for outbound connections.
#[derive(Clone, Debug, Default)]
pub struct NetworkSettings {
    pub proxy: Option<Url>,
    /// Certificates to trust in addition to the system's.
    pub ca_file: Option<PathBuf>,
}

impl NetworkSettings {
    /// Returns a client builder with the timeout, proxies and certificates set, and redirects disabled.
    pub fn create_client_builder(&self) -> anyhow::Result<reqwest::ClientBuilder> {
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but is the provider that this build has")]
        let provider = Arc::new(crypto::ring::default_provider());
        let verifier = LazyVerifier {
            roots: self.load_root_certificates()?,
            provider: provider.clone(),
            verifier: OnceLock::new(),
        };
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        let builder = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .user_agent(concat!("jobherald/", env!("CARGO_PKG_VERSION")))
            .timeout(REQUEST_TIMEOUT)
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy();
        Ok(self.build_proxies()?.into_iter().fold(builder, reqwest::ClientBuilder::proxy))
    }

    /// reqwest would read the same variables itself, but would send loopback traffic to the proxy too.
    fn build_proxies(&self) -> anyhow::Result<Vec<Proxy>> {
        let read_variable = |name: &str| {
            [name, &name.to_lowercase()]
                .iter()
                .find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
        };
        let mut proxies = Vec::new();
        if let Some(url) = &self.proxy {
            proxies.push(Proxy::all(url.clone()).map_err(reqwest::Error::without_url).context("cannot use `proxy`")?);
        } else {
            type ProxyConstructor = fn(String) -> reqwest::Result<Proxy>;
            for (name, constructor) in [
                ("HTTPS_PROXY", Proxy::https as ProxyConstructor),
                ("HTTP_PROXY", Proxy::http),
                ("ALL_PROXY", Proxy::all),
            ] {
                let proxy = read_variable(name).map(constructor).transpose().map_err(reqwest::Error::without_url);
                proxies.extend(proxy.with_context(|| format!("cannot use {name}"))?);
            }
        }
        let bypass_list = format!("localhost,127.0.0.0/8,::1,{}", read_variable("NO_PROXY").unwrap_or_default());
        Ok(proxies.into_iter().map(|proxy| proxy.no_proxy(NoProxy::from_string(&bypass_list))).collect())
    }

    /// Reads the certificates in `ca_file`.
    pub fn load_root_certificates(&self) -> anyhow::Result<Vec<CertificateDer<'static>>> {
        let Some(path) = &self.ca_file else { return Ok(Vec::new()) };
        let roots: Vec<_> = CertificateDer::pem_file_iter(path)
            .and_then(Iterator::collect)
            .with_context(|| format!("cannot read ca_file {}", path.display()))?;
        ensure!(!roots.is_empty(), "ca_file {} contains no PEM certificate", path.display());
        Ok(roots)
    }
}

/// The platform's verifier, loaded at the first handshake. Reading the system's certificates is slow, and fails on a
/// machine that has none, where plain HTTP must still work.
#[derive(Debug)]
struct LazyVerifier {
    roots: Vec<CertificateDer<'static>>,
    provider: Arc<CryptoProvider>,
    verifier: OnceLock<Result<Verifier, rustls::Error>>,
}

impl LazyVerifier {
    fn get_verifier(&self) -> Result<&Verifier, rustls::Error> {
        let load = || Verifier::new_with_extra_roots(self.roots.clone(), self.provider.clone());
        self.verifier.get_or_init(load).as_ref().map_err(Clone::clone)
    }
}

impl ServerCertVerifier for LazyVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.get_verifier()?.verify_server_cert(certificate, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.get_verifier()?.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.get_verifier()?.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
