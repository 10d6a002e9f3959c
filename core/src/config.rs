//! Reads JSON configuration into typed values, with errors that give the path and the nearest
//! valid name.

mod numbers;
#[cfg(feature = "schemars")]
mod schema;
pub(crate) mod syntax;

use std::fmt;

pub use numbers::{Bounded, Seconds};
use serde::de::{self, DeserializeOwned, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};
use syntax::syntax_error;

use crate::{Error, Result, error};

/// A JSON value of a config, together with its path in that config, such as
/// `kv_connector_extra_config.connectors[0]`. Errors from reading it start with that path.
///
/// Use it as the type of a field to put off reading that field. Deserialising cannot know the path,
/// so set it with [`at`](Self::at) before you [`read`](Self::read) the value.
#[derive(Clone, Default, PartialEq)]
pub struct Json {
    value: Value,
    path: String,
    /// The keys that [`take`](Self::take) has removed. An error for an unknown key still suggests
    /// them.
    taken: Vec<&'static str>,
}

impl Json {
    /// Parses JSON text leniently: it skips a byte order mark, reads `1e9` as a whole number, and
    /// treats a key whose value is null as absent. A key that is given twice is an error.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        serde_json::from_str(text).map_err(|cause| syntax_error(text, &cause))
    }

    /// The same value, with `path` as its path in errors.
    #[must_use]
    pub fn at(self, path: impl Into<String>) -> Self {
        Self { path: path.into(), ..self }
    }

    /// The path of `key` below this value.
    pub fn path_of(&self, key: &str) -> String {
        let dot =
            if self.path.is_empty() || key.is_empty() || key.starts_with('[') { "" } else { "." };
        format!("{}{dot}{key}", self.path)
    }

    /// Puts the path of `key` in front of an error.
    pub fn locate(&self, key: &str, error: Error) -> Error {
        match self.path_of(key) {
            path if path.is_empty() => error,
            path => error.context(path),
        }
    }

    /// Whether the value is null. A field of this type that was absent is null too.
    pub fn is_null(&self) -> bool {
        self.value.is_null()
    }

    /// Removes `key` from this object and deserialises its value, if it was there. A later
    /// [`read`](Self::read) does not see the key.
    pub fn take<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<Option<T>> {
        self.taken.push(key);
        let value = self.value.as_object_mut().and_then(|fields| fields.shift_remove(key));
        value
            .map(|value| Self { value, path: self.path_of(key), taken: Vec::new() }.read())
            .transpose()
    }

    /// Deserialises the value as a `T`. Null is read as an empty object, so that defaults apply.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        let empty = Value::Object(Map::new());
        serde_path_to_error::deserialize(if self.is_null() { &empty } else { &self.value }).map_err(
            |cause| {
                let path = if cause.path().iter().len() == 0 {
                    String::new()
                } else {
                    cause.path().to_string()
                };
                self.locate(&path, self.explain(&cause.inner().to_string()))
            },
        )
    }

    /// Rewrites serde's message for an unknown field or variant so that it suggests the nearest
    /// name. Serde gives those names only in its text, in backticks: first the unknown one, then
    /// the valid ones.
    fn explain(&self, message: &str) -> Error {
        let (what, rest, more) = match (
            message.strip_prefix("unknown field `"),
            message.strip_prefix("unknown variant `"),
        ) {
            (Some(rest), _) => ("key", rest, &self.taken[..]),
            (_, Some(rest)) => ("value", rest, &[][..]),
            _ => return error!(Config, "{}", message.replace("missing field", "missing key")),
        };
        let (name, valid) = rest
            .rsplit_once("`, expected")
            .or_else(|| rest.rsplit_once("`, there are"))
            .unwrap_or((rest, ""));
        unknown_name(what, name, valid.split('`').skip(1).step_by(2).chain(more.iter().copied()))
    }
}

/// The error for a `name` that is not among the `valid` ones, which suggests the most similar of
/// them. `what` is the kind of name, such as `key` or `scheme`.
pub fn unknown_name<'a>(what: &str, name: &str, valid: impl IntoIterator<Item = &'a str>) -> Error {
    let name: String = name.chars().take(100).collect();
    let valid: Vec<_> = valid.into_iter().collect();
    let similarity = |candidate: &str| {
        let (name, candidate) = (name.to_lowercase(), candidate.to_lowercase());
        strsim::normalized_damerau_levenshtein(&name, &candidate)
            + strsim::jaro_winkler(&name, &candidate)
    };
    match valid.iter().rev().max_by(|a, b| similarity(a).total_cmp(&similarity(b))) {
        Some(nearest) => error!(
            Config,
            "unknown {what} `{name}`; the nearest is `{nearest}` (valid: {})",
            valid.join(", ")
        ),
        None => error!(Config, "unknown {what} `{name}`; none is valid here"),
    }
}

// Leaves out the value, because a URL in a config may contain a password.
impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Json").field("path", &self.path).finish_non_exhaustive()
    }
}

impl Serialize for Json {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.value.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self { value: deserializer.deserialize_any(Normalise)?, ..Self::default() })
    }
}

/// Builds a [`Value`] with the leniencies and the check for repeated keys of [`Json::parse`].
struct Normalise;

macro_rules! pass_through {
    ($($method:ident($type:ty)),+) => {$(
        fn $method<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        }
    )+};
}

impl<'de> Visitor<'de> for Normalise {
    type Value = Value;

    pass_through!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_str(&str));

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        let whole = value.fract() == 0.0 && (0.0..u64::MAX as f64).contains(&value);
        Ok(if whole { (value as u64).into() } else { value.into() })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element::<Json>().transpose())
            .map(|item| Ok(item?.value))
            .collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some((key, Json { value, .. })) = entries.next_entry::<String, Json>()? {
            if fields.contains_key(&key) {
                return Err(de::Error::custom(format_args!("the key `{key}` is given twice")));
            }
            fields.insert(key, value);
        }
        fields.retain(|_, value| !value.is_null());
        Ok(fields.into())
    }
}

#[cfg(test)]
mod tests {
    use pretty_assertions::assert_eq;

    use super::*;

    #[derive(Debug, Deserialize, PartialEq)]
    #[serde(deny_unknown_fields)]
    struct Tier {
        bytes: Bounded<1, { 1 << 40 }>,
        #[serde(default)]
        children: Vec<Tier>,
    }

    fn read(text: &str) -> Result<Tier, String> {
        Json::parse(text).and_then(|json| json.at("root").read()).map_err(|error| error.to_string())
    }

    #[test]
    fn files_read_as_people_save_them() {
        let tier = Tier { bytes: Bounded::of::<1_000_000_000>(), children: vec![] };
        assert_eq!(read("\u{feff}\r\n{\"children\": null,\r\n\r\n\"bytes\": 1e9}\r\n"), Ok(tier));
    }

    #[test]
    fn errors_give_the_path_and_the_cause() {
        for (text, message) in [
            (
                r#"{"bytes": 1, "children": [{"byts": 1}]}"#,
                "root.children[0].byts: unknown key `byts`; the nearest is `bytes` (valid: bytes, children)",
            ),
            (r#"{"bytes": 0}"#, "root.bytes: 0 is not a whole number from 1 to 1099511627776"),
            (r#"{"bytes": 1.5}"#, "root.bytes: 1.5 is not a whole number from 1 to 1099511627776"),
            ("{}", "root: missing key `bytes`"),
            (
                r#"{"bytes": 1, "bytes": 2}"#,
                "bad JSON: the key `bytes` is given twice at line 1 column 24",
            ),
            (&"[".repeat(100_000), "the JSON is nested too deeply at line 1 column 128"),
        ] {
            assert_eq!(read(text).unwrap_err(), message);
        }
    }
}
