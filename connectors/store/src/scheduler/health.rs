//! Says whether the store serves. A host may send no request to an unhealthy engine, so after a
//! failure the store is asked until it answers.

use std::sync::Arc;

use kvrelay_core::Error;
use kvrelay_core::connector::{Link, Status};
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::client::Client;

pub(super) struct Health {
    client: Arc<Client>,
    link: Link,
    closed: CancellationToken,
    /// The status changes only under this lock, so it is never unhealthy with nobody probing.
    probing: Mutex<Option<DropGuard>>,
}

impl Health {
    pub(super) fn new(client: Arc<Client>, link: Link, closed: CancellationToken) -> Arc<Self> {
        Arc::new(Self { client, link, closed, probing: Mutex::new(None) })
    }

    pub(super) fn answered(&self) {
        let mut probing = self.probing.lock();
        *probing = None;
        self.link.set_status(Status::Healthy);
    }

    /// It is called on the runtime.
    pub(super) fn failed(self: &Arc<Self>, error: Error) {
        let mut probing = self.probing.lock();
        self.link.set_status(Status::Unhealthy(error));
        probing.get_or_insert_with(|| {
            let stop = self.closed.child_token();
            tokio::spawn(stop.clone().run_until_cancelled_owned(self.clone().probe()));
            stop.drop_guard()
        });
    }

    async fn probe(self: Arc<Self>) {
        while !self.client.answers_after_a_rest().await {
            self.link.count("probes_failed", 1);
        }
        self.answered();
    }
}
