//! A peer that knows the secret, and answers each kind of request with the bytes that it is given.

use std::sync::Arc;

use kvrelay_core::{Result, error};

use crate::config::Settings;
use crate::lab::Lab;
use crate::wire::{Connection, EngineRequest, Listener, RankRequest, Service};

pub(super) const ENGINE_PORT: u16 = 1;
pub(super) const RANK_PORT: u16 = 2;

/// The order of the replies in a script.
#[derive(Clone, Copy)]
enum Slot {
    Describe,
    Claim,
    Open,
    Read,
    Confirm,
    Release,
    Ping,
    RankPing,
}

pub(super) fn frame(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u32).to_be_bytes()[..], message].concat()
}

/// An empty reply is silence, and a missing one hangs up.
pub(super) fn start(lab: &Lab, settings: &Arc<Settings>, replies: Vec<Vec<u8>>) {
    let script = Arc::new(Script(replies));
    let bind = |port| Listener::bind(settings, port).unwrap();
    lab.spawn(bind(ENGINE_PORT).serve(Arc::new(Engine(script.clone()))));
    lab.spawn(bind(RANK_PORT).serve(Arc::new(Rank(script))));
}

struct Script(Vec<Vec<u8>>);

impl Script {
    async fn reply(&self, slot: Slot, connection: &mut Connection) -> Result<()> {
        match self.0.get(slot as usize) {
            Some(reply) if reply.is_empty() => Ok(()),
            Some(reply) => connection.write(&frame(reply)).await,
            None => Err(error!(Stopped, "it hangs up")),
        }
    }
}

struct Engine(Arc<Script>);

impl Service for Engine {
    type Request = EngineRequest;

    async fn answer(&self, request: EngineRequest, connection: &mut Connection) -> Result<()> {
        let slot = match request {
            EngineRequest::Ping => Slot::Ping,
            EngineRequest::Describe => Slot::Describe,
            EngineRequest::Claim { .. } => Slot::Claim,
            EngineRequest::Release { .. } => Slot::Release,
        };
        self.0.reply(slot, connection).await
    }
}

struct Rank(Arc<Script>);

impl Service for Rank {
    type Request = RankRequest;

    async fn answer(&self, request: RankRequest, connection: &mut Connection) -> Result<()> {
        match request {
            RankRequest::Ping => self.0.reply(Slot::RankPing, connection).await,
            RankRequest::Open { .. } => self.0.reply(Slot::Open, connection).await,
            RankRequest::Confirm { .. } => self.0.reply(Slot::Confirm, connection).await,
            RankRequest::Read { runs, .. } => {
                self.0.reply(Slot::Read, connection).await?;
                let bytes = runs.iter().map(|run| run.2 as usize).sum();
                connection.write(&vec![0x55; bytes]).await
            }
        }
    }
}
