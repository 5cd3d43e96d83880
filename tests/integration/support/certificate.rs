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
