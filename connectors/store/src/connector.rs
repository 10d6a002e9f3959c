//! The connector's configuration, which builds its scheduler connector and worker connectors.

use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::config::{Bounded, Seconds};
use kvrelay_core::connector::{
    Capabilities, Connector, SchedulerConnector, SchedulerContext, WorkerConnector, WorkerContext,
};
use kvrelay_core::events::Medium;
use kvrelay_core::registry::{FromConfig, Registration, Role};
use kvrelay_core::tier::SaveRule;
use kvrelay_core::{Result, ensure};
use serde::Deserialize;

use crate::client::Client;
use crate::scheduler::StoreScheduler;
use crate::worker::StoreWorker;
use crate::{BlockStore, Location, directory, shm};

const NAME: &str = "StoreConnector";

const CHUNK: u64 = 256;
const IO_TIMEOUT_MS: u64 = 10_000;
const SAVE_TIMEOUT_MS: u64 = 120_000;
const RETRY_AFTER_MS: u64 = 5_000;
const ANNOUNCED_ENTRIES: u64 = 1 << 15;

kvrelay_core::register!(StoreConnector::REGISTRATION);

type ChunkTokens = Bounded<1, { 1 << 20 }>;
/// The minimum leaves room for a directory's 256 folders, which alone may take 1 MiB.
type MaxBytes = Bounded<{ 4 << 20 }, { 1 << 60 }>;
type Entries = Bounded<1, { 1 << 30 }>;
type BatchBytes = Bounded<1, { 1 << 40 }>;

/// The `kv_connector_extra_config` of a [`StoreConnector`].
#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schemars", schemars(description = "A tier in a store that engines share."))]
#[serde(deny_unknown_fields)]
pub struct StoreConfig {
    /// A directory's path, or a URL. `kvrelay connectors` lists the schemes.
    #[serde(deserialize_with = "known_location")]
    #[cfg_attr(feature = "schemars", schemars(with = "String"))]
    url: Location,
    /// The most that a directory takes on disk, or the size of an shm:// segment.
    max_bytes: Option<MaxBytes>,
    /// Tokens in a chunk. Only engines with equal chunks share objects.
    #[serde(default = "ChunkTokens::of::<CHUNK>")]
    block_size: ChunkTokens,
    /// The deadline of one call to the store.
    #[serde(default = "Seconds::of_millis::<IO_TIMEOUT_MS>")]
    io_timeout_s: Seconds,
    /// The deadline of a whole save on a rank, with its wait behind other saves.
    #[serde(default = "Seconds::of_millis::<SAVE_TIMEOUT_MS>")]
    save_timeout_s: Seconds,
    /// How long the store is left alone after a timeout.
    #[serde(default = "Seconds::of_millis::<RETRY_AFTER_MS>")]
    retry_after_s: Seconds,
    /// The most that a job reads or writes in one call.
    /// The default is 64 MiB, or 256 MiB for a load from S3.
    batch_bytes: Option<BatchBytes>,
    /// With cache events, the most entries that it keeps track of.
    #[serde(default = "Entries::of::<ANNOUNCED_ENTRIES>")]
    max_announced_entries: Entries,
    /// With false, the engine also keeps and looks for generated tokens, and the exact ends of prompts
    /// and replies.
    #[serde(default = "prompt_only")]
    offload_prompt_only: bool,
}

fn prompt_only() -> bool {
    true
}

fn known_location<'de, D: serde::Deserializer<'de>>(url: D) -> Result<Location, D::Error> {
    Location::parse(&String::deserialize(url)?)
        .and_then(|location| location.backend().map(|_| location))
        .map_err(serde::de::Error::custom)
}

/// Where the connector gets its store.
#[derive(Clone, Debug)]
enum StoreSource {
    At(Location),
    /// A directory or a shared-memory segment, and its `max_bytes`.
    Capped(Location, u64),
    Given(Arc<dyn BlockStore>),
}

/// A tier that keeps prompts' KV in a [`BlockStore`], such as shared memory, a directory, Valkey or
/// S3. Engines that use the same store get hits from each other's prompts. Clones use the same store.
#[derive(Clone, Debug)]
pub struct StoreConnector {
    source: StoreSource,
    chunk: u32,
    replies: bool,
    io_timeout: Duration,
    save_timeout: Duration,
    retry_after: Duration,
    batch_bytes: Option<u64>,
    announced_entries: u32,
}

impl StoreConnector {
    /// Pass this to [`Registry::register`](kvrelay_core::registry::Registry::register) to make the
    /// connector known by name in a registry that is built by hand.
    pub const REGISTRATION: Registration = Registration::new::<Self>(NAME);

    /// A tier in `store`, with every config key at its default.
    pub fn new(store: Arc<dyn BlockStore>) -> Self {
        Self::with_defaults(StoreSource::Given(store))
    }

    /// Keeps prompts in chunks of `tokens`, instead of 256. Only engines with equal chunks share
    /// objects.
    pub fn with_chunks_of(self, tokens: u32) -> Result<Self> {
        let tokens =
            ChunkTokens::new(tokens.into()).map_err(|error| error.context("block_size"))?;
        Ok(Self { chunk: tokens.get_u32(), ..self })
    }

    /// Also keeps generated tokens, and the exact ends of prompts and replies, as
    /// `"offload_prompt_only": false` does.
    #[must_use]
    pub fn with_replies(self) -> Self {
        Self { replies: true, ..self }
    }

    /// Gives up on a call to the store after `timeout`, instead of 10 seconds.
    pub fn with_io_timeout(self, timeout: Duration) -> Result<Self> {
        let timeout = Seconds::try_from(timeout.as_secs_f64())
            .map_err(|error| error.context("io_timeout_s"))?;
        Ok(Self { io_timeout: timeout.get(), ..self })
    }

    fn with_defaults(source: StoreSource) -> Self {
        Self {
            source,
            chunk: CHUNK as u32,
            replies: false,
            io_timeout: Duration::from_millis(IO_TIMEOUT_MS),
            save_timeout: Duration::from_millis(SAVE_TIMEOUT_MS),
            retry_after: Duration::from_millis(RETRY_AFTER_MS),
            batch_bytes: None,
            announced_entries: ANNOUNCED_ENTRIES as u32,
        }
    }

    fn client(&self) -> Result<Client> {
        let plain = |store| Client::new(store, self.io_timeout, self.retry_after);
        let capped = |store| Client::of_capped(store, self.io_timeout, self.retry_after);
        let client = match &self.source {
            StoreSource::At(url) => url.open().map(plain),
            StoreSource::Capped(url, bytes) if shm::is_at(url) => {
                shm::create(url, *bytes).map(capped)
            }
            StoreSource::Capped(url, bytes) => directory::open(url, Some(*bytes)).map(capped),
            StoreSource::Given(store) => Ok(plain(store.clone())),
        };
        client.map_err(|error| error.context("url"))
    }

    fn medium(&self) -> Medium {
        match &self.source {
            StoreSource::Capped(url, _) if shm::is_at(url) => Medium::Cpu,
            _ => Medium::Storage,
        }
    }

    /// The settings for the start-up log.
    fn summary(&self) -> String {
        let shown = |url: &Location| {
            // A server's URL may hold a password.
            let is_local = directory::is_at(url) || shm::is_at(url);
            format!("{}://{}", url.scheme(), if is_local { url.rest() } else { "" })
        };
        let store = match &self.source {
            StoreSource::At(url) => format!("{}, ", shown(url)),
            StoreSource::Capped(url, bytes) => format!("{}, {bytes} bytes, ", shown(url)),
            StoreSource::Given(_) => String::new(),
        };
        format!("{store}chunks of {} tokens", self.chunk)
    }
}

impl FromConfig for StoreConnector {
    type Config = StoreConfig;

    #[cfg(feature = "schemars")]
    fn schema() -> Option<kvrelay_core::config::Json> {
        Some(kvrelay_core::config::Json::schema_of::<Self::Config>())
    }

    fn from_config(config: StoreConfig, _: Role) -> Result<Self> {
        ensure!(
            config.max_bytes.is_none() || directory::is_at(&config.url) || shm::is_at(&config.url),
            Config,
            "max_bytes caps a directory or shm:// only: give a `{}` store its limit on its server",
            config.url.scheme()
        );
        ensure!(
            config.max_bytes.is_some() || !shm::is_at(&config.url),
            Config,
            "max_bytes is missing: shm:// needs the bytes of host memory to use"
        );
        let source = match config.max_bytes {
            Some(bytes) => StoreSource::Capped(config.url, bytes.get()),
            None => StoreSource::At(config.url),
        };
        Ok(Self {
            source,
            chunk: config.block_size.get_u32(),
            replies: !config.offload_prompt_only,
            io_timeout: config.io_timeout_s.get(),
            save_timeout: config.save_timeout_s.get(),
            retry_after: config.retry_after_s.get(),
            batch_bytes: config.batch_bytes.map(|bytes| bytes.get()),
            announced_entries: config.max_announced_entries.get_u32(),
        })
    }
}

impl Connector for StoreConnector {
    fn name(&self) -> &str {
        NAME
    }

    fn capabilities(&self) -> Capabilities {
        let shared = Capabilities::default()
            .shares_chunks_of(self.chunk)
            .context_parallel()
            .chunks_sinks_and_rings();
        let shared = if self.replies { shared.keeps_replies() } else { shared };
        if let StoreSource::Capped(_, bytes) = self.source {
            shared.within_bytes(bytes)
        } else {
            shared
        }
    }

    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        let rule = SaveRule::new(self.chunk).with_replies(self.replies);
        let events = (self.medium(), self.announced_entries as usize);
        let scheduler = StoreScheduler::new(self.client()?, rule, events, context)?;
        // A store that is given in code may be a mock, which would fail on a call that no request has caused.
        if !matches!(self.source, StoreSource::Given(_)) {
            scheduler.probe_while_idle();
        }
        context.link().set_summary(self.summary());
        Ok(Box::new(scheduler))
    }

    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        Ok(Box::new(StoreWorker::new(
            self.client()?,
            self.batch_bytes,
            self.save_timeout,
            context,
        )?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_set_in_code_is_kept_and_checked_like_the_key() {
        let connector =
            StoreConnector::with_defaults(StoreSource::At(Location::parse("/store").unwrap()));
        let timeout = Duration::from_millis(250);
        assert_eq!(connector.clone().with_io_timeout(timeout).unwrap().io_timeout, timeout);
        let refusal = connector.with_io_timeout(Duration::ZERO).unwrap_err().to_string();
        assert!(refusal.contains("io_timeout_s: 0 is outside"), "{refusal}");
    }

    #[test]
    fn the_start_up_log_names_a_local_store_and_no_password() {
        for (url, shown) in [
            ("/mnt/kv", "file:///mnt/kv"),
            ("shm://kv", "shm://kv"),
            ("valkey://:password@host", "valkey://"),
        ] {
            let source = StoreSource::At(Location::parse(url).unwrap());
            let summary = StoreConnector::with_defaults(source).summary();
            assert_eq!(summary, format!("{shown}, chunks of 256 tokens"));
        }
    }
}
