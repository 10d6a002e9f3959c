//! Splits `[USER[:PASSWORD]@]AUTHORITY[/PATH][?OPTIONS]`.
//!
//! No error quotes a value: in a URL that is malformed, any part may be a password.

use std::collections::BTreeMap;

use kvrelay_core::config::unknown_name;
use kvrelay_core::{Result, ensure, error};
use percent_encoding::percent_decode_str;

use crate::Location;

pub(super) struct Address<'a> {
    pub(super) user: Option<String>,
    pub(super) password: Option<String>,
    pub(super) authority: &'a str,
    pub(super) path: &'a str,
    options: BTreeMap<&'a str, String>,
}

impl<'a> Address<'a> {
    pub(super) fn parse(location: &'a Location, known: &[&'static str]) -> Result<Self> {
        let (login, rest) = location.rest().rsplit_once('@').unwrap_or(("", location.rest()));
        ensure!(
            !login.contains(['/', '?']),
            Config,
            "write `/` as %2F and `?` as %3F in a user or password, and `@` as %40 after them"
        );
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = place.split_once('/').unwrap_or((place, ""));

        let mut options = BTreeMap::new();
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option
                .split_once('=')
                .ok_or_else(|| error!(Config, "an option is not written as NAME=VALUE"))?;
            ensure!(
                known.contains(&name),
                Config,
                "{}",
                unknown_name("option", name, known.iter().copied())
            );
            ensure!(!value.is_empty(), Config, "the option `{name}` is empty");
            let first = options.insert(name, decode(value)?).is_none();
            ensure!(first, Config, "the option `{name}` is given twice");
        }
        let given = |text: &str| (!text.is_empty()).then(|| decode(text)).transpose();
        Ok(Self { user: given(user)?, password: given(password)?, authority, path, options })
    }

    pub(super) fn option(&self, name: &str) -> Option<&str> {
        self.options.get(name).map(String::as_str)
    }

    pub(super) fn flag(&self, name: &str) -> Result<bool> {
        let flag = self.option(name).map_or(Ok(false), str::parse);
        flag.map_err(|_| error!(Config, "`{name}` is neither `true` nor `false`"))
    }

    /// The contents of the file that the option `name` names.
    pub(super) fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let bytes = self.option(name).map(std::fs::read).transpose();
        bytes.map_err(|cause| error!(Config, "cannot read `{name}`").with_source(cause))
    }

    /// The contents of a file of PEM certificates. The client libraries would silently read any
    /// other file as having none.
    pub(super) fn certificates(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let pem = self.file(name)?;
        let is_pem = |pem: &Vec<u8>| String::from_utf8_lossy(pem).contains("BEGIN CERTIFICATE");
        ensure!(pem.as_ref().is_none_or(is_pem), Config, "`{name}` holds no PEM certificate");
        Ok(pem)
    }
}

/// Whether `text` has only ASCII letters, digits and `signs`.
pub(super) fn is_made_of(text: &str, signs: &str) -> bool {
    text.chars().all(|letter| letter.is_ascii_alphanumeric() || signs.contains(letter))
}

fn decode(text: &str) -> Result<String> {
    let text = percent_decode_str(text).decode_utf8();
    text.map(String::from).map_err(|_| error!(Config, "a percent-encoded part is not UTF-8"))
}
