//! Reads the S3 client's settings from the URL and the `AWS_` environment variables.

use std::time::Duration;

use kvrelay_core::{Result, ensure, error};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{BackoffConfig, Certificate, ClientOptions, RetryConfig};
use url::Url;

use crate::Location;
use crate::server::address::{Address, is_made_of};

const OPTIONS: &[&str] = &["ca_file", "credentials", "endpoint", "region", "virtual_hosted"];

/// AWS reserves it for directory buckets, whose names are `NAME--ZONE--x-s3`.
const DIRECTORY_BUCKET_SUFFIX: &str = "--x-s3";

/// The variables that locate a role's credentials. If none is set, `credentials=instance` asks the
/// instance metadata service.
const ROLE_VARIABLES: &[(&str, AmazonS3ConfigKey)] = &[
    ("AWS_WEB_IDENTITY_TOKEN_FILE", AmazonS3ConfigKey::WebIdentityTokenFile),
    ("AWS_ROLE_ARN", AmazonS3ConfigKey::RoleArn),
    ("AWS_ROLE_SESSION_NAME", AmazonS3ConfigKey::RoleSessionName),
    ("AWS_ENDPOINT_URL_STS", AmazonS3ConfigKey::StsEndpoint),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", AmazonS3ConfigKey::ContainerCredentialsRelativeUri),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", AmazonS3ConfigKey::ContainerCredentialsFullUri),
    ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", AmazonS3ConfigKey::ContainerAuthorizationTokenFile),
];

/// Enough for a stale connection. The client's own default takes three minutes.
const RETRIES: RetryConfig = RetryConfig {
    backoff: BackoffConfig {
        init_backoff: Duration::from_millis(20),
        max_backoff: Duration::from_millis(100),
        base: 2.0,
    },
    max_retries: 2,
    retry_timeout: Duration::from_secs(10),
};

pub(super) struct Settings {
    pub(super) builder: AmazonS3Builder,
    pub(super) bucket: String,
    pub(super) prefix: Path,
}

impl Settings {
    pub(super) fn parse(location: &Location) -> Result<Self> {
        let address = Address::parse(location, OPTIONS)?;
        let bucket = address.authority.to_owned();
        ensure!(
            bucket.starts_with(char::is_alphanumeric) && is_made_of(&bucket, "-_."),
            Config,
            "the bucket is missing or malformed: write s3://BUCKET/PREFIX?endpoint=URL"
        );
        let prefix = Path::parse(address.path).ok().filter(|_| is_made_of(address.path, "-_./="));
        let prefix = prefix.ok_or_else(|| {
            error!(Config, "the prefix takes letters, digits and -_.= between single slashes")
        })?;
        let region = setting(&address, "region", ["AWS_REGION", "AWS_DEFAULT_REGION"]);
        let region = region.unwrap_or_else(|| "us-east-1".to_owned());
        ensure!(is_made_of(&region, "-_"), Config, "the region is malformed");

        let mut builder = with_credentials(&address)?
            .with_bucket_name(&bucket)
            .with_region(region)
            .with_virtual_hosted_style_request(address.flag("virtual_hosted")?)
            .with_retry(RETRIES)
            // Objects carry checksums, and hashing them again would block the runtime.
            .with_unsigned_payload(true)
            // Not every server supports bulk deletes.
            .with_disable_bulk_delete(true);
        let endpoint = endpoint(&address)?;
        let plain = endpoint.as_ref().is_some_and(|endpoint| endpoint.scheme() == "http");
        builder = match endpoint {
            Some(endpoint) => builder.with_endpoint(endpoint.as_str().trim_end_matches('/')),
            // The client gets a directory bucket's session from AWS itself, whatever the endpoint.
            None => builder.with_s3_express(bucket.ends_with(DIRECTORY_BUCKET_SUFFIX)),
        };
        Ok(Self { builder: builder.with_client_options(client(&address, plain)?), bucket, prefix })
    }
}

/// A builder with explicit keys, unless the URL asks for a role's credentials. Missing keys are an
/// error, because the client would otherwise look for credentials on the network.
fn with_credentials(address: &Address<'_>) -> Result<AmazonS3Builder> {
    let in_url = address.user.is_some() || address.password.is_some();
    if let Some(source) = address.option("credentials") {
        ensure!(source == "instance", Config, "the only value of `credentials` is `instance`");
        ensure!(!in_url, Config, "it has both keys and `credentials=instance`");
        let set = ROLE_VARIABLES.iter().filter_map(|(name, key)| Some((*key, variable(name)?)));
        return Ok(set.fold(AmazonS3Builder::new(), |all, (key, text)| all.with_config(key, text)));
    }
    let keys = match in_url {
        true => [address.user.clone(), address.password.clone(), None],
        false => ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"].map(variable),
    };
    // The client panics on characters that an HTTP header cannot hold.
    let printable = keys.iter().flatten().all(|key| key.bytes().all(|at| at.is_ascii_graphic()));
    ensure!(printable, Config, "the credentials have a space, or a character that is not ASCII");
    let [Some(id), Some(secret), token] = keys else {
        return Err(error!(
            Config,
            "there are no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, write \
             s3://KEY:SECRET@BUCKET, or add `credentials=instance` to use the machine's role"
        ));
    };
    let builder = AmazonS3Builder::new().with_access_key_id(id).with_secret_access_key(secret);
    Ok(token.into_iter().fold(builder, AmazonS3Builder::with_token))
}

fn endpoint(address: &Address<'_>) -> Result<Option<Url>> {
    let Some(text) = setting(address, "endpoint", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"])
    else {
        return Ok(None);
    };
    let endpoint = Url::parse(&text).ok().filter(|url| {
        matches!(url.scheme(), "http" | "https") && is_made_of(url.as_str(), "-_.:/[]")
    });
    endpoint.map(Some).ok_or_else(|| error!(Config, "the endpoint is not http[s]://HOST[:PORT]"))
}

fn client(address: &Address<'_>, plain: bool) -> Result<ClientOptions> {
    // The caller sets the deadline.
    let client = ClientOptions::new().with_timeout_disabled().with_allow_http(plain);
    let Some(pem) = address.certificates("ca_file")? else {
        // A machine that makes no TLS connection need not have any roots.
        return Ok(
            client.with_no_system_certificates(plain && address.option("credentials").is_none())
        );
    };
    ensure!(!plain, Config, "`ca_file` needs an https endpoint");
    let roots =
        Certificate::from_pem_bundle(&pem).map_err(|_| error!(Config, "`ca_file` is malformed"))?;
    Ok(roots.into_iter().fold(client, ClientOptions::with_root_certificate))
}

fn setting(address: &Address<'_>, option: &str, variables: [&str; 2]) -> Option<String> {
    address.option(option).map(String::from).or_else(|| variables.into_iter().find_map(variable))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_bucket_on_aws_gets_sessions() {
        let has_own_endpoint =
            ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"].map(variable) != [None, None];
        for (rest, expected) in [
            ("kv--use1-az4--x-s3/llama", !has_own_endpoint),
            ("kv--use1-az4--x-s3?endpoint=http://127.0.0.1:1", false),
            ("kv", false),
        ] {
            let settings =
                Settings::parse(&Location::parse(&format!("s3://id:key@{rest}")).unwrap());
            let express = settings.unwrap().builder.get_config_value(&AmazonS3ConfigKey::S3Express);
            assert_eq!(express, Some(expected.to_string()), "{rest}");
        }
    }
}
