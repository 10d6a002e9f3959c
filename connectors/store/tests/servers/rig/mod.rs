//! Servers that a test starts, harms and ends.

mod certificates;
mod process;
mod proxy;
mod s3;
mod valkey;

pub(crate) use certificates::Certificates;
pub(crate) use process::{Process, free_port};
pub(crate) use proxy::Proxy;
pub(crate) use s3::{BUCKET, KEY_ID, S3};
pub(crate) use valkey::{Cluster, Valkey};

/// The password of whichever server has one. It needs escaping, and is easy to search for.
pub(crate) const SECRET: &str = "hunter2/@?";
pub(crate) const SECRET_IN_URL: &str = "hunter2%2F%40%3F";

pub(crate) trait Server {
    /// The URL of a store on it. Stores with different `prefix`es share nothing.
    fn url(&self, prefix: &str) -> String;

    /// Its process, or one of them.
    fn process(&mut self) -> &mut Process;

    fn wait_until_ready(&mut self);
}
