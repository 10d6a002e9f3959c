//! The backends that talk to a server. Each is behind a feature.

#[cfg(any(feature = "s3", feature = "valkey"))]
mod address;
#[cfg(feature = "s3")]
mod s3;
#[cfg(any(feature = "s3", feature = "valkey"))]
mod start;
#[cfg(feature = "valkey")]
mod valkey;

use crate::Backend;

pub(crate) const BUILT: &[Backend] = &[
    #[cfg(feature = "s3")]
    Backend::new("s3", s3::open),
    #[cfg(feature = "valkey")]
    Backend::new("valkey", valkey::open),
    #[cfg(feature = "valkey")]
    Backend::new("valkeys", valkey::open),
    #[cfg(feature = "valkey")]
    Backend::new("redis", valkey::open),
    #[cfg(feature = "valkey")]
    Backend::new("rediss", valkey::open),
];

/// The Cargo feature that provides `scheme`, whether or not this build has it.
pub(crate) fn feature_of(scheme: &str) -> Option<&'static str> {
    match scheme {
        "s3" => Some("s3"),
        "valkey" | "valkeys" | "redis" | "rediss" => Some("valkey"),
        _ => None,
    }
}
