//! The drivers' own budgets and deadlines.

use std::time::Duration;

use kvrelay_core::config::{Json, Seconds};
use kvrelay_core::{Result, error};
use serde::{Deserialize, Serialize};

/// vLLM's `kv_load_failure_policy`: what an engine does with a request whose load has failed.
///
/// `Fail` also refuses a request that asks for a remote prefill and gets none. The default is
/// `Recompute`, except in the vLLM plugin, which keeps vLLM's `Fail`.
// Exhaustive, because an engine must handle every case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum FailurePolicy {
    /// The engine frees the request's blocks and looks it up again.
    #[default]
    Recompute,
    /// The engine ends the request with an error.
    Fail,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// With none, the engine decides.
    pub(crate) failure_policy: Option<FailurePolicy>,
    pub(crate) lookup_timeout: Duration,
    pub(crate) load_timeout: Duration,
    pub(crate) save_wait: Duration,
    pub(crate) save_hold_fraction: f64,
    pub(crate) quarantine_fraction: f64,
    pub(crate) media_on_prefiller_only: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            failure_policy: None,
            lookup_timeout: Duration::from_secs(1),
            load_timeout: Duration::from_secs(60),
            save_wait: Duration::from_millis(250),
            save_hold_fraction: 0.5,
            quarantine_fraction: 0.25,
            media_on_prefiller_only: false,
        }
    }
}

impl Settings {
    /// Takes the drivers' keys out of the outermost connector's extra config.
    pub(crate) fn take_from(
        extra: &mut Json,
        failure_policy: Option<FailurePolicy>,
    ) -> Result<Self> {
        let defaults = Self::default();
        Ok(Self {
            failure_policy,
            lookup_timeout: extra
                .take("lookup_timeout_s")?
                .map_or(defaults.lookup_timeout, Seconds::get),
            load_timeout: extra.take("load_timeout_s")?.map_or(defaults.load_timeout, Seconds::get),
            save_wait: extra.take("save_wait_s")?.map_or(defaults.save_wait, Seconds::get),
            save_hold_fraction: take_fraction(extra, "save_hold_fraction")?
                .unwrap_or(defaults.save_hold_fraction),
            quarantine_fraction: take_fraction(extra, "quarantine_fraction")?
                .unwrap_or(defaults.quarantine_fraction),
            media_on_prefiller_only: extra
                .take("media_on_prefiller_only")?
                .unwrap_or(defaults.media_on_prefiller_only),
        })
    }
}

fn take_fraction(extra: &mut Json, key: &'static str) -> Result<Option<f64>> {
    match extra.take(key)? {
        Some(share) if share <= 0.0 || share > 1.0 => {
            Err(extra.locate(key, error!(Config, "{share} is not above 0 and at most 1")))
        }
        share => Ok(share),
    }
}
