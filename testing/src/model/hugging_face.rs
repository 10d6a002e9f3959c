//! Reads a model from a Hugging Face `config.json`.

use kvrelay::{Result, error};

use super::Model;

pub(super) fn read(_text: &str) -> Result<Model> {
    Err(error!(Config, "this build reads no config.json"))
}
