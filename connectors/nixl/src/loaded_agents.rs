//! The remote agents that NIXL has loaded, each shared by all the channels to it.

use std::collections::HashMap;
use std::sync::Arc;

use kvrelay_core::{Result, ensure};
use nixl_sys::Agent;
use parking_lot::Mutex;

use crate::local_agent::failed;

/// Held while a channel connects to one remote agent.
pub(crate) type ConnectLock = Arc<Mutex<()>>;

/// Counts how often a remote agent has been reloaded. NIXL makes a new connection each time, so
/// this number identifies a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ConnectionNumber(u64);

struct LoadedAgent {
    metadata: Vec<u8>,
    connection: ConnectionNumber,
    connect_lock: ConnectLock,
    channels: usize,
}

/// The remote agents by name. Enter the pools' device before calling any method.
pub(crate) struct LoadedAgents {
    agent: Agent,
    loaded: Mutex<HashMap<String, LoadedAgent>>,
}

impl LoadedAgents {
    pub(crate) fn new(agent: Agent) -> Self {
        Self { agent, loaded: Mutex::default() }
    }

    /// Counts one more channel to the agent of `metadata`, and returns that agent's name.
    pub(crate) fn acquire(&self, metadata: &[u8]) -> Result<(String, ConnectLock)> {
        let mut loaded_agents = self.loaded.lock();
        // When metadata fails to load, NIXL invalidates the agent that it names, and then loses
        // track of that agent's reads although they keep writing. An agent's metadata never
        // changes, so metadata that names an agent in use is compared here and never passed to
        // NIXL.
        let is_named =
            |name: &str| metadata.windows(name.len().max(1)).any(|text| text == name.as_bytes());
        if let Some((name, loaded)) = loaded_agents.iter_mut().find(|(name, _)| is_named(name)) {
            ensure!(
                loaded.metadata == metadata,
                Protocol,
                "the peer's NIXL metadata differs from what its agent sent before"
            );
            loaded.channels += 1;
            return Ok((name.clone(), loaded.connect_lock.clone()));
        }
        let name = self.load(metadata)?;
        let connect_lock = ConnectLock::default();
        let loaded = LoadedAgent {
            metadata: metadata.to_vec(),
            connection: ConnectionNumber::default(),
            connect_lock: connect_lock.clone(),
            channels: 1,
        };
        loaded_agents.insert(name.clone(), loaded);
        Ok((name, connect_lock))
    }

    /// Loads the agent again if NIXL has invalidated it, which NIXL does on a disconnect even if
    /// channels to the agent remain.
    pub(crate) fn reload_if_invalidated(&self, name: &str) -> Result<()> {
        if let Some(loaded) = self.loaded.lock().get_mut(name)
            && !self.agent.check_remote_metadata(name, None)
        {
            loaded.connection.0 += 1;
            self.load(&loaded.metadata)?;
        }
        Ok(())
    }

    /// Runs `prepare`, and also returns the connection that a request made by `prepare` belongs to.
    pub(crate) fn on_connection<T>(
        &self,
        name: &str,
        prepare: impl FnOnce() -> T,
    ) -> (ConnectionNumber, T) {
        let loaded_agents = self.loaded.lock();
        (loaded_agents.get(name).map(|loaded| loaded.connection).unwrap_or_default(), prepare())
    }

    /// Whether NIXL still has `connection`.
    pub(crate) fn is_current(&self, name: &str, connection: ConnectionNumber) -> bool {
        self.on_connection(name, || self.agent.check_remote_metadata(name, None))
            == (connection, true)
    }

    /// Counts one channel fewer, and invalidates the agent after the last. Doing so earlier would
    /// make NIXL lose track of reads that are still writing.
    pub(crate) fn release(&self, name: &str) {
        let mut loaded_agents = self.loaded.lock();
        let Some(loaded) = loaded_agents.get_mut(name) else { return };
        loaded.channels -= 1;
        if loaded.channels == 0 {
            loaded_agents.remove(name);
            if let Err(cause) = self.agent.invalidate_remote_md(name) {
                tracing::debug!(%cause, "NIXL could not forget a peer");
            }
        }
    }

    fn load(&self, metadata: &[u8]) -> Result<String> {
        self.agent.load_remote_md(metadata).map_err(failed("load the peer's metadata"))
    }

    #[cfg(test)]
    pub(crate) fn channels_to(&self, name: &str) -> usize {
        self.loaded.lock().get(name).map_or(0, |loaded| loaded.channels)
    }

    #[cfg(test)]
    pub(crate) fn is_connecting_to(&self, name: &str) -> bool {
        self.loaded.lock().get(name).is_some_and(|loaded| loaded.connect_lock.is_locked())
    }
}
