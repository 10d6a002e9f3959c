//! Publishes cache events over ZeroMQ as vLLM does, so that a router made for vLLM can follow any
//! engine that embeds kvrelay.
//!
//! ```
//! use kvrelay_zmq::{Publisher, PublisherConfig};
//!
//! let config = PublisherConfig::from_json(r#"{"endpoint": "tcp://127.0.0.1:0", "topic": "kv"}"#)?;
//! let publisher = Publisher::start(&config)?;
//! # let events = Vec::new();
//! // In every step, with what `Scheduler::take_events` returned:
//! publisher.publish(&events);
//! # Ok::<(), kvrelay_core::Error>(())
//! ```

mod buffer;
mod config;
mod format;
mod publisher;
mod serve;
mod zmtp;

pub use config::PublisherConfig;
pub use publisher::Publisher;
