//! The certificate that clients see, and the check of theirs. A file that cannot serve is found when the config is loaded.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};
use x509_cert::Certificate;
use x509_cert::der::Decode;

use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::{config, dial};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const KEY_HINT: &str = "The key must belong to the first certificate in tls_cert, and be plain RSA of 2048 to 4096 \
    bits, ECDSA on P-256 or P-384, or Ed25519.";
const COMMON_NAME: &str = "2.5.4.3";

pub struct Tls {
    pub acceptor: TlsAcceptor,
    /// Ties a login to this certificate (SCRAM-SHA-256-PLUS). `None` if its signature allows no channel binding.
    pub certificate_hash: Option<Vec<u8>>,
}

impl Tls {
    pub fn load(cert_path: &Path, key_path: &Path, server: &config::ServerConfig) -> Result<Self> {
        let cert_pem = read("tls_cert", cert_path)?;
        let chain = CertificateDer::pem_slice_iter(&cert_pem)
            .collect::<Result<Vec<_>, _>>()
            .map_err(|cause| unusable("tls_cert", cert_path, cause))?;
        let own = chain.first().ok_or_else(|| unusable("tls_cert", cert_path, "it holds no PEM certificate"))?;
        Certificate::from_der(own).map_err(|cause| unusable("tls_cert", cert_path, cause))?;
        let certificate_hash = dial::certificate_hash(own);

        let key = PrivateKeyDer::from_pem_slice(&read("tls_key", key_path)?).map_err(|cause| {
            unusable("tls_key", key_path, cause).with_hint("The file must hold a PEM private key with no passphrase.")
        })?;
        let clients = match &server.tls_client_ca {
            Some(authorities) => client_verifier(authorities, server.tls_client_crl.as_deref())?,
            None => WebPkiClientVerifier::no_client_auth(),
        };
        #[expect(deprecated, reason = "ring's provider, which the replacement takes, is deprecated too")]
        let mut config = ServerConfig::builder()
            .with_client_cert_verifier(clients)
            .with_single_cert(chain, key)
            .map_err(|cause| unusable("tls_key", key_path, cause).with_hint(KEY_HINT))?;
        // libpq's `sslnegotiation=direct` demands it.
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(Self { acceptor: TlsAcceptor::from(Arc::new(config)), certificate_hash })
    }
}

/// A client may come without a certificate, as cancel requests do. The login decides whether it needed one.
fn client_verifier(authorities: &Path, revoked: Option<&Path>) -> Result<Arc<dyn ClientCertVerifier>> {
    let mut roots = RootCertStore::empty();
    for certificate in read_all("tls_client_ca", authorities)? {
        roots.add(certificate).map_err(|cause| unusable("tls_client_ca", authorities, cause))?;
    }
    let lists = revoked.map(|path| read_all("tls_client_crl", path)).transpose()?.unwrap_or_default();
    #[expect(deprecated, reason = "ring's provider, which the replacement takes, is deprecated too")]
    let verifier = WebPkiClientVerifier::builder(Arc::new(roots)).with_crls(lists).allow_unauthenticated().build();
    verifier.map_err(|cause| unusable("tls_client_crl", revoked.unwrap_or(authorities), cause))
}

/// The common name in a client's certificate, unless it has none or several.
pub fn common_name(certificate: &[u8]) -> Option<String> {
    let certificate = Certificate::from_der(certificate).ok()?;
    let subject = certificate.tbs_certificate().subject();
    let count = subject.iter().filter(|attribute| attribute.oid.to_string() == COMMON_NAME).count();
    subject.common_name().ok()?.filter(|_| count == 1).map(String::from)
}

/// Fails if the file holds none of this kind.
fn read_all<T: PemObject>(setting: &str, path: &Path) -> Result<Vec<T>> {
    match T::pem_slice_iter(&read(setting, path)?).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => {
            Err(unusable(setting, path, "it holds no PEM certificate or list of that kind"))
        }
        found => found.map_err(|cause| unusable(setting, path, cause)),
    }
}

fn read(setting: &str, path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path).map_err(|cause| unusable(setting, path, cause))?;
    Ok(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes).to_vec())
}

fn unusable(setting: &str, path: &Path, cause: impl Display) -> Error {
    Error::new(sqlstate::CONFIG_FILE_ERROR, format!("cannot use {setting} {}: {cause}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(cert: &str, key: &str) -> Result<Tls> {
        let folder = tempfile::tempdir().unwrap();
        let (cert_path, key_path) = (folder.path().join("cert.pem"), folder.path().join("key.pem"));
        std::fs::write(&cert_path, cert).unwrap();
        std::fs::write(&key_path, key).unwrap();
        Tls::load(&cert_path, &key_path, &config::ServerConfig::default())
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
