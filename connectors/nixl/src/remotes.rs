//! The remote agents that NIXL has loaded, each shared by all the channels to it.

use std::collections::HashMap;
use std::sync::Arc;

use kvrelay_core::{Result, ensure};
use nixl_sys::Agent;
use parking_lot::Mutex;

use crate::agent::failed;

/// Held while a channel connects to one remote agent.
pub(crate) type Connecting = Arc<Mutex<()>>;

/// How often a remote agent has been loaded again. NIXL makes a new connection each time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ConnectionNumber(u64);

struct Loaded {
    metadata: Vec<u8>,
    connection: ConnectionNumber,
    connecting: Connecting,
    channels: usize,
}

/// Call its methods with the pools' device entered.
pub(crate) struct Remotes {
    agent: Agent,
    loaded: Mutex<HashMap<String, Loaded>>,
}

impl Remotes {
    pub(crate) fn new(agent: Agent) -> Self {
        Self { agent, loaded: Mutex::default() }
    }

    /// Counts one more channel to the agent of `metadata`, and returns that agent's name.
    pub(crate) fn acquire(&self, metadata: &[u8]) -> Result<(String, Connecting)> {
        let mut remotes = self.loaded.lock();
        // When metadata fails to load, NIXL invalidates the agent that it names, which hides that
        // agent's reads without stopping them. An agent's metadata never changes, so NIXL need not
        // see any that has the name of one in use.
        let is_named =
            |name: &str| metadata.windows(name.len().max(1)).any(|text| text == name.as_bytes());
        if let Some((name, loaded)) = remotes.iter_mut().find(|(name, _)| is_named(name)) {
            ensure!(
                loaded.metadata == metadata,
                Protocol,
                "the peer's NIXL metadata differs from what its agent sent before"
            );
            loaded.channels += 1;
            return Ok((name.clone(), loaded.connecting.clone()));
        }
        let name = self.load(metadata)?;
        let connecting = Connecting::default();
        let loaded = Loaded {
            metadata: metadata.to_vec(),
            connection: ConnectionNumber::default(),
            connecting: connecting.clone(),
            channels: 1,
        };
        remotes.insert(name.clone(), loaded);
        Ok((name, connecting))
    }

    /// NIXL invalidates a peer by itself on a disconnect, whatever channels to it are left.
    pub(crate) fn reload_if_invalidated(&self, name: &str) -> Result<()> {
        if let Some(loaded) = self.loaded.lock().get_mut(name)
            && !self.agent.check_remote_metadata(name, None)
        {
            loaded.connection.0 += 1;
            self.load(&loaded.metadata)?;
        }
        Ok(())
    }

    /// Runs `prepare`, and says which connection a request that it makes belongs to.
    pub(crate) fn on_connection<T>(
        &self,
        name: &str,
        prepare: impl FnOnce() -> T,
    ) -> (ConnectionNumber, T) {
        let remotes = self.loaded.lock();
        (remotes.get(name).map(|loaded| loaded.connection).unwrap_or_default(), prepare())
    }

    /// Whether NIXL still has `connection`.
    pub(crate) fn is_current(&self, name: &str, connection: ConnectionNumber) -> bool {
        self.on_connection(name, || self.agent.check_remote_metadata(name, None))
            == (connection, true)
    }

    /// Invalidating a peer hides its reads without stopping them, so it waits for the last channel.
    pub(crate) fn release(&self, name: &str) {
        let mut remotes = self.loaded.lock();
        let Some(loaded) = remotes.get_mut(name) else { return };
        loaded.channels -= 1;
        if loaded.channels == 0 {
            remotes.remove(name);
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
        self.loaded.lock().get(name).is_some_and(|loaded| loaded.connecting.is_locked())
    }
}
