//! Sorts a model's layers into cache groups, and says which groups context parallelism splits.

use kvrelay::{Result, Retention, ensure};
use kvrelay_testing_model::{LayerKind, Model};

use crate::config::EngineConfig;

/// Layers that share a block table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CacheGroup {
    pub(super) rule: Retention,
    /// How many ranks divide the group's tokens among them.
    pub(super) dcp: u32,
}

/// A layer of the model or of its drafter.
#[derive(Clone, Copy, Debug)]
pub(super) struct ModelLayer {
    pub(super) kind: LayerKind,
    pub(super) group: usize,
    pub(super) is_draft: bool,
    pub(super) is_opaque: bool,
}

/// The groups, and the layers with the drafter's last.
pub(super) fn group_layers(
    model: &Model,
    config: &EngineConfig,
) -> Result<(Vec<CacheGroup>, Vec<ModelLayer>)> {
    let (tp, dcp) = (config.tp.get(), config.dcp.get());
    ensure!(tp.is_multiple_of(dcp), Config, "dcp is {dcp}, which does not divide tp {tp}");
    let draft_layers = model.drafter.iter().flat_map(|drafter| &drafter.layers);
    let (mut groups, mut layers) = (Vec::new(), Vec::new());
    for (index, kind) in model.layers.iter().chain(draft_layers).enumerate() {
        let (rule, is_draft) = (kind.retention(), index >= model.layers.len());
        let copies = ranks_with_the_same_heads(kind, tp);
        let is_split = copies.is_some_and(|copies| copies.is_multiple_of(dcp));
        // As in vLLM, a window or a drafter may stay whole, and the model's full attention may not.
        ensure!(
            is_split || is_draft || rule != Retention::Full,
            Config,
            "layer {index}: dcp is {dcp}, which does not divide the {} ranks that hold each KV head at tp {tp}",
            copies.unwrap_or(tp)
        );
        let group = CacheGroup { rule, dcp: if is_split { dcp as u32 } else { 1 } };
        let place = groups.iter().position(|each| *each == group).unwrap_or_else(|| {
            groups.push(group);
            groups.len() - 1
        });
        let is_opaque = config.opaque_pages && matches!(kind, LayerKind::Attention(_));
        layers.push(ModelLayer { kind: *kind, group: place, is_draft, is_opaque });
    }
    for index in &config.opaque_layers {
        let layer = layers.get_mut(*index as usize);
        let layer = layer.filter(|layer| ranks_with_the_same_heads(&layer.kind, tp).is_some());
        ensure!(
            layer.is_some(),
            Config,
            "opaque_layers: the model has no attention or mla layer {index}"
        );
        if let Some(layer) = layer {
            layer.is_opaque = true;
        }
    }
    Ok((groups, layers))
}

/// How many ranks would hold each token of a layer without context parallelism. `None` for a state
/// or a ring, which has no tokens to divide.
fn ranks_with_the_same_heads(kind: &LayerKind, tp: u64) -> Option<u64> {
    match kind {
        LayerKind::Attention(layer) => Some((tp / layer.kv_heads.get()).max(1)),
        LayerKind::Mla(_) => Some(tp),
        LayerKind::Mamba2(_) | LayerKind::Gdn(_) | LayerKind::Ring(_) => None,
    }
}
