//! Which layer is of which type: from the file's list, or else by the family's older rule.

use kvrelay::{Result, error};

use super::look_up;
use super::section::Section;
use crate::{Count, check_layer_count};

const LAYER_COUNT: &str = "num_hidden_layers";

/// Each layer's type: its name in the file's list, looked up in `types`. If the file has no list,
/// `rule` gives the type from the layer's index.
pub(super) fn listed_or<T: Copy>(
    config: &Section,
    types: &[(&str, T)],
    default_count: u64,
    rule: impl Fn(u64) -> T,
) -> Result<Vec<T>> {
    match listed(config, types)? {
        Some(layers) => Ok(layers),
        None => {
            let count: Count = config.required(LAYER_COUNT, default_count)?;
            Ok((0..count.get()).map(rule).collect())
        }
    }
}

pub(super) fn listed<T: Copy>(config: &Section, types: &[(&str, T)]) -> Result<Option<Vec<T>>> {
    let key = list_key(config);
    config.get::<Vec<String>>(key)?.map(|names| resolve(config, key, &names, types)).transpose()
}

pub(super) fn list_key(config: &Section) -> &'static str {
    config.spelling("layer_types", "layers_block_type")
}

/// Reads a string with a character for each layer.
pub(super) fn spelled<T: Copy>(config: &Section, key: &str, types: &[(&str, T)]) -> Result<Vec<T>> {
    let pattern = config.get::<String>(key)?.ok_or_else(|| config.missing(key))?;
    let names: Vec<_> = pattern.split_inclusive(|_| true).collect();
    resolve(config, key, &names, types)
}

/// Whether the layer at `index` is the last of a run of `period`.
pub(super) fn ends_period(index: u64, period: Count) -> bool {
    (index + 1).is_multiple_of(period.get())
}

fn resolve<T: Copy>(
    config: &Section,
    key: &str,
    names: &[impl AsRef<str>],
    types: &[(&str, T)],
) -> Result<Vec<T>> {
    let listed = names.len() as u64;
    check_layer_count(listed).map_err(|error| config.locate(key, error))?;
    let declared = config.get::<Count>(LAYER_COUNT)?.map_or(listed, Count::get);
    if declared != listed {
        let error = error!(Config, "lists {listed} layers, but `{LAYER_COUNT}` is {declared}");
        return Err(config.locate(key, error));
    }
    let layers = names.iter().enumerate().map(|(index, name)| {
        look_up("layer type", name.as_ref(), types)
            .map_err(|error| config.locate(&format!("{key}[{index}]"), error))
    });
    layers.collect()
}
