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

/// A piece of JSON that remembers where in its document it stands.
///
/// As a field of a typed value, it keeps that field for later; [`at`](Self::at) tells it its path.
#[derive(Clone, Default, PartialEq)]
pub struct Json {
    value: Value,
    path: String,
    /// Keys that were taken out, which a typo may have meant.
    taken: Vec<&'static str>,
}

impl Json {
    /// Parses text as people save it: a byte order mark is skipped, `1e9` is a whole number, and
    /// a null is an absent key. A key given twice is an error.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        serde_json::from_str(text).map_err(|cause| syntax_error(text, &cause))
    }

    /// The same value, standing at `path`.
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

    /// Whether it is null, as an absent field is.
    pub fn is_null(&self) -> bool {
        self.value.is_null()
    }

    /// Takes `key` out of an object and reads it.
    pub fn take<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<Option<T>> {
        self.taken.push(key);
        let value = self.value.as_object_mut().and_then(|fields| fields.shift_remove(key));
        value
            .map(|value| Self { value, path: self.path_of(key), taken: Vec::new() }.read())
            .transpose()
    }

    /// Reads it as a `T`. Null reads as an empty object.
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

    /// Serde quotes the unknown name and then the valid ones in backticks.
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

/// The error for a `name` that is not among the `valid` ones, with the nearest of those.
pub fn unknown_name<'a>(what: &str, name: &str, valid: impl IntoIterator<Item = &'a str>) -> Error {
    let name: String = name.chars().take(100).collect();
    let valid: Vec<_> = valid.into_iter().collect();
    let likeness = |candidate: &str| {
        let (name, candidate) = (name.to_lowercase(), candidate.to_lowercase());
        strsim::normalized_damerau_levenshtein(&name, &candidate)
            + strsim::jaro_winkler(&name, &candidate)
    };
    match valid.iter().rev().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) => error!(
            Config,
            "unknown {what} `{name}`; the nearest is `{nearest}` (valid: {})",
            valid.join(", ")
        ),
        None => error!(Config, "unknown {what} `{name}`; none is valid here"),
    }
}

// A URL in a config may hold a password.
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
