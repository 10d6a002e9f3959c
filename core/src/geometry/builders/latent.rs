//! Layers that keep a compressed state with no heads.

use super::Placement;
use crate::geometry::{Axis, Part};
use crate::{Dtype, Group, Result, ensure};

/// Builds the [`Part`] of a multi-head latent attention (MLA) layer. There is one part, named
/// `latent`, and every tensor-parallel rank has all of it.
#[derive(Clone, Debug)]
pub struct Latent {
    name: String,
    state_bytes: u64,
    tokens_per_state: u32,
}

impl Latent {
    /// A layer that keeps `state_bytes` for each token.
    pub fn new(state_bytes: u32) -> Self {
        Self { name: "latent".to_owned(), state_bytes: state_bytes.into(), tokens_per_state: 1 }
    }

    /// Gives the part another name, for a layer that keeps its state in several tensors and so
    /// needs one `Latent` for each. The engine then pairs only with engines that use the same names
    /// and sizes.
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Declares that the layer compresses every `tokens` tokens into one state. The default is 1.
    #[must_use]
    pub fn tokens_per_state(self, tokens: u32) -> Self {
        Self { tokens_per_state: tokens, ..self }
    }

    /// The layer's one part, at `place`. Fails if a kernel block is not a whole number of states.
    pub fn parts(&self, group: &Group, place: Placement) -> Result<Vec<Part>> {
        let states = self.states_per_page(group)?;
        let part = place
            .paged(&self.name, Dtype::U8, group, states * self.state_bytes, 0)
            .tokens_per_state(self.tokens_per_state);
        Ok(vec![part.axis(Axis::Token, states, self.state_bytes).axis(
            Axis::Channel,
            self.state_bytes,
            1,
        )])
    }

    /// Describes the layer as one [opaque part](Part::opaque), for a backend whose order within a
    /// page is not known. `packing` is a name for that order.
    pub fn opaque_parts(
        &self,
        packing: &str,
        group: &Group,
        place: Placement,
    ) -> Result<Vec<Part>> {
        let page = self.states_per_page(group)? * self.state_bytes;
        let part = place.paged(&self.name, Dtype::U8, group, page, 0);
        Ok(vec![part.axis(Axis::Channel, page, 1).opaque(packing)])
    }

    fn states_per_page(&self, group: &Group) -> Result<u64> {
        let (tokens, each) = (group.kernel_block_size(), self.tokens_per_state);
        ensure!(
            each > 0 && tokens.is_multiple_of(each),
            Config,
            "tokens_per_state {each} does not divide the kernel block size {tokens}"
        );
        Ok(u64::from(tokens / each))
    }
}
