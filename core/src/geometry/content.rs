//! Describes which values a part has, without saying where they are in memory.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Dim, Part, RankLayout, Stepping, TokenShare};
use crate::{Dtype, Group, GroupId};

/// Says which values a [`Part`] has, without their layout: its names, its element type and its
/// shape in the whole model.
///
/// It is the same for every TP, PP, DCP, block size and layout, unless the part is opaque. So a store
/// can use it to tell whether two engines cache the same thing.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Content {
    /// The layer's name.
    pub layer: String,
    /// The part's name.
    pub part: String,
    /// The type of an element.
    pub dtype: Dtype,
    /// The number of shards (heads, or Mamba groups) in the whole model.
    pub total_shards: u32,
    /// The elements in one shard of one state, or in an opaque page.
    pub channels: u64,
    /// The name of the order within a page, if the part is [opaque](Part::opaque).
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

    /// How many tokens one state or one opaque page covers. It is `None` for a recurrent state.
    pub fn tokens_per_state(&self) -> Option<u32> {
        match self.stepping {
            Stepping::Tokens(each) | Stepping::Pages(each) => Some(each),
            Stepping::Recurrent => None,
        }
    }

    /// The size in bytes of a [`Row`](crate::plan::Row), which is one shard of this part, for
    /// `tokens`.
    pub fn row_bytes(&self, tokens: &Range<u32>) -> u64 {
        self.row_bytes_of(tokens, TokenShare::ALL)
    }

    /// Like [`row_bytes`](Self::row_bytes), for a row that has only the tokens of `share`.
    pub fn row_bytes_of(&self, tokens: &Range<u32>, share: TokenShare) -> u64 {
        let states = self.stepping.count(tokens, [share, TokenShare::ALL]);
        self.channels.saturating_mul(self.dtype.bytes()).saturating_mul(states)
    }
}

/// What one rank has of one [`Part`]: the part's [`Content`], its cache group, and which of its
/// shards and tokens are on this rank. [`RankLayout::holdings`] lists them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holding {
    /// Which values the part has.
    pub content: Content,
    /// The group of its layer.
    pub group: GroupId,
    /// The shards on this rank.
    pub shards: Range<u32>,
    /// The tokens on this rank.
    pub tokens: TokenShare,
}

impl RankLayout {
    /// One [`Holding`] for each part on this rank. A [`Row`](crate::plan::Row) names a part by its
    /// index in this list.
    pub fn holdings(&self) -> Vec<Holding> {
        let holdings = self.parts().map(|(layer, group, part)| Holding {
            content: Content::of(&layer.name, group, part),
            group: layer.group,
            shards: part.shards.clone(),
            tokens: part.tokens,
        });
        holdings.collect()
    }
}
