//! What stops start-up, what it says, and that the right credentials serve.

use std::process::Command;

use kvrelay::{CacheIdentity, CacheSpec, Dtype, Group, Retention, Stack};
use kvrelay_store::StoreConnector;
use serde_json::json;

use crate::rig::{
    BUCKET, Certificates, Cluster, KEY_ID, S3, SECRET, SECRET_IN_URL, Server, Valkey, free_port,
};
use crate::{CHUNK, dense, scenario, second_hit, store, try_run};

#[track_caller]
fn assert_refused(url: &str, cause: &str) {
    let outcome = try_run(scenario(dense(), store(json!({"url": url})), &[(1, 1)]), |_| {});
    let Err(refusal) = outcome.map_err(|refusal| format!("{refusal:?}")) else {
        panic!("{url} was taken");
    };
    assert!(refusal.contains(cause) && !refusal.contains("hunter"), "{url}: {refusal}");
}

/// `url` serves, and what was made from it does not show its password.
fn assert_serves(url: &str) {
    assert_eq!(second_hit(url), CHUNK, "{url}");
    let identity = CacheIdentity::new("m", Dtype::Bf16);
    let cache = CacheSpec::new(identity, [Group::new(Retention::Full, 16, 8)]).unwrap();
    let configured = Stack::from_json(&store(json!({"url": url})).to_string(), &cache).unwrap();
    let given = Stack::new(StoreConnector::new(kvrelay_store::open(url).unwrap()));
    let shown = format!("{configured:?} {given:?}");
    assert!(shown.contains("StoreConnector") && !shown.contains("hunter"), "{shown}");
}

#[test]
fn a_bad_url() {
    // Should one be taken, it leads to a port on loopback where nothing listens.
    let host = format!("127.0.0.1:{}", free_port());
    for (url, cause) in [
        ("valkey://", "a host is missing"),
        ("valkey:/:hunter2@HOST", "does not start with SCHEME://"),
        (" valkey://:hunter2@HOST", "does not start with SCHEME://"),
        ("valky://:hunter2@HOST", "the nearest is `valkey`"),
        ("valkey://:hunter2", "a port is not a number"),
        ("valkey://hunter2@HOST", "a user has no password"),
        ("valkey://:hunter2/x@HOST", "write `/` as %2F"),
        ("valkey://:hunter2%ff@HOST", "is not UTF-8"),
        ("valkey://HOST/hunter2", "the database is not a number"),
        ("valkey://HOST/1?cluster=true", "database 0 only"),
        ("valkey://HOST,HOST", "several hosts need `cluster=true`"),
        ("valkey://HOST?cluster=yes", "neither `true` nor `false`"),
        ("valkey://HOST?password=hunter2", "unknown option `password`"),
        ("valkey://HOST?hunter2", "NAME=VALUE"),
        ("valkey://HOST?ttl_s=0", "`ttl_s` is not a whole number"),
        ("valkey://HOST?ttl_s=1&ttl_s=2", "given twice"),
        ("valkey://HOST?prefix=*", "`prefix` takes"),
        ("valkey://HOST?password_file=absent", "cannot read `password_file`"),
        ("valkey://HOST?ca_file=Cargo.toml", "certificates need TLS"),
        ("valkeys://HOST?ca_file=Cargo.toml", "holds no PEM certificate"),
        ("valkeys://HOST?key_file=Cargo.toml", "go together"),
        ("s3://k:hunter2@?endpoint=http://HOST", "the bucket is missing"),
        ("s3://k:hunter2@b/../c?endpoint=http://HOST", "the prefix takes"),
        ("s3://k@b?endpoint=http://HOST", "there are no credentials"),
        ("s3://k%0a:hunter2@b?endpoint=http://HOST", "the credentials have a space"),
        ("s3://k:hunter2@b?endpoint=HOST", "the endpoint is not"),
        ("s3://k:hunter2@b?endpoint=http://k:hunter2%40HOST", "the endpoint is not"),
        ("s3://k:hunter2@b?endpoint=http://HOST&region=a%20b", "the region is malformed"),
        ("s3://k:hunter2@b?endpoint=http://HOST&credentials=env", "the only value"),
        ("s3://k:hunter2@b?endpoint=https://HOST&ca_file=Cargo.toml", "holds no PEM certificate"),
    ] {
        assert_refused(&url.replace("HOST", &host), cause);
    }
}

#[test]
fn valkey_passwords() {
    let mut server = Valkey::with_password();
    server.ask::<()>("ACL SETUSER engine on >hunter3 ~kvrelay:* +@string +@keyspace +select");
    let (host, file) =
        (format!("127.0.0.1:{}", server.port), server.process().folder().join("secret"));
    std::fs::write(&file, format!("{SECRET}\n")).unwrap();

    assert_refused(&format!("valkey://{host}"), "NOAUTH");
    assert_refused(&format!("valkey://:hunter3@{host}"), "WRONGPASS");
    assert_refused(
        &format!("valkey://engine:hunter3@{host}?prefix=other"),
        "permissions to access",
    );
    assert_refused(&format!("valkey://:{SECRET_IN_URL}@{host}/99"), "out of range");
    assert_refused(&format!("valkey://:{SECRET_IN_URL}@{host}?cluster=true"), "is no cluster");
    assert_serves(&format!("valkey://:{SECRET_IN_URL}@{host}"));
    assert_serves(&format!("valkey://{host}/1?password_file={}", file.display()));
    assert_serves(&format!("redis://engine:hunter3@{host}/2"));
    assert_eq!(server.ask::<String>("INFO keyspace").matches(":keys=1,").count(), 3);
}

#[test]
fn valkey_tls() {
    let certificates = Certificates::new();
    let ((_server, port), [ca, cert, key]) =
        (Valkey::with_tls(&certificates), certificates.files());
    let url = format!("valkeys://:{SECRET_IN_URL}@127.0.0.1:{port}");
    let client = format!("cert_file={cert}&key_file={key}");
    assert_refused(&format!("{url}?{client}"), "invalid peer certificate");
    assert_serves(&format!("{url}?{client}&ca_file={ca}"));
}

#[test]
fn cluster_passwords_and_tls() {
    let certificates = Certificates::new();
    let cluster = Cluster::with(Some(&certificates));
    assert_refused(&cluster.url("kv").replace(SECRET_IN_URL, "hunter3"), "WRONGPASS");
    assert_refused(&cluster.nodes[0].url("kv"), "add `cluster=true`");
    assert_serves(&cluster.url("kv"));
}

#[test]
fn s3_keys_and_tls() {
    let certificates = Certificates::new();
    let (server, [ca, ..]) = (S3::with(Some(&certificates)), certificates.files());
    assert_refused(&server.url("kv"), "invalid peer certificate");
    let url = format!("{}&ca_file={ca}", server.url("kv"));
    assert_refused(&url.replace(SECRET_IN_URL, "hunter3"), "SignatureDoesNotMatch");
    assert_refused(&url.replace(KEY_ID, "stranger"), "InvalidAccessKeyId");
    assert_refused(&url.replace(BUCKET, "absent"), "NoSuchBucket");
    assert_serves(&url);
}

/// The variables are the whole process's, so it runs itself again with just those that it means.
#[test]
fn s3_keys_from_the_environment() {
    const URL: &str = "KVRELAY_TEST_URL";
    match (std::env::var(URL), std::env::var("AWS_ACCESS_KEY_ID")) {
        (Ok(url), Ok(_)) => return assert_serves(&url),
        (Ok(url), Err(_)) => return assert_refused(&url, "set AWS_ACCESS_KEY_ID"),
        (Err(_), _) => {}
    }
    let server = S3::start();
    let keys = [("AWS_ACCESS_KEY_ID", KEY_ID), ("AWS_SECRET_ACCESS_KEY", SECRET)];
    for keys in [&keys[..], &[]] {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args(["--exact", "bad_input::s3_keys_from_the_environment"]);
        again.env_clear().envs(keys.iter().copied());
        let output = again.env(URL, format!("s3://{BUCKET}?endpoint={}", server.endpoint)).output();
        let output = String::from_utf8(output.unwrap().stdout).unwrap();
        assert!(output.contains("ok. 1 passed"), "{output}");
    }
}
