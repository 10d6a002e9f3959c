//! Finds a connector by the name that a config gives it.
//!
//! A plugin implements [`FromConfig`] and calls [`register!`](crate::register). The linker drops a
//! crate that no code names, so the host must say `use the_plugin as _;`, or else call
//! [`Registry::register`] itself.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, RefUnwindSafe};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::{Json, unknown_name};
use crate::connector::{Connector, SingleGroup, SingleGroupConnector};
use crate::{CacheSpec, Result, ensure, error};

/// vLLM's `kv_role`: which side of a handoff a connector may take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub enum Role {
    /// A prefiller, which hands KV to decoders.
    #[serde(rename = "kv_producer")]
    Producer,
    /// A decoder, which takes KV from prefillers.
    #[serde(rename = "kv_consumer")]
    Consumer,
    /// Either, as each request asks.
    #[default]
    #[serde(rename = "kv_both")]
    Both,
}

/// A connector that is built from its `kv_connector_extra_config`.
///
/// `Built` is the type that [`from_config`](Self::from_config) returns, usually `Self`. A transport
/// builds another type: `NixlConnector` implements `FromConfig<HandoffConnector>`.
pub trait FromConfig<Built = Self>: Sized + 'static {
    /// The connector's config keys. Give the type `#[serde(deny_unknown_fields)]`, so that a typo is an error.
    type Config: DeserializeOwned;

    /// Reads the keys. A connector whose keys belong to several structs can override this, and
    /// [take](Json::take) some keys out first.
    fn read_config(json: &Json) -> Result<Self::Config> {
        json.read()
    }

    /// The JSON Schema of its keys, in draft 2020-12, which `kvrelay schema` prints. With the
    /// feature `schemars`, `Json::schema_of` derives it. Without a schema, the printed one allows any keys.
    fn schema() -> Option<Json> {
        None
    }

    /// Checks the configuration. This must start nothing and allocate no cache.
    fn from_config(config: Self::Config, role: Role) -> Result<Built>;
}

type Build = dyn Fn(&Json, Role, &CacheSpec) -> Result<Box<dyn Connector>> + Sync + RefUnwindSafe;

/// A connector's name, which of the two traits it implements, and how to build it.
#[derive(Clone, Copy)]
pub struct Registration {
    name: &'static str,
    build: &'static Build,
    schema: fn() -> Option<Json>,
}

inventory::collect!(Registration);

impl Registration {
    /// A [`Connector`], which serves every model.
    pub const fn new<C: Connector + FromConfig>(name: &'static str) -> Self {
        Self::building::<C, C>(name)
    }

    /// A [`Connector`] of type `C`, which `F` sets up.
    pub const fn building<F: FromConfig<C>, C: Connector + 'static>(name: &'static str) -> Self {
        Self {
            name,
            build: &|config, role, _| Ok(Box::new(configure::<F, C>(config, role)?)),
            schema: F::schema,
        }
    }

    /// A [`SingleGroupConnector`]. Building it for a hybrid model is an error.
    pub const fn single_group<C: SingleGroupConnector + FromConfig>(name: &'static str) -> Self {
        Self {
            name,
            build: &|config, role, cache| {
                Ok(Box::new(SingleGroup::new(
                    configure::<C, C>(config, role)?,
                    cache.single_group()?,
                )))
            },
            schema: C::schema,
        }
    }

    /// A connector that a closure builds from its extra config, for a host that finds its plugins at
    /// run time. The name and the closure live until the process ends.
    ///
    /// ```
    /// # use kvrelay_core::connector::Connector;
    /// use kvrelay_core::registry::{Registration, Registry};
    ///
    /// fn offer(registry: &mut Registry, connector: Box<dyn Connector>) -> kvrelay_core::Result<()> {
    ///     let name = connector.name().to_owned();
    ///     registry.register(Registration::from_fn(name, move |_, _, _| Ok(connector.clone())))?;
    ///     Ok(())
    /// }
    /// ```
    pub fn from_fn(
        name: impl Into<String>,
        build: impl Fn(&Json, Role, &CacheSpec) -> Result<Box<dyn Connector>> + Sync + 'static,
    ) -> Self {
        let build = AssertUnwindSafe(build);
        let build = move |config: &Json, role, cache: &CacheSpec| (*build)(config, role, cache);
        Self { name: name.into().leak(), build: Box::leak(Box::new(build)), schema: || None }
    }

    /// The JSON Schema of its extra config, if it [gives one](FromConfig::schema).
    pub fn schema(&self) -> Option<Json> {
        (self.schema)()
    }

    /// Builds the connector for `cache` from its extra config.
    pub fn build(
        &self,
        config: &Json,
        role: Role,
        cache: &CacheSpec,
    ) -> Result<Box<dyn Connector>> {
        (self.build)(config, role, cache).map_err(|error| error.in_connector(self.name))
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration").field("name", &self.name).finish_non_exhaustive()
    }
}

fn configure<F: FromConfig<C>, C>(config: &Json, role: Role) -> Result<C> {
    F::from_config(F::read_config(config)?, role).map_err(|error| config.locate("", error))
}

/// Makes a plugin known to every program that links its crate: a connector's [`Registration`], a
/// store's `Backend` or an eviction `Policy`.
///
/// The linker drops a crate that no code names, so the host must say `use the_plugin as _;`. Some
/// compilers warn of an unknown target `qnx` here, which `#![allow(unexpected_cfgs)]` at the top of
/// the calling crate silences.
#[macro_export]
macro_rules! register {
    ($registration:expr) => {
        $crate::__inventory::submit! { $registration }
    };
}

/// The connectors that a config may name. The default has none.
#[derive(Clone, Debug, Default)]
pub struct Registry {
    entries: BTreeMap<&'static str, Registration>,
    absent: BTreeMap<&'static str, &'static str>,
}

impl Registry {
    /// The name `MultiConnector`, which every registry has and no plugin can take.
    pub const MULTI_CONNECTOR: &str = "MultiConnector";

    /// Every connector that is linked into the program. Two of one name are an error.
    pub fn linked() -> Result<Self> {
        let mut registry = Self::default();
        for registration in inventory::iter::<Registration> {
            registry.register(*registration)?;
        }
        Ok(registry)
    }

    /// Adds a connector. A name that is taken is an error.
    pub fn register(&mut self, registration: Registration) -> Result<&mut Self> {
        let name = registration.name;
        ensure!(
            !self.entries.contains_key(name) && name != Self::MULTI_CONNECTOR,
            Config,
            "two connectors are registered as `{name}`"
        );
        self.entries.insert(name, registration);
        Ok(self)
    }

    /// Records that this build leaves the connector `name` out. A config that names the connector
    /// then gets `advice`, such as which feature to turn on, in its error.
    pub fn explain_absence(&mut self, name: &'static str, advice: &'static str) -> &mut Self {
        self.absent.insert(name, advice);
        self
    }

    /// The names that a config may use, in order.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        [Self::MULTI_CONNECTOR].into_iter().chain(self.entries.keys().copied())
    }

    /// The connector called `name`.
    pub fn find(&self, name: &str) -> Result<&Registration> {
        self.entries.get(name).ok_or_else(|| match self.absent.get(name) {
            Some(advice) => error!(Config, "`{name}` is not in this build: {advice}"),
            None => {
                let unknown = unknown_name("connector", name, self.names().chain(self.absent.keys().copied()));
                error!(Config, "{unknown}. A plugin is found only if the program names its crate, as in `use the_plugin as _;`")
            }
        })
    }
}
