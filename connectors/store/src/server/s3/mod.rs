//! The backend for S3 and compatible servers. Objects have the same paths as in a directory store.

mod cause;
mod multipart;
mod settings;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use kvrelay_core::{Error, ErrorKind, Result, error, time};
use object_store::aws::AmazonS3;
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutPayload};
use settings::Settings;
use tokio::sync::Semaphore;

use super::start;
use crate::{BlockStore, Delivery, Listing, Location, ObjectInfo, ObjectName, Read, Write};

/// Each request takes a connection of its own.
const CONCURRENT_REQUESTS: usize = 96;
/// The pause after a `SlowDown` starts at the first of these, and doubles up to the second.
const SLOW_DOWN_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(2)];
/// A caller that has no deadline of its own still gets an error in the end.
const SLOW_DOWN_TRIES: usize = 40;
/// An offset that is past any object's end, and small enough for every server to parse.
const LAST_OFFSET: u64 = 1 << 50;

type Answer<T> = object_store::Result<T>;

struct S3 {
    client: AmazonS3,
    bucket: String,
    prefix: Path,
    permits: Semaphore,
}

pub(super) fn open(location: &Location) -> Result<Arc<dyn BlockStore>> {
    let Settings { builder, bucket, prefix } = Settings::parse(location)?;
    start::install_tls_provider();
    let build = || -> Result<S3> {
        let client = builder.clone().build();
        let client = client.map_err(|cause| error!(Config, "{}", cause::describe(&cause)))?;
        let permits = Semaphore::new(CONCURRENT_REQUESTS);
        Ok(S3 { client, bucket: bucket.clone(), prefix: prefix.clone(), permits })
    };
    start::check(build()?.check_access())?;
    Ok(Arc::new(build()?))
}

impl S3 {
    /// Checks access by asking for an object that does not exist. Without the permission to list,
    /// S3 answers that with a refusal, which would turn every miss into an error.
    async fn check_access(&self) -> Result<()> {
        let Err(cause) = self.client.get(&self.path(ObjectName::PROBE)).await else {
            return Ok(());
        };
        let message = cause::describe(&cause);
        if matches!(cause, object_store::Error::NotFound { .. })
            && !message.contains("NoSuchBucket")
        {
            return Ok(());
        }
        let refused = cause::is_refusal(&message);
        Err(Error::new(if refused { ErrorKind::Config } else { ErrorKind::Unavailable }, message))
    }

    fn path(&self, name: ObjectName) -> Path {
        self.folder(name.as_bytes()[0]).join(format!("{name}.kv"))
    }

    fn folder(&self, first_byte: u8) -> Path {
        self.prefix.clone().join(format!("{first_byte:02x}"))
    }

    fn info(&self, object: ObjectMeta) -> Option<ObjectInfo> {
        let name = object.location.filename()?.strip_suffix(".kv")?.parse().ok()?;
        let info = ObjectInfo::new(name, object.size).written_at(object.last_modified.into());
        (object.location == self.path(name)).then_some(info)
    }

    /// Makes one request, and repeats it for as long as the server asks us to slow down. The request
    /// keeps its permit meanwhile, which lowers the rate of the others.
    async fn request<T, F: Future<Output = Answer<T>>>(
        &self,
        request: impl Fn() -> F,
    ) -> Result<T> {
        let _permit = self.permits.acquire().await;
        let ([mut pause, longest], mut tries) = (SLOW_DOWN_PAUSES, 1);
        loop {
            match request().await.map_err(|cause| cause::describe(&cause)) {
                Err(message) if cause::is_slow_down(&message) && tries < SLOW_DOWN_TRIES => {}
                answer => {
                    return answer.map_err(|message| Error::new(ErrorKind::Unavailable, message));
                }
            }
            // A random part keeps the requests of one batch from coming back together.
            time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            (pause, tries) = (longest.min(2 * pause), tries + 1);
        }
    }

    async fn read(&self, read: &Read) -> Answer<Option<Vec<u8>>> {
        let (path, range) = (self.path(read.name), read.within(LAST_OFFSET));
        if range.is_empty() {
            return Ok(found(self.client.head(&path).await)?.map(|_| Vec::new()));
        }
        let options = GetOptions { range: Some(range.into()), ..GetOptions::default() };
        let answer = match found(self.client.get_opts(&path, options).await) {
            Ok(Some(answer)) => answer,
            Ok(None) => return Ok(None),
            // A range that starts past the end is an error, which servers word in several ways.
            Err(cause) if cause::is_slow_down(&cause::describe(&cause)) => return Err(cause),
            Err(cause) => {
                return match found(self.client.head(&path).await) {
                    Ok(None) => Ok(None),
                    Ok(Some(object)) if read.within(object.size).is_empty() => Ok(Some(Vec::new())),
                    _ => Err(cause),
                };
            }
        };
        let (mut bytes, len) = (Vec::new(), answer.range.end.saturating_sub(answer.range.start));
        // A failure is ignored, because the length is only what the server claims.
        let _ = bytes.try_reserve_exact(usize::try_from(len).unwrap_or(0));
        let mut pieces = answer.into_stream();
        // Stop reading if the server sends more than was asked for. The answer then fails its
        // checksum.
        while bytes.len() as u64 <= read.range.end.saturating_sub(read.range.start)
            && let Some(piece) = pieces.try_next().await?
        {
            bytes.extend_from_slice(&piece);
        }
        Ok(Some(bytes))
    }

    async fn write(&self, Write { name, bytes, .. }: Write) -> Result<()> {
        let path = self.path(name);
        if bytes.len() >= multipart::LEAST_BYTES {
            return self.write_in_parts(path, bytes).await;
        }
        let payload = PutPayload::from(bytes);
        self.request(|| self.client.put(&path, payload.clone())).await.map(drop)
    }

    async fn remove(&self, name: ObjectName) -> Answer<()> {
        found(self.client.delete(&self.path(name)).await).map(drop)
    }
}

fn found<T>(answer: Answer<T>) -> Answer<Option<T>> {
    match answer {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        answer => answer.map(Some),
    }
}

#[async_trait]
impl BlockStore for S3 {
    fn reads_are_requests(&self) -> bool {
        true
    }

    async fn deliver(&self, delivery: Delivery) -> Result<()> {
        delivery.by_parallel_gets(self).await
    }

    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        try_join_all(reads.iter().map(|read| self.request(|| self.read(read)))).await
    }

    async fn put(&self, writes: Vec<Write>) -> Result<()> {
        try_join_all(writes.into_iter().map(|write| self.write(write))).await.map(drop)
    }

    async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        try_join_all(names.iter().map(|name| self.request(|| self.remove(*name)))).await.map(drop)
    }

    /// Lists one folder at a time, so that other contents of the bucket are never walked.
    async fn list(&self, page: Option<&str>) -> Result<Listing> {
        let page = page.unwrap_or("00").split_at_checked(2);
        let (folder, token) = page
            .and_then(|(folder, token)| Some((u8::from_str_radix(folder, 16).ok()?, token)))
            .ok_or_else(|| error!(Misuse, "no listing of S3 names that page"))?;
        // A directory bucket lists only prefixes that end with the delimiter.
        let prefix = format!("{}/", self.folder(folder));
        let options = PaginatedListOptions {
            delimiter: Some("/".into()),
            page_token: (!token.is_empty()).then(|| token.to_owned()),
            ..PaginatedListOptions::default()
        };
        let page =
            self.request(|| self.client.list_paginated(Some(&prefix), options.clone())).await?;
        let next = match page.page_token.filter(|token| !token.is_empty()) {
            Some(token) => Some(format!("{folder:02x}{token}")),
            None => folder.checked_add(1).map(|next| format!("{next:02x}")),
        };
        let objects = page.result.objects.into_iter().filter_map(|object| self.info(object));
        Ok(Listing::new(objects.collect(), next))
    }
}

impl fmt::Debug for S3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (bucket, prefix) = (&self.bucket, self.prefix.as_ref());
        f.debug_struct("S3")
            .field("bucket", bucket)
            .field("prefix", &prefix)
            .finish_non_exhaustive()
    }
}
