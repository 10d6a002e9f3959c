//! One object of a `config.json`, read key by key.

use kvrelay::config::{Bounded, Json};
use kvrelay::{Error, Result, error};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const TEXT_CONFIG: &str = "text_config";

/// The whole file, or its `text_config`.
#[derive(Clone, Copy)]
pub(super) struct Section<'a> {
    fields: &'a Map<String, Value>,
    nested: bool,
}

impl<'a> Section<'a> {
    pub(super) fn root(document: &'a Value) -> Result<Self> {
        let fields =
            document.as_object().ok_or_else(|| error!(Config, "expected a JSON object"))?;
        Ok(Self { fields, nested: false })
    }

    pub(super) fn text_config(&self) -> Result<Self> {
        let value = self.value(TEXT_CONFIG).ok_or_else(|| self.missing(TEXT_CONFIG))?;
        let section = Self::root(value).map_err(|error| self.locate(TEXT_CONFIG, error))?;
        Ok(Self { nested: true, ..section })
    }

    /// Reads `key`, unless it is absent or null.
    pub(super) fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let read = |value| {
            let json = Json::deserialize(value)
                .map_err(|cause| self.locate(key, error!(Config, "{cause}")))?;
            json.at(self.path_of(key)).read()
        };
        self.value(key).map(read).transpose()
    }

    /// A number that is the class's `default` when absent or null.
    pub(super) fn number<const MIN: u64, const MAX: u64>(
        &self,
        key: &str,
        default: u64,
    ) -> Result<Bounded<MIN, MAX>> {
        self.get(key)?.map_or_else(|| Bounded::new(default), Ok)
    }

    /// A number that is the class's `default` when absent, and none when null.
    pub(super) fn nullable<const MIN: u64, const MAX: u64>(
        &self,
        key: &str,
        default: Option<u64>,
    ) -> Result<Option<Bounded<MIN, MAX>>> {
        if self.fields.contains_key(key) {
            self.get(key)
        } else {
            default.map(Bounded::new).transpose()
        }
    }

    /// A number that every release of `transformers` writes, except that a nested config leaves
    /// out what equals its `default`. Elsewhere its absence means a damaged file.
    pub(super) fn required<const MIN: u64, const MAX: u64>(
        &self,
        key: &str,
        default: u64,
    ) -> Result<Bounded<MIN, MAX>> {
        self.nullable(key, self.nested.then_some(default))?.ok_or_else(|| self.missing(key))
    }

    /// Of two names for one key, the `preferred` if the file uses it.
    pub(super) fn spelling<'k>(&self, preferred: &'k str, other: &'k str) -> &'k str {
        if self.value(preferred).is_some() { preferred } else { other }
    }

    /// Whether Python would find the value true.
    pub(super) fn is_enabled(&self, key: &str) -> bool {
        self.fields.get(key).is_some_and(|value| match value {
            Value::Null => false,
            Value::Bool(flag) => *flag,
            Value::Number(number) => number.as_f64() != Some(0.0),
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
        })
    }

    /// Puts the path of `key` in front of an error.
    pub(super) fn locate(&self, key: &str, error: Error) -> Error {
        error.context(self.path_of(key))
    }

    pub(super) fn missing(&self, key: &str) -> Error {
        error!(Config, "missing key `{}`", self.path_of(key))
    }

    fn value(&self, key: &str) -> Option<&'a Value> {
        self.fields.get(key).filter(|value| !value.is_null())
    }

    fn path_of(&self, key: &str) -> String {
        if self.nested { format!("{TEXT_CONFIG}.{key}") } else { key.to_owned() }
    }
}
