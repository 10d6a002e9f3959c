//! Which layer is of which type: from the file's list, or else by the family's older rule.

use kvrelay::config::Bounded;
use kvrelay::{Result, error};

use super::look_up;
use super::section::Section;
use crate::{Count, MAX_LAYERS, check_layer_count};

const LAYER_COUNT: &str = "num_hidden_layers";
/// Most families' key for the number of MTP layers.
pub(super) const MTP_COUNT: &str = "num_nextn_predict_layers";

pub(super) fn layer_count(config: &Section, default: u64) -> Result<usize> {
    config.required(LAYER_COUNT, default).map(|count: Count| count.get() as usize)
}

/// A number of layers that may be 0, such as that of the MTP layers.
pub(super) fn count_or(config: &Section, key: &str, default: u64) -> Result<usize> {
    config.number(key, default).map(|count: Bounded<0, MAX_LAYERS>| count.get() as usize)
}

/// The first `count` entries of the list at `key`. Some families go on to list their MTP layers.
pub(super) fn first<T>(
    config: &Section,
    key: &str,
    mut list: Vec<T>,
    count: usize,
) -> Result<Vec<T>> {
    if list.len() < count {
        let error = error!(Config, "lists {} layers, but `{LAYER_COUNT}` is {count}", list.len());
        return Err(config.locate(key, error));
    }
    list.truncate(count);
    Ok(list)
}

/// The list at `key` that has a 0 or a 1 for each of `count` layers, unless it is absent or empty.
pub(super) fn flags(config: &Section, key: &str, count: usize) -> Result<Option<Vec<bool>>> {
    let list = config.get::<Vec<Bounded<0, 1>>>(key)?.filter(|list| !list.is_empty());
    let list = list.map(|list| list.into_iter().map(|flag| flag.get() == 1).collect());
    list.map(|list| first(config, key, list, count)).transpose()
}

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
        None => Ok((0..layer_count(config, default_count)? as u64).map(rule).collect()),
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
    resolve(config, key, &letters(&config.need::<String>(key)?), types)
}

pub(super) fn letters(pattern: &str) -> Vec<String> {
    pattern.chars().map(String::from).collect()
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
    look_up_each(config, key, names, types)
}

/// Looks up in `types` each of the `names` that the file lists at `key`.
pub(super) fn look_up_each<T: Copy>(
    config: &Section,
    key: &str,
    names: &[impl AsRef<str>],
    types: &[(&str, T)],
) -> Result<Vec<T>> {
    let layers = names.iter().enumerate().map(|(index, name)| {
        look_up("layer type", name.as_ref(), types)
            .map_err(|error| config.locate(&format!("{key}[{index}]"), error))
    });
    layers.collect()
}
