//! Draws a model and two engines that are valid by construction, so that any refusal is a fault.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::layers::{Layers, Needs};

const LAYOUTS: [&str; 8] =
    ["LBHNC", "LBNHC", "BLHNC", "BLNHC", "k_transposed", "k_interleaved", "LHBNC", "BHLNC"];
/// The layouts before this place keep a page in one run, as opaque pages need.
const CONTIGUOUS_LAYOUTS: usize = 6;
const TP_SIZES: [u32; 10] = [1, 1, 1, 2, 2, 2, 3, 4, 4, 6];

pub(crate) fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

pub(crate) fn divisors(number: u32) -> Vec<u32> {
    (1..=number).filter(|each| number.is_multiple_of(*each)).collect()
}

/// Which layers' pages are opaque.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Opaque {
    None,
    /// Those that both engines pack alike, or some of those.
    SomeLayers,
    AllAttention,
}

#[derive(Clone, Copy)]
pub(crate) struct Sharding {
    pub(crate) tp: u32,
    pub(crate) dcp: u32,
    pub(crate) interleave: u32,
    pub(crate) block_size: u32,
    pub(crate) layout: &'static str,
}

impl Sharding {
    fn draw(rng: &mut Rng, opaque: Opaque) -> Self {
        let layouts = if opaque == Opaque::None { LAYOUTS.len() } else { CONTIGUOUS_LAYOUTS };
        Self {
            tp: pick(rng, &TP_SIZES),
            dcp: 1,
            interleave: 1,
            block_size: pick(rng, &[1, 2, 3, 4, 6, 8, 12, 16, 20, 32, 48]),
            layout: pick(rng, &LAYOUTS[..layouts]),
        }
    }

    /// The prefiller's and the decoder's, which have in common what opaque pages need.
    fn draw_both(rng: &mut Rng, opaque: Opaque) -> [Self; 2] {
        let (first, other) = (Self::draw(rng, opaque), Self::draw(rng, opaque));
        let second = match opaque {
            Opaque::None => other,
            Opaque::SomeLayers if rng.bool() => Self { block_size: first.block_size, ..other },
            Opaque::SomeLayers => Self { tp: other.tp, ..first },
            Opaque::AllAttention => first,
        };
        let context_parallel = rng.u8(..5) < 2;
        [first, second].map(|mut side| {
            if context_parallel && side.tp > 1 && rng.u8(..6) > 0 {
                side.dcp = pick(rng, &divisors(side.tp)[1..]);
                side.interleave = match opaque {
                    Opaque::None => pick(rng, &divisors(side.block_size)),
                    _ => side.block_size,
                };
            }
            side
        })
    }
}

pub(crate) struct Pair {
    pub(crate) model: Value,
    pub(crate) prefill: Value,
    pub(crate) decode: Value,
    /// Whether any layer's pages may be opaque.
    pub(crate) opaque: bool,
    pub(crate) drafter: bool,
    /// What each layer needs in order to resume.
    pub(crate) needs: Vec<Needs>,
    /// Tokens in a chunk of a tier.
    pub(crate) chunk: u32,
    /// Windows, sinks, compression ratios, interleaves, step sizes and the like.
    pub(crate) boundaries: Vec<u32>,
}

impl Pair {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        let opaque = match rng.u8(..10) {
            0 => Opaque::AllAttention,
            1 => Opaque::SomeLayers,
            _ => Opaque::None,
        };
        let sides = Sharding::draw_both(rng, opaque);
        let (dtype, element) = pick(rng, &[("bf16", 2), ("f16", 2), ("f32", 4), ("fp8", 1)]);

        let page = if opaque == Opaque::None { 1 } else { sides[0].block_size };
        let mut layers = Layers::new(rng, sides, element, page);
        let pattern: Vec<_> = (0..rng.u32(1..=4)).map(|_| layers.draw(rng)).collect();
        let repeat = rng.usize(1..=2);
        let drafts = pick(rng, &[0, 0, 0, 0, 0, 1, 1, 2]);
        let draft_layers: Vec<_> = (0..drafts).map(|_| layers.draw_for_drafter(rng)).collect();
        let drafter = (drafts > 0)
            .then(|| json!({"layers": draft_layers, "speculative_tokens": rng.u32(1..=4)}));

        let all = pattern.iter().cycle().take(pattern.len() * repeat).chain(&draft_layers);
        let opaque_layers: Vec<_> = (0..)
            .zip(all)
            .filter(|(_, layer)| opaque == Opaque::SomeLayers && is_packed_alike(layer, sides))
            .filter_map(|(index, _): (u32, _)| (rng.u8(..3) > 0).then_some(index))
            .collect();
        let mut engine = |side: Sharding| {
            let step = pick(rng, &[8192, 8192, 64, 37, 16]);
            layers.boundaries.extend([step, side.interleave * side.dcp]);
            json!({
                "tp": side.tp,
                "pp": pick(rng, &[1, 1, 1, 2, 3]).min(pattern.len() * repeat),
                "dcp": side.dcp,
                "cp_interleave": side.interleave,
                "block_size": side.block_size,
                "layout": side.layout,
                "conv_layout": pick(rng, &["SD", "DS"]),
                "opaque_pages": opaque == Opaque::AllAttention,
                "opaque_layers": opaque_layers,
                "prefix_caching": rng.u8(..4) > 0,
                "max_step_tokens": step,
                "audit": true,
            })
        };
        let [prefill, decode] = sides.map(&mut engine);
        Self {
            model: json!({"name": "drawn", "dtype": dtype, "layers": pattern, "repeat": repeat, "drafter": drafter}),
            prefill,
            decode,
            opaque: opaque != Opaque::None,
            drafter: drafts > 0,
            needs: layers.needs,
            chunk: match opaque {
                Opaque::None => pick(rng, &[5, 8, 16, 24, 64]),
                _ => sides[0].block_size * rng.u32(1..4),
            },
            boundaries: layers.boundaries,
        }
    }
}

/// Whether a page of `layer` has the same bytes in both engines, given equal block sizes.
fn is_packed_alike(layer: &Value, [prefill, decode]: [Sharding; 2]) -> bool {
    let same_heads = prefill.tp == decode.tp || layer["kv_heads"] == 1;
    layer["kind"] == "mla"
        || (layer["kind"] == "attention" && prefill.layout == decode.layout && same_heads)
}
