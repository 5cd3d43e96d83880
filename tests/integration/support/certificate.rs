//! A self-signed certificate for `localhost` and its address, in files.

use std::path::PathBuf;

use tempfile::TempDir;

pub struct Certificate(TempDir);

impl Certificate {
    pub fn new() -> Self {
        let this = Self(tempfile::tempdir().unwrap());
        this.renew();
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
