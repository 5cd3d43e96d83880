//! The certificate that clients see. A certificate or key that cannot serve is found when the config is loaded.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use ring::digest;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_cert::Certificate;
use x509_cert::der::{AnyRef, Decode, Reader, SliceReader, Tagged};
use x509_cert::spki::AlgorithmIdentifierRef;

use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const KEY_HINT: &str = "The key must belong to the first certificate in tls_cert, and be plain RSA of 2048 to 4096 \
    bits, ECDSA on P-256 or P-384, or Ed25519.";
const RSA_PSS: &str = "1.2.840.113549.1.1.10";
const SHA1: &str = "1.3.14.3.2.26";

pub struct Tls {
    pub acceptor: TlsAcceptor,
    /// Ties a login to this certificate (SCRAM-SHA-256-PLUS). `None` if its signature allows no channel binding.
    pub certificate_hash: Option<Vec<u8>>,
}

impl Tls {
    pub fn load(cert_path: &Path, key_path: &Path) -> Result<Self> {
        let cert_pem = read("tls_cert", cert_path)?;
        let chain = CertificateDer::pem_slice_iter(&cert_pem)
            .collect::<Result<Vec<_>, _>>()
            .map_err(|cause| unusable("tls_cert", cert_path, cause))?;
        let own = chain.first().ok_or_else(|| unusable("tls_cert", cert_path, "it holds no PEM certificate"))?;
        let parsed = Certificate::from_der(own).map_err(|cause| unusable("tls_cert", cert_path, cause))?;
        let certificate_hash = binding_algorithm(&parsed).map(|hash| digest::digest(hash, own).as_ref().to_vec());

        let key = PrivateKeyDer::from_pem_slice(&read("tls_key", key_path)?).map_err(|cause| {
            unusable("tls_key", key_path, cause).with_hint("The file must hold a PEM private key with no passphrase.")
        })?;
        #[expect(deprecated, reason = "ring's provider, which the replacement takes, is deprecated too")]
        let mut config = ServerConfig::builder()
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .map_err(|cause| unusable("tls_key", key_path, cause).with_hint(KEY_HINT))?;
        // libpq's `sslnegotiation=direct` demands it.
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(Self { acceptor: TlsAcceptor::from(Arc::new(config)), certificate_hash })
    }
}

/// The hash that RFC 5929 binds a login to: that of the certificate's signature, with SHA-256 for MD5 and SHA-1.
fn binding_algorithm(certificate: &Certificate) -> Option<&'static digest::Algorithm> {
    let signature = certificate.signature_algorithm();
    let mut oid = signature.oid.to_string();
    if oid == RSA_PSS {
        oid = pss_hash(signature.parameters.as_ref()?.value())?;
    }
    // Each line has the hash with RSA, with ECDSA, and by itself.
    match oid.as_str() {
        "1.2.840.113549.1.1.4" | "1.2.840.113549.1.1.5" | "1.2.840.10045.4.1" | SHA1 => Some(&digest::SHA256),
        "1.2.840.113549.1.1.11" | "1.2.840.10045.4.3.2" | "2.16.840.1.101.3.4.2.1" => Some(&digest::SHA256),
        "1.2.840.113549.1.1.12" | "1.2.840.10045.4.3.3" | "2.16.840.1.101.3.4.2.2" => Some(&digest::SHA384),
        "1.2.840.113549.1.1.13" | "1.2.840.10045.4.3.4" | "2.16.840.1.101.3.4.2.3" => Some(&digest::SHA512),
        _ => None,
    }
}

/// RSA-PSS names its hash in the parameter with the tag `[0]`, which is left out for SHA-1.
fn pss_hash(parameters: &[u8]) -> Option<String> {
    let first = SliceReader::new(parameters).ok()?.decode::<AnyRef<'_>>().ok();
    match first.filter(|first| first.tag().number().value() == 0) {
        Some(hash) => Some(AlgorithmIdentifierRef::from_der(hash.value()).ok()?.oid.to_string()),
        None => Some(SHA1.to_owned()),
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
