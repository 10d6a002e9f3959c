//! Llama's forward pass in f32, over a paged cache.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::ops::softmax_last_dim;
use candle_nn::rotary_emb::rope_thd;
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_no_bias, rms_norm};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cache::PagedCache;

/// What the engine reads of `config.json`.
#[derive(Debug, Deserialize)]
pub(crate) struct Config {
    pub(crate) num_hidden_layers: usize,
    pub(crate) vocab_size: usize,
    pub(crate) max_position_embeddings: usize,
    pub(crate) eos_token_id: u32,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    rms_norm_eps: f64,
    rope_theta: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
}

impl Config {
    fn parse(bytes: &[u8]) -> Result<Self> {
        let json: Value = serde_json::from_slice(bytes)?;
        // With any other value the weights would load, but the answers would be wrong.
        for (key, supported) in [
            ("model_type", json!("llama")),
            ("hidden_act", json!("silu")),
            ("attention_bias", json!(false)),
            ("mlp_bias", json!(false)),
            ("rope_interleaved", json!(false)),
            ("rope_scaling", Value::Null),
        ] {
            let value = json.get(key).unwrap_or(&supported);
            ensure!(*value == supported, "{key} is {value}, and this engine runs only {supported}");
        }
        let config: Self = serde_json::from_value(json)?;
        let (heads, kv_heads) = (config.num_attention_heads, config.kv_heads());
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "{heads} attention heads do not divide over {kv_heads} KV heads"
        );
        Ok(config)
    }

    pub(crate) fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(crate) fn head_dim(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }
}

/// The tokens of one request that a forward pass computes.
pub(crate) struct Chunk<'a> {
    pub(crate) tokens: &'a [u32],
    /// The position of the first of `tokens`. The cache has the KV of all earlier tokens.
    pub(crate) start: usize,
    pub(crate) table: &'a [usize],
}

struct Layer {
    attention_norm: RmsNorm,
    q: Linear,
    k: Linear,
    v: Linear,
    output: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Layer {
    fn load(config: &Config, weights: &VarBuilder) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let kv = config.kv_heads() * config.head_dim();
        let linear = |name, from, to| linear_no_bias(from, to, weights.pp(name));
        let norm = |name| rms_norm(hidden, config.rms_norm_eps, weights.pp(name));
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            q: linear("self_attn.q_proj", hidden, hidden)?,
            k: linear("self_attn.k_proj", hidden, kv)?,
            v: linear("self_attn.v_proj", hidden, kv)?,
            output: linear("self_attn.o_proj", hidden, hidden)?,
            mlp_norm: norm("post_attention_layernorm")?,
            gate: linear("mlp.gate_proj", hidden, inner)?,
            up: linear("mlp.up_proj", hidden, inner)?,
            down: linear("mlp.down_proj", inner, hidden)?,
        })
    }

    fn mlp(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.mlp_norm.forward(x)?;
        Ok(self.down.forward(&(self.gate.forward(&x)?.silu()? * self.up.forward(&x)?)?)?)
    }
}

/// A model's weights. Engines may share them.
pub struct Llama {
    config: Config,
    digest: String,
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
}

impl Llama {
    /// Reads `config.json` and `model.safetensors` in `folder`.
    pub fn load(folder: &Path) -> Result<Self> {
        let read = |name| {
            let path = folder.join(name);
            fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let json = read("config.json")?;
        let config = Config::parse(&json).context("config.json")?;
        let tensors = read("model.safetensors")?;
        let digest = blake3::Hasher::new().update(&json).update(&tensors).finalize().to_string();
        let weights = VarBuilder::from_buffered_safetensors(tensors, DType::F32, &Device::Cpu)
            .context("model.safetensors")?;

        let (vocabulary, hidden) = (config.vocab_size, config.hidden_size);
        let embedding = embedding(vocabulary, hidden, weights.pp("model.embed_tokens"))?;
        let head = if config.tie_word_embeddings {
            Linear::new(embedding.embeddings().clone(), None)
        } else {
            linear_no_bias(hidden, vocabulary, weights.pp("lm_head"))?
        };
        let layers = (0..config.num_hidden_layers)
            .map(|index| Layer::load(&config, &weights.pp("model.layers").pp(index)))
            .collect::<Result<_>>()?;
        let norm = rms_norm(hidden, config.rms_norm_eps, weights.pp("model.norm"))?;
        Ok(Self { config, digest, embedding, layers, norm, head })
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    /// A hash of the model's files. It goes into the cache identity, so that another model's KV is
    /// never loaded.
    pub(crate) fn digest(&self) -> &str {
        &self.digest
    }

    /// Writes the batch's KV to the cache, and returns the logits after each chunk's last token.
    pub(crate) fn forward(&self, batch: &[Chunk], cache: &PagedCache) -> Result<Vec<Vec<f32>>> {
        let tokens: Vec<_> = batch.iter().flat_map(|chunk| chunk.tokens).copied().collect();
        let (cos, sin) = self.rotations(batch)?;
        let masks = batch.iter().map(causal_mask).collect::<Result<Vec<_>>>()?;
        let by_head = |x: Tensor| x.reshape((tokens.len(), (), self.config.head_dim()));
        let rotate = |x: Tensor| rope_thd(&x.unsqueeze(0)?, &cos, &sin)?.squeeze(0);

        let mut x = self.embedding.forward(&Tensor::new(&*tokens, &Device::Cpu)?)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let normed = layer.attention_norm.forward(&x)?;
            let q = rotate(by_head(layer.q.forward(&normed)?)?)?;
            let k = rotate(by_head(layer.k.forward(&normed)?)?)?;
            let v = by_head(layer.v.forward(&normed)?)?;

            let (mut attended, mut row) = (Vec::new(), 0);
            for (chunk, mask) in batch.iter().zip(&masks) {
                let len = chunk.tokens.len();
                let rows = |x: &Tensor| x.narrow(0, row, len);
                cache.write(index, chunk.table, chunk.start, &rows(&k)?, &rows(&v)?)?;
                let (keys, values) = cache.read(index, chunk.table, chunk.start + len)?;
                attended.push(attend(&rows(&q)?, &keys, &values, mask)?);
                row += len;
            }
            x = (&x + layer.output.forward(&Tensor::cat(&attended, 0)?)?)?;
            x = (&x + layer.mlp(&x)?)?;
        }

        let last_rows = batch.iter().scan(0, |end, chunk| {
            *end += chunk.tokens.len() as u32;
            Some(*end - 1)
        });
        let x = x.index_select(&Tensor::from_iter(last_rows, &Device::Cpu)?, 0)?;
        Ok(self.head.forward(&self.norm.forward(&x)?)?.to_vec2()?)
    }

    /// The cosines and sines of the rotary embedding, `[token][channel pair]`.
    fn rotations(&self, batch: &[Chunk]) -> Result<(Tensor, Tensor)> {
        let pairs = self.config.head_dim() / 2;
        let frequency = |pair| 1.0 / self.config.rope_theta.powf(pair as f32 / pairs as f32);
        let angles = batch
            .iter()
            .flat_map(|chunk| chunk.start..chunk.start + chunk.tokens.len())
            .flat_map(|position| (0..pairs).map(move |pair| position as f32 * frequency(pair)));
        let angles = Tensor::from_iter(angles, &Device::Cpu)?.reshape(((), pairs))?;
        Ok((angles.cos()?, angles.sin()?))
    }
}

/// The causal mask, `[new token][any token]`: minus infinity where the second token comes after the
/// first.
fn causal_mask(chunk: &Chunk) -> Result<Tensor> {
    let end = chunk.start + chunk.tokens.len();
    let row = |query| (0..end).map(move |key| if key > query { f32::NEG_INFINITY } else { 0.0 });
    Ok(Tensor::from_iter((chunk.start..end).flat_map(row), &Device::Cpu)?.reshape(((), end))?)
}

/// Grouped-query attention. The queries of the heads that share a KV head go into one product.
fn attend(q: &Tensor, keys: &Tensor, values: &Tensor, mask: &Tensor) -> Result<Tensor> {
    let ((new, heads, dim), (kv_heads, all, _)) = (q.dims3()?, keys.dims3()?);
    let q = (q / (dim as f64).sqrt())?.transpose(0, 1)?.reshape((kv_heads, (), dim))?;
    let scores = q.matmul(&keys.t()?)?.reshape((heads, new, all))?.broadcast_add(mask)?;
    let attended = softmax_last_dim(&scores)?.reshape((kv_heads, (), all))?.matmul(values)?;
    Ok(attended.reshape((heads, new, dim))?.transpose(0, 1)?.reshape((new, heads * dim))?)
}
