//! A replica's cache events, published as its `kv_events_config` says.

#[cfg(feature = "zmq")]
pub(super) use published::Events;
#[cfg(not(feature = "zmq"))]
pub(super) use refused::Events;

#[cfg(feature = "zmq")]
mod published {
    use std::time::Duration;

    use kvrelay::{Result, Scheduler, ensure};
    use kvrelay_zmq::{Publisher, PublisherConfig};

    use crate::run::protocol::ReplicaSetup;

    const LONGEST_FLUSH: Duration = Duration::from_secs(5);

    pub(crate) struct Events(Publisher);

    impl Events {
        pub(crate) fn start(setup: &ReplicaSetup) -> Result<Self> {
            let mut keys = setup.engine.kv_events_config.clone().at("kv_events_config");
            let waits = keys.take("wait_for_subscriber")?.unwrap_or(false);
            let config =
                keys.read::<PublisherConfig>()?.with_data_parallel_rank(setup.number as u16);
            let publisher =
                Publisher::start(&config).map_err(|error| error.context("kv_events_config"))?;
            ensure!(
                !waits || publisher.wait_for_subscriber(setup.stall),
                Unavailable,
                "kv_events_config: no subscriber came within stall_seconds"
            );
            Ok(Self(publisher))
        }

        pub(crate) fn publish(&self, scheduler: &mut Scheduler) {
            self.0.publish(&scheduler.take_events());
        }

        pub(crate) fn flush(&self) {
            if !self.0.flush(LONGEST_FLUSH) {
                tracing::warn!("a subscriber does not keep up with the cache events");
            }
        }
    }
}

#[cfg(not(feature = "zmq"))]
mod refused {
    use kvrelay::{Result, Scheduler, error};

    use crate::run::protocol::ReplicaSetup;

    pub(crate) enum Events {}

    impl Events {
        pub(crate) fn start(_: &ReplicaSetup) -> Result<Self> {
            Err(error!(
                Config,
                "kv_events_config: this build has no publisher: turn on the feature `zmq`"
            ))
        }

        pub(crate) fn publish(&self, _: &mut Scheduler) {
            match *self {}
        }

        pub(crate) fn flush(&self) {
            match *self {}
        }
    }
}
