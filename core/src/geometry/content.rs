//! What a rank's parts hold, apart from where their bytes lie.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Dim, Part, RankLayout, Stepping};
use crate::{Dtype, Group, GroupId};

/// The values of one part. It is equal under every TP, PP, block size and layout, unless the
/// part is opaque.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Content {
    /// The layer's name.
    pub layer: String,
    /// The part's name.
    pub part: String,
    /// The type of an element.
    pub dtype: Dtype,
    /// The heads or groups of the whole model.
    pub total_shards: u32,
    /// The elements in one shard of one state, or in an opaque page.
    pub channels: u64,
    /// The packing, if its pages are opaque.
    pub packing: Option<String>,
    stepping: Stepping,
}

impl Content {
    fn of(layer: &str, group: &Group, part: &Part) -> Self {
        Self {
            layer: layer.to_owned(),
            part: part.name.clone(),
            dtype: part.dtype,
            total_shards: part.total_shards,
            channels: Dim::count(&part.channel),
            packing: part.packing.clone(),
            stepping: part.stepping(group),
        }
    }

    /// The tokens of one state or one opaque page, unless the state is recurrent.
    pub fn tokens_per_state(&self) -> Option<u32> {
        match self.stepping {
            Stepping::Tokens(each) | Stepping::Pages(each) => Some(each),
            Stepping::Recurrent => None,
        }
    }

    /// The size of a [`Row`](crate::plan::Row) that holds `tokens`.
    pub fn row_bytes(&self, tokens: &Range<u32>) -> u64 {
        let states = self.stepping.states(tokens).len() as u64;
        self.channels.saturating_mul(self.dtype.bytes()).saturating_mul(states)
    }
}

/// One rank's share of a part.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holding {
    /// What the part holds.
    pub content: Content,
    /// The group of its layer.
    pub group: GroupId,
    /// The shards on this rank.
    pub shards: Range<u32>,
}

impl RankLayout {
    /// Its parts, in the order in which [`Row`](crate::plan::Row)s number them.
    pub fn holdings(&self) -> Vec<Holding> {
        let holdings = self.parts().map(|(layer, group, part)| Holding {
            content: Content::of(&layer.name, group, part),
            group: layer.group,
            shards: part.shards.clone(),
        });
        holdings.collect()
    }
}
