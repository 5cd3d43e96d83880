//! The `tls-server-end-point` channel binding, which ties a SCRAM login to the server's certificate.

use ring::digest;
use x509_cert::Certificate;
use x509_cert::der::{AnyRef, Decode, Reader, SliceReader, Tagged};
use x509_cert::spki::AlgorithmIdentifierRef;

const RSA_PSS: &str = "1.2.840.113549.1.1.10";
const SHA1: &str = "1.3.14.3.2.26";

/// `None` if the certificate's signature allows no channel binding.
pub fn certificate_hash(der: &[u8]) -> Option<Vec<u8>> {
    Some(digest::digest(binding_algorithm(&Certificate::from_der(der).ok()?)?, der).as_ref().to_vec())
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
