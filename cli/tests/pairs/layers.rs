//! Draws layers that both engines of a pair can hold.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::draw::{Sharding, pick};

/// What a layer needs in order to resume after some tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Needs {
    /// KV of earlier tokens, wherever it resumes.
    Tokens,
    /// The same, but nothing at a multiple of this.
    TokensOfAChunk(u32),
    /// The first tokens, which a tier keeps up to `end`, and KV of the latest if it `slides`.
    Sinks { end: u32, slides: bool },
    /// A recurrent state.
    State,
    /// A ring, but nothing at a multiple of this.
    Ring(u32),
}

pub(crate) struct Layers {
    sides: [Sharding; 2],
    element: u32,
    /// The tokens of an opaque page, or 1 if no layer is opaque.
    page: u32,
    /// The sizes of windows and chunks. There are few, so that layers share groups.
    windows: [u32; 2],
    sinks: u32,
    pub(crate) boundaries: Vec<u32>,
    pub(crate) needs: Vec<Needs>,
}

impl Layers {
    pub(crate) fn new(rng: &mut Rng, sides: [Sharding; 2], element: u32, page: u32) -> Self {
        let (windows, sinks) = ([rng.u32(2..12), rng.u32(2..100)], pick(rng, &[1, 4, 4, 16, 27]));
        Self { sides, element, page, windows, sinks, boundaries: Vec::new(), needs: Vec::new() }
    }

    pub(crate) fn draw(&mut self, rng: &mut Rng) -> Value {
        let (mut layer, needs) = match rng.u8(..18) {
            0..9 => return self.attention(rng, false),
            9..13 => return self.mla(rng),
            13..15 => {
                let layer = json!({
                    "kind": "mamba2", "heads": self.heads(rng, false), "groups": self.heads(rng, false),
                    "head_dim": rng.u32(1..4), "state_size": rng.u32(1..4), "conv_kernel": rng.u32(2..5),
                });
                (layer, Needs::State)
            }
            15..17 => {
                let layer = json!({
                    "kind": "gdn", "key_heads": self.heads(rng, false), "value_heads": self.heads(rng, false),
                    "key_dim": rng.u32(1..4), "value_dim": rng.u32(1..4), "conv_kernel": rng.u32(2..5),
                });
                (layer, Needs::State)
            }
            _ => {
                let period = pick(rng, &[2, 3, 4, 8, 32]);
                self.boundaries.push(period);
                let layer =
                    json!({"kind": "ring", "period": period, "state_bytes": rng.u32(1..20)});
                (layer, Needs::Ring(period))
            }
        };
        if needs == Needs::State && rng.u8(..3) == 0 {
            layer["conv_dtype"] = pick(rng, &["f16", "f32"]).into();
            layer["temporal_dtype"] = pick(rng, &["bf16", "f32"]).into();
        }
        self.needs.push(needs);
        layer
    }

    pub(crate) fn draw_for_drafter(&mut self, rng: &mut Rng) -> Value {
        if rng.u8(..3) == 0 { self.mla(rng) } else { self.attention(rng, true) }
    }

    fn attention(&mut self, rng: &mut Rng, is_draft: bool) -> Value {
        let interleaved = self.sides.iter().any(|side| side.layout == "k_interleaved");
        let head_dim = if interleaved { rng.u32(1..3) * 16 / self.element } else { rng.u32(1..10) };
        let mut layer = json!({"kind": "attention", "head_dim": head_dim});
        if rng.u8(..5) == 0 {
            layer["value_dim"] = rng.u32(1..10).into();
        }
        let kind = rng.u8(..9);
        match kind {
            0..4 => self.needs.push(Needs::Tokens),
            4..6 => layer["window"] = self.window(rng, false).into(),
            6 => {
                (layer["window"], layer["sinks"]) =
                    (self.window(rng, true).into(), self.sinks.into());
                self.boundaries.push(self.sinks);
            }
            _ => {
                let chunk = pick(rng, &self.windows).next_multiple_of(self.page);
                layer["chunk"] = chunk.into();
                self.boundaries.push(chunk);
                self.needs.push(Needs::TokensOfAChunk(chunk));
            }
        }
        // The model's own full attention must be split by tokens. Other layers may stay whole.
        let is_split = (kind < 4 && !is_draft) || rng.bool();
        layer["kv_heads"] = self.heads(rng, is_split).into();
        layer
    }

    fn mla(&mut self, rng: &mut Rng) -> Value {
        let run = |side: &Sharding| if side.dcp > 1 { side.interleave } else { side.block_size };
        let ratios: Vec<_> =
            (1..=16).filter(|each| self.sides.iter().all(|side| run(side) % each == 0)).collect();
        let each = pick(rng, &ratios);
        self.boundaries.push(each);
        let window = rng.bool().then(|| self.window(rng, false));
        self.needs.extend(window.is_none().then_some(Needs::Tokens));
        json!({"kind": "mla", "state_bytes": rng.u32(8..40), "tokens_per_state": each, "page_align": pick(rng, &[1, 7, 64]), "window": window})
    }

    /// A number of heads that each side splits or replicates. If the layer `is_split` by tokens,
    /// each head is on enough ranks for that.
    fn heads(&self, rng: &mut Rng, is_split: bool) -> u32 {
        let fits = |heads: &u32| {
            self.sides.iter().all(|side| {
                (heads.is_multiple_of(side.tp) || side.tp.is_multiple_of(*heads))
                    && (!is_split || (side.tp / heads).max(1).is_multiple_of(side.dcp))
            })
        };
        pick(rng, &(1..=12).filter(fits).collect::<Vec<_>>())
    }

    fn window(&mut self, rng: &mut Rng, has_sinks: bool) -> u32 {
        let window = if rng.u8(..16) == 0 { 1 } else { pick(rng, &self.windows) };
        self.boundaries.push(window);
        let end = self.sinks.next_multiple_of(self.page);
        self.needs.push(match window {
            _ if has_sinks => Needs::Sinks { end, slides: window > 1 },
            // A window of one token needs nothing, like a chunk of one.
            1 => Needs::TokensOfAChunk(1),
            _ => Needs::Tokens,
        });
        window
    }
}
