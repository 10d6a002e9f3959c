//! The copy kernel, for short runs between the GPU and pinned memory. A copy engine pays for each run,
//! and the kernel only for each byte.
//!
//! The driver compiles the kernel from PTX when it is loaded, so users need no CUDA toolkit.

#![allow(unsafe_code)]

mod plan;

use std::ffi::CStr;
use std::sync::Arc;

use kvrelay_core::Result;
use kvrelay_core::memory::{Direction, HostBuffer, StridedCopy};
use plan::Tile;

use crate::driver::{Context, Event, Function, Stream};
use crate::lower::{Ends, Level};
use crate::pinned::Arena;

/// From about this length on, a copy engine is as fast as a kernel, and takes nothing from the engine's
/// own kernels. vLLM has measured 28 KiB for its own.
pub(crate) const SHORTEST_ENGINE_RUN: u64 = 32 << 10;

const PTX: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("copy.ptx"), "\0").as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("copy.ptx has a zero byte"),
    };
const THREADS_PER_BLOCK: u32 = 256;
const WARPS_PER_BLOCK: usize = 8;
/// That many keep 192 KiB in flight, which is about twice what PCIe 5.0 needs, and leave most of the GPU
/// to the forward pass.
const MOST_BLOCKS: usize = 12;
/// Fewer neighbouring bytes on the host make poor use of a PCIe packet.
const SHORTEST_HOST_RUN: u64 = 128;
const TABLE_TILES: usize = 1 << 15;

/// Whether `copy` covers the host's memory in pieces that are long enough for PCIe, however short its runs.
pub(crate) fn is_dense_on_host(direction: Direction, copy: &StridedCopy) -> bool {
    let mut ends = Ends::of(direction, copy);
    ends.levels.sort_unstable_by_key(|level| level.host);
    let grown =
        |bytes, level: &Level| if level.host == bytes { bytes * level.count } else { bytes };
    ends.levels.iter().fold(ends.run, grown) >= SHORTEST_HOST_RUN
}

pub(crate) struct Kernel(Function);

impl Kernel {
    pub(crate) fn load(context: &Arc<Context>) -> Result<Self> {
        Function::load(context, PTX, c"kvrelay_copy").map(Self)
    }
}

/// The pinned memory from which the launches of one stream read their tiles.
pub(crate) struct TileTable {
    memory: HostBuffer,
    /// The tiles that launches may still be reading.
    used: usize,
    drained: Event,
}

impl TileTable {
    pub(crate) fn new(context: &Arc<Context>, pinned: &Arc<Arena>) -> Result<Self> {
        let memory = pinned.take((TABLE_TILES * size_of::<Tile>()) as u64)?;
        Ok(Self { memory, used: 0, drained: Event::new(context)? })
    }

    /// Queues `copies` on `stream`, which is the same in every call.
    ///
    /// # Safety
    /// Their runs are the GPU's memory or pinned, and are not in use until the stream has finished them.
    pub(crate) unsafe fn launch<'a>(
        &mut self,
        kernel: &Kernel,
        stream: &Stream,
        direction: Direction,
        copies: impl IntoIterator<Item = &'a StridedCopy>,
    ) -> Result<()> {
        for launch in plan::plan(direction, copies, TABLE_TILES) {
            let tiles = &launch.tiles;
            if self.used + tiles.len() > TABLE_TILES {
                self.drained.record(stream)?;
                self.drained.wait()?;
                self.used = 0;
            }
            let blocks = tiles.len().div_ceil(WARPS_PER_BLOCK).min(MOST_BLOCKS) as u32;
            // SAFETY: the arena aligns its buffers, and no launch reads this part of the table. The
            // parameters are those of `copy.cu`, and the tiles cover our caller's runs and no more.
            unsafe {
                let table = self.memory.as_ptr().cast::<Tile>().add(self.used);
                table.copy_from_nonoverlapping(tiles.as_ptr(), tiles.len());
                self.used += tiles.len();
                let parameters = launch.parameters(table as u64);
                kernel.0.launch(stream, [blocks, THREADS_PER_BLOCK], &parameters)?;
            }
        }
        Ok(())
    }

    /// The stream has finished all its launches.
    pub(crate) fn clear(&mut self) {
        self.used = 0;
    }
}

#[cfg(test)]
mod tests {
    use kvrelay_core::RegionId;

    use super::*;

    #[test]
    fn a_transpose_is_dense_on_the_host_and_a_column_of_it_is_not() {
        let column = StridedCopy::new(RegionId::new(0), 0, 0, 2).repeated(100, 8, 2);
        assert!(!is_dense_on_host(Direction::ToCache, &column));
        assert!(is_dense_on_host(Direction::FromCache, &column));
        assert!(is_dense_on_host(Direction::ToCache, &column.repeated(4, 2, 200)));
    }
}
