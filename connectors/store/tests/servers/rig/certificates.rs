//! An authority, and a certificate of its making for 127.0.0.1 that serves servers and clients.

use std::process::Command;

use tempfile::TempDir;

use super::process::program;

const AUTHORITY: &str = "-subj /CN=authority -keyout ca.key -out ca.pem";
const LEAF: &str = "-subj /CN=leaf -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
    -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";

pub(crate) struct Certificates(TempDir);

impl Certificates {
    pub(crate) fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for which in [AUTHORITY, LEAF] {
            let arguments =
                format!("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes {which}");
            let mut openssl = Command::new(program(&["openssl"]));
            let output = openssl.args(arguments.split(' ')).current_dir(&folder).output().unwrap();
            assert!(output.status.success(), "{output:?}");
        }
        Self(folder)
    }

    /// The paths of the authority's certificate, the other one, and that one's key.
    pub(crate) fn files(&self) -> [String; 3] {
        ["ca.pem", "cert.pem", "key.pem"].map(|name| self.0.path().join(name).display().to_string())
    }
}
