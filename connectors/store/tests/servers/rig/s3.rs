//! MinIO as an S3 server with one bucket.

use std::fs;
use std::process::Command;

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{Certificate, ClientOptions, ObjectStoreExt, RetryConfig};

use super::process::program;
use super::{Certificates, Process, SECRET, SECRET_IN_URL, Server, free_port};
use crate::block_on;

pub(crate) const BUCKET: &str = "bucket";
pub(crate) const KEY_ID: &str = "tester";

const VARIABLES: [(&str, &str); 6] = [
    ("MINIO_ROOT_USER", KEY_ID),
    ("MINIO_ROOT_PASSWORD", SECRET),
    ("MINIO_BROWSER", "off"),
    // It would ask its makers for a newer version.
    ("MINIO_UPDATE", "off"),
    // It would set aside gigabytes of buffers, and shun the system's disk.
    ("MINIO_CI_CD", "on"),
    // It would size its queue of requests by the machine.
    ("MINIO_API_REQUESTS_MAX", "1000"),
];

pub(crate) struct S3 {
    process: Process,
    pub(crate) endpoint: String,
    /// The test's own way in. It keeps no connection, so it works on any runtime.
    client: AmazonS3,
}

impl S3 {
    pub(crate) fn start() -> Self {
        Self::with(None)
    }

    pub(crate) fn with(certificates: Option<&Certificates>) -> Self {
        let (folder, host) = (tempfile::tempdir().unwrap(), format!("127.0.0.1:{}", free_port()));
        let inside = |path: &str| folder.path().join(path);
        fs::create_dir_all(inside("data").join(BUCKET)).unwrap();
        fs::create_dir(inside("certs")).unwrap();
        let mut endpoint = format!("http://{host}");
        let mut options = ClientOptions::new().with_allow_http(true).with_pool_max_idle_per_host(0);
        if let Some([ca, cert, key]) = certificates.map(Certificates::files) {
            fs::copy(cert, inside("certs/public.crt")).unwrap();
            fs::copy(key, inside("certs/private.key")).unwrap();
            let ca = Certificate::from_pem(&fs::read(ca).unwrap()).unwrap();
            (endpoint, options) = (format!("https://{host}"), options.with_root_certificate(ca));
        }
        let mut command = Command::new(program(&["minio"]));
        command.env_clear().envs(VARIABLES).env("HOME", folder.path());
        command.args(["server", "--quiet", "--certs-dir", "certs", "--address", &host, "data"]);

        #[allow(deprecated)]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = AmazonS3Builder::new()
            .with_access_key_id(KEY_ID)
            .with_secret_access_key(SECRET)
            .with_endpoint(&endpoint)
            .with_bucket_name(BUCKET)
            .with_client_options(options.with_no_system_certificates(true))
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() });
        let (client, process) = (client.build().unwrap(), Process::start(command, folder));
        let mut server = Self { process, endpoint, client };
        server.wait_until_ready();
        server
    }

    pub(crate) fn plant(&self, key: &str, text: &'static str) {
        block_on(self.client.put(&key.into(), text.into())).unwrap();
    }

    pub(crate) fn bytes_of(&self, key: &str) -> Vec<u8> {
        block_on(async { self.client.get(&key.into()).await?.bytes().await }).unwrap().into()
    }
}

impl Server for S3 {
    fn url(&self, prefix: &str) -> String {
        format!("s3://{KEY_ID}:{SECRET_IN_URL}@{BUCKET}/{prefix}?endpoint={}", self.endpoint)
    }

    fn process(&mut self) -> &mut Process {
        &mut self.process
    }

    fn wait_until_ready(&mut self) {
        self.process.wait_until(|| block_on(self.client.put(&"ready".into(), "".into())).is_ok());
    }
}
