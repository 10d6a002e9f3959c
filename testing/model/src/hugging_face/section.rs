//! One object of a `config.json`, read key by key.

use kvrelay::config::{Bounded, Json};
use kvrelay::{Error, Result, error};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// The whole file, or an object within it such as `text_config`.
#[derive(Clone)]
pub(super) struct Section<'a> {
    fields: &'a Map<String, Value>,
    /// Empty for the whole file.
    path: String,
}

impl<'a> Section<'a> {
    pub(super) fn root(document: &'a Value) -> Result<Self> {
        let fields =
            document.as_object().ok_or_else(|| error!(Config, "expected a JSON object"))?;
        Ok(Self { fields, path: String::new() })
    }

    /// The object at `key`, unless it is absent or null.
    pub(super) fn child(&self, key: &str) -> Result<Option<Self>> {
        self.value(key).map(|value| self.nest(key, value)).transpose()
    }

    pub(super) fn required_child(&self, key: &str) -> Result<Self> {
        self.child(key)?.ok_or_else(|| self.missing(key))
    }

    /// The objects in the list at `key`.
    pub(super) fn children(&self, key: &str) -> Result<Vec<Self>> {
        let list = self.value(key).ok_or_else(|| self.missing(key))?.as_array();
        let list = list.ok_or_else(|| self.locate(key, error!(Config, "expected a list")))?;
        let items = list.iter().enumerate();
        items.map(|(index, item)| self.nest(&format!("{key}[{index}]"), item)).collect()
    }

    fn nest(&self, key: &str, value: &'a Value) -> Result<Self> {
        let section = Self::root(value).map_err(|error| self.locate(key, error))?;
        Ok(Self { path: self.path_of(key), ..section })
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.fields.keys().map(String::as_str)
    }

    /// Whether `key` is there, and not null.
    pub(super) fn has(&self, key: &str) -> bool {
        self.value(key).is_some()
    }

    /// Reads a key that has no default.
    pub(super) fn need<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.missing(key))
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
        self.nullable(key, (!self.path.is_empty()).then_some(default))?
            .ok_or_else(|| self.missing(key))
    }

    /// Of two names for one key, the `preferred` if the file uses it.
    pub(super) fn spelling<'k>(&self, preferred: &'k str, other: &'k str) -> &'k str {
        if self.has(preferred) { preferred } else { other }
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

    pub(super) fn value(&self, key: &str) -> Option<&'a Value> {
        self.fields.get(key).filter(|value| !value.is_null())
    }

    fn path_of(&self, key: &str) -> String {
        if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) }
    }
}
