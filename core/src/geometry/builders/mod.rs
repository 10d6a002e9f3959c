//! Builders for the parts of the usual layers. Their arithmetic saturates, so an absurd size fails
//! the layout's bounds check instead of overflowing.

mod attention;
mod latent;
mod recurrent;

use std::ops::Range;

pub use attention::{Attention, PageOrder};
pub use latent::Latent;
pub use recurrent::{ConvOrder, Recurrent};

use super::{Axis, Part};
use crate::{Dtype, Group, RegionId, Result, ensure};

fn product<const N: usize>(factors: [u64; N]) -> u64 {
    factors.into_iter().fold(1, u64::saturating_mul)
}

/// The range of a model's `total` heads (or Mamba groups) that tensor-parallel rank `rank` of `tp`
/// has. With more ranks than heads, neighbouring ranks have copies of one head: for 2 heads and 4
/// ranks, ranks 0 and 1 both have `0..1`. Fails unless one of `total` and `tp` divides the other.
pub fn shard_range(total: u32, rank: u32, tp: u32) -> Result<Range<u32>> {
    ensure!(rank < tp, Config, "the rank is {rank}, and tp is {tp}");
    ensure!(
        total > 0 && (total.is_multiple_of(tp) || tp.is_multiple_of(total)),
        Config,
        "{total} heads do not divide over tp {tp}"
    );
    let first = (u64::from(rank) * u64::from(total) / u64::from(tp)) as u32;
    Ok(first..first + (total / tp).max(1))
}

/// Tells a builder such as [`Attention`] where a layer's pages are: in which region, from which
/// offset, and with which strides. A page is one block of one layer. Strides that are not set are
/// those of a contiguous array.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    region: RegionId,
    offset: u64,
    block_stride: Option<u64>,
    kernel_block_stride: Option<u64>,
    head_stride: Option<u64>,
}

impl Placement {
    /// Pages that follow each other without gaps, from the start of `region`.
    pub fn new(region: RegionId) -> Self {
        Self { region, offset: 0, block_stride: None, kernel_block_stride: None, head_stride: None }
    }

    /// Block 0 starts `bytes` into the region.
    #[must_use]
    pub fn offset(self, bytes: u64) -> Self {
        Self { offset: bytes, ..self }
    }

    /// Consecutive logical blocks start `bytes` apart. Set it if pages are padded, or if each block
    /// holds the pages of several layers.
    #[must_use]
    pub fn block_stride(self, bytes: u64) -> Self {
        Self { block_stride: Some(bytes), ..self }
    }

    /// The kernel blocks of one logical block are `bytes` apart.
    #[must_use]
    pub fn kernel_block_stride(self, bytes: u64) -> Self {
        Self { kernel_block_stride: Some(bytes), ..self }
    }

    /// Consecutive heads start `bytes` apart. Set it for a layout whose heads are outside the page,
    /// such as vLLM's `LHBNC` and `BHLNC`.
    #[must_use]
    pub fn head_stride(self, bytes: u64) -> Self {
        Self { head_stride: Some(bytes), ..self }
    }

    /// Starts a part that begins `inset` bytes into each kernel page of `kernel_page` bytes. Its
    /// token axis so far steps only over the kernel blocks, and the caller adds the axes within a
    /// page.
    fn paged(&self, name: &str, dtype: Dtype, group: &Group, kernel_page: u64, inset: u64) -> Part {
        let (kernels, stride) =
            (u64::from(group.kernel_blocks()), self.kernel_block_stride.unwrap_or(kernel_page));
        let block_stride = self.block_stride.unwrap_or(product([kernels, stride]));
        Part::new(name, dtype, self.region, self.offset.saturating_add(inset), block_stride).axis(
            Axis::Token,
            kernels,
            stride,
        )
    }
}
