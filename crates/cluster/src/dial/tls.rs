//! TLS to shards. Each `sslmode` checks what it checks in libpq.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_rustls::{TlsConnector, rustls};

use crate::config::{ChannelBinding, ShardUrl, SslMode};

/// Signature schemes that the `ring` crate cannot verify: P-521, Ed448, and RSA keys that are restricted to PSS.
const UNVERIFIABLE_SCHEMES: [u16; 5] = [0x0603, 0x0808, 0x0809, 0x080a, 0x080b];

pub fn connector(url: &ShardUrl) -> Result<TlsConnector, String> {
    #[expect(deprecated, reason = "ring is the one cryptography library that the crate builds")]
    let provider = Arc::new(crypto::ring::default_provider());
    let trusted = match &url.ssl_root_cert {
        _ if url.ssl_mode == SslMode::Disable => None,
        Some(path) => Some(certificates(path)?),
        None => (url.ssl_mode >= SslMode::VerifyCa).then(|| rustls_native_certs::load_native_certs().certs),
    };
    let verifier = CertificateVerifier {
        checks_signature: trusted.is_some() || url.channel_binding == ChannelBinding::Require,
        trust: trusted.map(Trust::new),
        checks_name: url.ssl_mode == SslMode::VerifyFull,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let config = match url.ssl_cert.as_ref().zip(url.ssl_key.as_ref()) {
        None => builder.with_no_client_auth(),
        Some((certificate, key)) => {
            let bad_key = |error: &dyn std::error::Error| format!("cannot use the key {}: {error}", key.display());
            let key = PrivateKeyDer::from_pem_file(key).map_err(|error| bad_key(&error))?;
            builder.with_client_auth_cert(certificates(certificate)?, key).map_err(|error| bad_key(&error))?
        }
    };
    Ok(Arc::new(config).into())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(format!("{} holds no PEM certificate", path.display())),
        found => found.map_err(|error| format!("cannot read the certificates in {}: {error}", path.display())),
    }
}

#[derive(Debug)]
struct Trust {
    certificates: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
}

impl Trust {
    fn new(certificates: Vec<CertificateDer<'static>>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        Self { certificates, roots }
    }
}

#[derive(Debug)]
struct CertificateVerifier {
    /// `None` encrypts without asking who the server is.
    trust: Option<Trust>,
    /// Whether the server must prove that it has the certificate's key. That tells nothing unless the certificate is
    /// trusted or a login must be bound to it, and skipping it lets every kind of key and certificate through.
    checks_signature: bool,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trust) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        let parsed = ParsedCertificate::try_from(certificate)?;
        let (roots, algorithms) = (&trust.roots, self.algorithms.all);
        // A self-signed certificate that is its own `sslrootcert` is common, but webpki does not accept it as a chain.
        if !trust.certificates.contains(certificate) {
            rustls::client::verify_server_cert_signed_by_trust_anchor(&parsed, roots, intermediates, now, algorithms)?;
        }
        if self.checks_name {
            rustls::client::verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if !self.checks_signature {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if !self.checks_signature {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let mut schemes = self.algorithms.supported_schemes();
        if !self.checks_signature {
            schemes.extend(UNVERIFIABLE_SCHEMES.map(SignatureScheme::from));
        }
        schemes
    }
}
