//! What one rank keeps of one layer: its heads, and the size of its page.

use std::ops::Range;

use kvrelay::{Dtype, Result, ensure};
use kvrelay_testing_model::{Heads, LayerKind, StateDtype};

/// The heads of one tensor that a rank holds, each `width` elements wide.
#[derive(Clone, Debug)]
pub(super) struct LocalHeads {
    pub(super) held: Range<u64>,
    pub(super) width: u64,
}

impl LocalHeads {
    fn new(key: &str, total: Heads, width: u64, rank: u64, tp: u64) -> Result<Self> {
        let total = total.get();
        ensure!(
            total.is_multiple_of(tp) || tp.is_multiple_of(total),
            Config,
            "{key} is {total} and tp is {tp}, and neither divides the other"
        );
        let first = rank * total / tp;
        Ok(Self { held: first..first + total.div_ceil(tp), width })
    }

    pub(super) fn count(&self) -> u64 {
        self.held.end - self.held.start
    }

    pub(super) fn elements(&self) -> u64 {
        self.count() * self.width
    }
}

/// The state of a recurrent layer: the convolution's rows, and then the temporal state.
#[derive(Clone, Debug)]
pub(super) struct State {
    pub(super) conv: [LocalHeads; 3],
    /// The rows that the next token reads.
    pub(super) rows: u64,
    /// One more row for each draft token. They follow the others.
    pub(super) speculative_rows: u64,
    pub(super) temporal: LocalHeads,
    /// The bytes of one element of the conv state, and of the temporal state.
    pub(super) conv_element: u64,
    pub(super) temporal_element: u64,
}

impl State {
    pub(super) fn conv_channels(&self) -> u64 {
        self.conv.iter().map(LocalHeads::elements).sum()
    }

    pub(super) fn conv_bytes(&self) -> u64 {
        self.conv_channels() * (self.rows + self.speculative_rows) * self.conv_element
    }
}

/// What one rank keeps of one layer.
#[derive(Clone, Debug)]
pub(super) enum Content {
    /// `heads` has K's width.
    Attention {
        heads: LocalHeads,
        value_width: u64,
        element: u64,
    },
    Latent {
        state_bytes: u64,
        tokens_per_state: u64,
        align: u64,
    },
    State(State),
    Ring {
        bytes: u64,
    },
}

impl Content {
    /// What tensor-parallel rank `rank` of `tp` keeps, in an engine that drafts `drafts` tokens.
    pub(super) fn new(
        kind: &LayerKind,
        dtype: Dtype,
        (rank, tp): (u64, u64),
        drafts: u32,
    ) -> Result<Self> {
        let heads = |key, total, width| LocalHeads::new(key, total, width, rank, tp);
        let state = |conv, conv_kernel: u64, temporal, dtypes: [StateDtype; 2]| {
            let [conv_element, temporal_element] = dtypes.map(|dtype| Dtype::from(dtype).bytes());
            let (rows, speculative_rows) = (conv_kernel - 1, drafts.into());
            Self::State(State {
                conv,
                rows,
                speculative_rows,
                temporal,
                conv_element,
                temporal_element,
            })
        };
        Ok(match kind {
            LayerKind::Attention(layer) => Self::Attention {
                heads: heads("kv_heads", layer.kv_heads, layer.head_dim.get())?,
                value_width: layer.value_dim.unwrap_or(layer.head_dim).get(),
                element: dtype.bytes(),
            },
            LayerKind::Mla(layer) => Self::Latent {
                state_bytes: layer.state_bytes.get(),
                tokens_per_state: layer.tokens_per_state.get(),
                align: layer.page_align.get(),
            },
            LayerKind::Mamba2(layer) => {
                let (head_dim, state_size) = (layer.head_dim.get(), layer.state_size.get());
                let group = heads("groups", layer.groups, state_size)?;
                state(
                    [heads("heads", layer.heads, head_dim)?, group.clone(), group],
                    layer.conv_kernel.get(),
                    heads("heads", layer.heads, head_dim * state_size)?,
                    [layer.conv_dtype, layer.temporal_dtype],
                )
            }
            LayerKind::Gdn(layer) => {
                let (key_dim, value_dim) = (layer.key_dim.get(), layer.value_dim.get());
                let key = heads("key_heads", layer.key_heads, key_dim)?;
                state(
                    [key.clone(), key, heads("value_heads", layer.value_heads, value_dim)?],
                    layer.conv_kernel.get(),
                    heads("value_heads", layer.value_heads, key_dim * value_dim)?,
                    [layer.conv_dtype, layer.temporal_dtype],
                )
            }
            LayerKind::Ring(layer) => {
                Self::Ring { bytes: layer.period.get() * layer.state_bytes.get() }
            }
        })
    }

    /// The bytes of one kernel block of `tokens` tokens, or of one state or ring.
    pub(super) fn page_bytes(&self, tokens: u64) -> u64 {
        match self {
            Self::Attention { heads, value_width, element } => {
                tokens * heads.count() * (heads.width + value_width) * element
            }
            Self::Latent { state_bytes, tokens_per_state, align } => {
                (tokens.div_ceil(*tokens_per_state) * state_bytes).next_multiple_of(*align)
            }
            Self::State(state) => {
                state.conv_bytes() + state.temporal.elements() * state.temporal_element
            }
            Self::Ring { bytes } => *bytes,
        }
    }

    /// Whether the layer keeps something for each token, and not one state or ring.
    pub(super) fn has_tokens(&self) -> bool {
        matches!(self, Self::Attention { .. } | Self::Latent { .. })
    }
}
