//! Draws a model and two engines that are valid by construction, so that any refusal is a fault.

use fastrand::Rng;
use serde_json::{Value, json};

const LAYOUTS: [&str; 8] =
    ["LBHNC", "LBNHC", "BLHNC", "BLNHC", "k_transposed", "k_interleaved", "LHBNC", "BHLNC"];
/// The layouts before this place keep a page in one run, as opaque pages need.
const CONTIGUOUS_LAYOUTS: usize = 6;

pub(crate) fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

#[derive(Clone, Copy)]
struct Sharding {
    tp: u32,
    block_size: u32,
    layout: &'static str,
}

impl Sharding {
    fn draw(rng: &mut Rng, opaque: bool) -> Self {
        Self {
            tp: pick(rng, &[1, 1, 1, 2, 2, 2, 3, 4, 4, 6]),
            block_size: pick(rng, &[1, 2, 3, 4, 6, 8, 12, 16, 20, 32, 48]),
            layout: pick(rng, if opaque { &LAYOUTS[..CONTIGUOUS_LAYOUTS] } else { &LAYOUTS }),
        }
    }
}

pub(crate) struct Pair {
    pub(crate) model: Value,
    pub(crate) prefill: Value,
    pub(crate) decode: Value,
    pub(crate) opaque: bool,
    pub(crate) recurrent: bool,
    /// Tokens in an offloaded chunk.
    pub(crate) chunk: u32,
    /// Windows, compression ratios and step sizes.
    pub(crate) boundaries: Vec<u32>,
}

impl Pair {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        let opaque = rng.u8(..10) == 0;
        let first = Sharding::draw(rng, opaque);
        let sides = [first, if opaque { first } else { Sharding::draw(rng, opaque) }];
        let (dtype, element) = pick(rng, &[("bf16", 2), ("f16", 2), ("f32", 4), ("fp8", 1)]);

        let mut layers = Layers {
            sides,
            element,
            windows: [rng.u32(2..12), rng.u32(2..100)],
            boundaries: Vec::new(),
            recurrent: false,
        };
        let pattern: Vec<_> = (0..rng.u32(1..=4)).map(|_| layers.draw(rng)).collect();
        let repeat = rng.u32(1..=2);
        let mut engine = |side: Sharding| {
            let step = pick(rng, &[8192, 8192, 64, 37, 16]);
            layers.boundaries.push(step);
            json!({
                "tp": side.tp,
                "pp": pick(rng, &[1, 1, 1, 2, 3]).min(pattern.len() as u32 * repeat),
                "block_size": side.block_size,
                "layout": side.layout,
                "conv_layout": pick(rng, &["SD", "DS"]),
                "opaque_pages": opaque,
                "prefix_caching": rng.u8(..4) > 0,
                "max_step_tokens": step,
                "audit": true,
            })
        };
        let [prefill, decode] = sides.map(&mut engine);
        Self {
            model: json!({"name": "drawn", "dtype": dtype, "layers": pattern, "repeat": repeat}),
            prefill,
            decode,
            opaque,
            recurrent: layers.recurrent,
            chunk: if opaque {
                first.block_size * rng.u32(1..4)
            } else {
                pick(rng, &[5, 8, 16, 24, 64])
            },
            boundaries: layers.boundaries,
        }
    }
}

struct Layers {
    sides: [Sharding; 2],
    element: u32,
    windows: [u32; 2],
    boundaries: Vec<u32>,
    recurrent: bool,
}

impl Layers {
    fn draw(&mut self, rng: &mut Rng) -> Value {
        let kind = rng.u8(..8);
        self.recurrent |= kind >= 6;
        match kind {
            0..4 => {
                let interleaved = self.sides.iter().any(|side| side.layout == "k_interleaved");
                let head_dim =
                    if interleaved { rng.u32(1..3) * 16 / self.element } else { rng.u32(1..10) };
                json!({"kind": "attention", "kv_heads": self.heads(rng), "head_dim": head_dim, "window": self.window(rng)})
            }
            4..6 => {
                let ratios: Vec<_> = (1..=16)
                    .filter(|each| self.sides.iter().all(|side| side.block_size % each == 0))
                    .collect();
                let each = pick(rng, &ratios);
                let window = self.window(rng);
                self.boundaries.push(each);
                json!({"kind": "mla", "state_bytes": rng.u32(8..40), "tokens_per_state": each, "page_align": pick(rng, &[1, 7, 64]), "window": window})
            }
            6 => json!({
                "kind": "mamba2", "heads": self.heads(rng), "groups": self.heads(rng),
                "head_dim": rng.u32(1..4), "state_size": rng.u32(1..4), "conv_kernel": rng.u32(2..5),
            }),
            _ => json!({
                "kind": "gdn", "key_heads": self.heads(rng), "value_heads": self.heads(rng),
                "key_dim": rng.u32(1..4), "value_dim": rng.u32(1..4), "conv_kernel": rng.u32(2..5),
            }),
        }
    }

    /// A number of heads that each side splits or replicates.
    fn heads(&self, rng: &mut Rng) -> u32 {
        let fits = |heads: &u32| {
            self.sides
                .iter()
                .all(|side| heads.is_multiple_of(side.tp) || side.tp.is_multiple_of(*heads))
        };
        pick(rng, &(1..=12).filter(fits).collect::<Vec<_>>())
    }

    fn window(&mut self, rng: &mut Rng) -> Option<u32> {
        // A model made only of windows of one needs no cache, and would hit on every prompt.
        let may_be_one = !self.boundaries.is_empty() && rng.u8(..16) == 0;
        let window = rng.bool().then(|| if may_be_one { 1 } else { pick(rng, &self.windows) });
        self.boundaries.extend(window);
        window
    }
}
