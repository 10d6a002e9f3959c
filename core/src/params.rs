use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use crate::{Error, Result, error};

/// A request's `kv_transfer_params`: the JSON object that a router passes from engine to engine.
///
/// The object passes through an untrusted client, and must not be able to fail a request's
/// admission. So constructing this type never fails: if the JSON is malformed, the methods that
/// read a key return the error. A key whose value is null counts as absent.
#[derive(Clone, PartialEq)]
pub struct TransferParams(Result<Map<String, Value>>);

impl TransferParams {
    /// The key with which a router asks a prefiller to keep the KV for a decoder.
    pub const DO_REMOTE_DECODE: &str = "do_remote_decode";
    /// The key that tells a decoder that a prefiller keeps the KV.
    pub const DO_REMOTE_PREFILL: &str = "do_remote_prefill";
    /// The key under which a router may give a prefill request and its decode request the same id, so
    /// that it can send both at once.
    pub const TRANSFER_ID: &str = "transfer_id";
    /// The key of kvrelay's own field. Its value has the handle of each lease that the prefiller
    /// granted for the request, separated by commas.
    pub const HANDLES: &str = "kvrelay_handle";
    /// The key under which an engine may name the client's API call that a prefill request belongs
    /// to. A call with several prompts or samples takes a lease for each, but returns the handle of
    /// only one. With this name, the prefiller can end the call's other leases early.
    pub const CALL: &str = "kvrelay_call";

    /// The key that limits how many tokens tiers load beyond the engine's own hit.
    pub const MAX_LOAD_TOKENS: &str = "max_load_tokens";
    /// The key that limits tiers to saving the request's first so many tokens.
    pub const MAX_OFFLOAD_TOKENS: &str = "max_offload_tokens";
    /// The key that makes the engine's own tiers drop all that they have under the request's cache
    /// salt. No tier loads or saves that request.
    pub const DROP_CACHE_SALT: &str = "drop_cache_salt";

    /// The params that a router sends a prefiller: `{"do_remote_decode": true}`.
    pub fn for_prefill() -> Self {
        Self::default().with_flag(Self::DO_REMOTE_DECODE, true)
    }

    /// Reads JSON text.
    pub fn from_json(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_else(|cause| {
            Self(Err(error!(Protocol, "kv_transfer_params is not JSON").with_source(cause)))
        })
    }

    /// The params as JSON text, or `null` if they were malformed.
    pub fn to_json(&self) -> String {
        self.0.clone().map_or(Value::Null, Value::Object).to_string()
    }

    /// Whether the params are a valid object with no keys.
    pub fn is_empty(&self) -> bool {
        self.0.as_ref().is_ok_and(Map::is_empty)
    }

    /// Reads the boolean at `key`. An absent key is false, and a value of another type is an error.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key, "true or false", Value::as_bool)?.unwrap_or(false))
    }

    /// Reads the string at `key`. A value of another type is an error.
    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.get(key, "a string", Value::as_str)
    }

    /// Reads the non-negative whole number at `key`. It accepts `5.0` too, because some routers
    /// turn integers into floats. Any other value is an error.
    pub fn number(&self, key: &str) -> Result<Option<u64>> {
        self.get(key, "a whole number from 0", |value| {
            let whole = value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0);
            value.as_u64().or(whole.map(|number| number as u64))
        })
    }

    /// Sets a boolean.
    #[must_use]
    pub fn with_flag(self, key: &str, value: bool) -> Self {
        self.with(key, value.into())
    }

    /// Sets a string.
    #[must_use]
    pub fn with_text(self, key: &str, value: impl Into<String>) -> Self {
        self.with(key, value.into().into())
    }

    /// Sets a number. Routers turn numbers into floats, so send a large one as text.
    #[must_use]
    pub fn with_number(self, key: &str, value: u32) -> Self {
        self.with(key, value.into())
    }

    /// Adds the keys that another connector returned. If both have a key, the value in `self` is
    /// kept, except that the two lists of [handles](Self::HANDLES) are joined.
    pub fn merge(&mut self, other: Self) {
        let (Ok(ours), Ok(theirs)) = (&mut self.0, other.0) else { return };
        for (key, value) in theirs {
            match (ours.get_mut(&key), value) {
                (Some(Value::String(handles)), Value::String(more)) if key == Self::HANDLES => {
                    *handles = format!("{handles},{more}")
                }
                (Some(_), _) => {}
                (None, value) => {
                    ours.insert(key, value);
                }
            }
        }
    }

    fn with(self, key: &str, value: Value) -> Self {
        let mut fields = self.0.unwrap_or_default();
        fields.insert(key.to_owned(), value);
        Self(Ok(fields))
    }

    fn get<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        read: fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let value =
            self.0.as_ref().map_err(Error::clone)?.get(key).filter(|value| !value.is_null());
        value
            .map(|value| {
                read(value)
                    .ok_or_else(|| error!(Protocol, "kv_transfer_params.{key} must be {expected}"))
            })
            .transpose()
    }
}

// Hides the handle, because whoever has it may read its prompt's KV.
impl fmt::Debug for TransferParams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = self.0.clone();
        if let Some(handles) = shown.as_mut().ok().and_then(|fields| fields.get_mut(Self::HANDLES))
        {
            *handles = "…".into();
        }
        f.debug_tuple("TransferParams").field(&shown).finish()
    }
}

impl Default for TransferParams {
    fn default() -> Self {
        Self(Ok(Map::new()))
    }
}

impl Serialize for TransferParams {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.as_ref().ok().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for TransferParams {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(match Value::deserialize(deserializer)? {
            Value::Null => Self::default(),
            Value::Object(fields) => Self(Ok(fields)),
            _ => Self(Err(error!(Protocol, "kv_transfer_params must be an object"))),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_output_hides_the_handle() {
        let params = TransferParams::for_prefill().with_text(TransferParams::HANDLES, "v1.secret");
        let shown = format!("{params:?}");
        assert!(shown.contains("do_remote_decode") && !shown.contains("secret"), "{shown}");
    }

    #[test]
    fn merging_keeps_the_first_value_and_every_handle() {
        let mut params = TransferParams::from_json(r#"{"remote_port": 1, "kvrelay_handle": "a"}"#);
        params.merge(TransferParams::from_json(
            r#"{"remote_port": 2, "kvrelay_handle": "b", "extra": true}"#,
        ));
        assert_eq!(params.to_json(), r#"{"remote_port":1,"kvrelay_handle":"a,b","extra":true}"#);
    }

    #[test]
    fn null_is_absent_and_a_wrong_type_is_named() {
        let params = TransferParams::from_json(r#"{"a": null, "b": "yes"}"#);
        assert_eq!(params.flag("a"), Ok(false));
        assert_eq!(
            params.flag("b").unwrap_err().to_string(),
            "kv_transfer_params.b must be true or false"
        );
        assert!(TransferParams::from_json("[1]").flag("a").is_err());
        assert!(TransferParams::from_json("{").flag("a").is_err());
    }
}
