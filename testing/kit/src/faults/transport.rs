#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::panic::resume_unwind;

use async_trait::async_trait;
use kvrelay::memory::{DeviceBuffer, HostBuffer};
use kvrelay::plan::Fabric;
use kvrelay::{Result, error};
use kvrelay_handoff::{Channel, Read, RemoteRank, StoppedRead, Transport};

use super::Switch;

/// What goes wrong with a transport's reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TransportFault {
    /// Each read fails before it has moved a byte.
    Down,
    /// Each read waits until the fault is healed and then lands, even if it was cancelled, as a DMA
    /// does.
    Hung,
    /// Each read panics in flight, which quarantines its blocks.
    Panics,
}

/// A transport that fails as its [`Switch`] says.
pub struct FaultyTransport {
    transport: Box<dyn Transport>,
    switch: Switch<TransportFault>,
}

impl FaultyTransport {
    /// Wraps `transport`.
    pub fn new(transport: Box<dyn Transport>, switch: Switch<TransportFault>) -> Self {
        Self { transport, switch }
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl Transport for FaultyTransport {
    fn fabric(&self) -> Fabric {
        self.transport.fabric()
    }

    fn fabric_to(&self, description: &[u8]) -> Fabric {
        self.transport.fabric_to(description)
    }

    fn description(&self) -> Vec<u8> {
        self.transport.description()
    }

    fn register_buffer(&self, buffer: &HostBuffer) -> Result<Box<dyn Any + Send + Sync>> {
        self.transport.register_buffer(buffer)
    }

    fn register_device_buffer(&self, buffer: &DeviceBuffer) -> Result<Box<dyn Any + Send + Sync>> {
        self.transport.register_device_buffer(buffer)
    }

    async fn connect(&self, peer: &RemoteRank) -> Result<Box<dyn Channel>> {
        let channel = self.transport.connect(peer).await?;
        Ok(Box::new(FaultyChannel { channel, switch: self.switch.clone() }))
    }
}

impl fmt::Debug for FaultyTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FaultyTransport").field("switch", &self.switch).finish_non_exhaustive()
    }
}

struct FaultyChannel {
    channel: Box<dyn Channel>,
    switch: Switch<TransportFault>,
}

#[async_trait]
#[deny(clippy::missing_trait_methods)]
impl Channel for FaultyChannel {
    async fn read(&self, read: Read) -> StoppedRead {
        match self.switch.meet(TransportFault::Hung).await {
            Some(TransportFault::Down) => {
                let down = Err(error!(Unavailable, "the transport is made to be down"));
                // SAFETY: nothing was started, so nothing writes.
                unsafe { read.stopped(down) }
            }
            // Unlike `panic!`, this prints nothing.
            Some(TransportFault::Panics) => {
                resume_unwind(Box::new("the transport is made to panic"))
            }
            _ => self.channel.read(read).await,
        }
    }
}
