//! The certificate that clients see. A certificate or key that cannot serve is found when the config is loaded.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use pgwire::api::auth::sasl::scram::ScramServerAuth;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::error::{Error, Result};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub struct Tls {
    pub acceptor: TlsAcceptor,
    /// Ties a login to this certificate (SCRAM-SHA-256-PLUS).
    pub bound_scram: ScramServerAuth,
}

impl Tls {
    pub fn load(cert_path: &Path, key_path: &Path) -> Result<Self> {
        let cert_pem = read("tls_cert", cert_path)?;
        let chain = CertificateDer::pem_slice_iter(&cert_pem)
            .collect::<Result<Vec<_>, _>>()
            .map_err(|cause| unusable("tls_cert", cert_path, cause))?;
        let mut bound_scram = ScramServerAuth::new();
        bound_scram.configure_certificate(&cert_pem).map_err(|cause| unusable("tls_cert", cert_path, cause))?;

        let key = PrivateKeyDer::from_pem_slice(&read("tls_key", key_path)?).map_err(|cause| {
            unusable("tls_key", key_path, cause).with_hint("The file must hold a PEM private key with no passphrase.")
        })?;
        #[expect(deprecated, reason = "ring's provider, which the replacement takes, is deprecated too")]
        let mut config =
            ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key).map_err(|cause| {
                unusable("tls_key", key_path, cause)
                    .with_hint("The key must belong to the first certificate in tls_cert.")
            })?;
        // libpq's `sslnegotiation=direct` demands it.
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(Self { acceptor: TlsAcceptor::from(Arc::new(config)), bound_scram })
    }
}

fn read(setting: &str, path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path).map_err(|cause| unusable(setting, path, cause))?;
    Ok(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes).to_vec())
}

fn unusable(setting: &str, path: &Path, cause: impl Display) -> Error {
    Error::new("F0000", format!("cannot use {setting} {}: {cause}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(cert: &str, key: &str) -> Result<Tls> {
        let folder = tempfile::tempdir().unwrap();
        let (cert_path, key_path) = (folder.path().join("cert.pem"), folder.path().join("key.pem"));
        std::fs::write(&cert_path, cert).unwrap();
        std::fs::write(&key_path, key).unwrap();
        Tls::load(&cert_path, &key_path)
    }

    fn pair() -> (String, String) {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        (made.cert.pem(), made.signing_key.serialize_pem())
    }

    #[test]
    fn files_saved_on_windows_load() {
        let saved = |pem: &str| format!("\u{feff}{}", pem.replace('\n', "\r\n"));
        let (cert, key) = pair();
        assert_eq!(load(&saved(&cert), &saved(&key)).err(), None);
    }

    #[test]
    fn the_file_at_fault_is_named() {
        let ((cert, key), (_, other_key)) = (pair(), pair());
        for (cert, key, named) in [(&key, &key, "cert.pem"), (&cert, &cert, "key.pem"), (&cert, &other_key, "key.pem")]
        {
            let error = load(cert, key).err().unwrap();
            assert!(error.message().contains(named), "{error}");
        }
    }
}
