//! What the scheduler connector tells the worker connectors.

use kvrelay::connector::{Link, RequestView};
use kvrelay::{Payload, RequestId};
use serde::{Deserialize, Serialize};

use super::spans::BlockSpan;

/// The attempt that a job is for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Owner {
    pub(super) request: RequestId,
    pub(super) attempt: u32,
    pub(super) name: String,
}

impl Owner {
    pub(super) fn of(request: &RequestView) -> Self {
        Self { request: request.id(), attempt: request.attempt(), name: request.name().to_owned() }
    }
}

/// The payload of every job.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct JobSpec {
    pub(super) id: u64,
    pub(super) owner: Owner,
    /// The tick at which the job ends.
    pub(super) due: u64,
    pub(super) spans: Vec<BlockSpan>,
    /// The buffer in which a save keeps its bytes, and a load finds them.
    pub(super) slot: Option<u64>,
    /// Loaded bytes are compared only below this token. After a short load, the engine rightly
    /// computes over the rest.
    pub(super) loaded_until: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    Tick(u64),
    ForgetSlot(u64),
    ForgetRequest(RequestId),
}

/// Numbers the messages, so that a rank notices a step that it has missed.
pub(super) struct MessageSender {
    link: Link,
    sent: u64,
}

impl MessageSender {
    pub(super) fn new(link: Link) -> Self {
        Self { link, sent: 0 }
    }

    pub(super) fn send(&mut self, message: Message) {
        self.sent += 1;
        self.link.tell_workers(Payload::encode(&(self.sent, message)));
    }
}
