//! Certificates: self-signed ones for `localhost` in files, and those that an authority issues.

use std::path::PathBuf;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tempfile::TempDir;

pub struct Certificate(TempDir);

impl Certificate {
    pub fn new() -> Self {
        let this = Self(tempfile::tempdir().unwrap());
        this.renew();
        this
    }

    /// One that `openssl req` makes with these options, for the kinds of key and signature that rcgen lacks.
    pub fn by_openssl(options: &str) -> Self {
        let this = Self(tempfile::tempdir().unwrap());
        let arguments = format!("req -x509 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem {options}");
        let mut openssl = std::process::Command::new("openssl");
        let output = openssl.args(arguments.split(' ')).current_dir(this.0.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        this
    }

    /// Writes another one, with another key, to the same files.
    pub fn renew(&self) {
        let made = rcgen::generate_simple_self_signed(["localhost", "127.0.0.1"].map(String::from)).unwrap();
        std::fs::write(self.path("cert.pem"), made.cert.pem()).unwrap();
        std::fs::write(self.path("key.pem"), made.signing_key.serialize_pem()).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// For `[server]`.
    pub fn settings(&self) -> String {
        format!("tls_cert = {:?}\ntls_key = {:?}", self.path("cert.pem"), self.path("key.pem"))
    }
}

pub fn authority() -> CertifiedIssuer<'static, KeyPair> {
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.distinguished_name.push(rcgen::DnType::CommonName, "test authority");
    CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
}

/// A certificate and its key.
pub fn issue(name: &str, authority: &CertifiedIssuer<KeyPair>) -> (String, String) {
    let key = KeyPair::generate().unwrap();
    let mut parameters = CertificateParams::new([name.to_owned()]).unwrap();
    parameters.distinguished_name.push(rcgen::DnType::CommonName, name);
    (parameters.signed_by(&key, authority).unwrap().pem(), key.serialize_pem())
}
