use std::cmp::Reverse;

use smallvec::SmallVec;

/// One level of a strided copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Loop {
    /// The number of repeats.
    pub count: u64,
    /// Bytes between two repeats in the source.
    pub src_stride: u64,
    /// Bytes between two repeats in the destination.
    pub dst_stride: u64,
}

/// A run of bytes, repeated by nested loops.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Nest {
    pub(crate) run: u64,
    /// Outermost first.
    pub(crate) loops: SmallVec<[Loop; 4]>,
}

impl Nest {
    pub(crate) fn run(bytes: u64) -> Self {
        Self { run: bytes, loops: SmallVec::new() }
    }

    /// This nest inside more loops, with runs as long and loops as few as they can be.
    pub(crate) fn repeated(&self, more: impl IntoIterator<Item = Loop>) -> Self {
        let mut all: SmallVec<[Loop; 8]> =
            self.loops.iter().copied().chain(more).filter(|level| level.count > 1).collect();
        all.sort_unstable_by_key(|level| level.dst_stride);
        let mut nest = Self::run(self.run);
        for level in all {
            match nest.loops.last_mut() {
                None if level.src_stride == nest.run && level.dst_stride == nest.run => {
                    nest.run *= level.count
                }
                Some(inner)
                    if level.src_stride == inner.src_stride * inner.count
                        && level.dst_stride == inner.dst_stride * inner.count =>
                {
                    inner.count *= level.count;
                }
                _ => nest.loops.push(level),
            }
        }
        // Memory is faster at sequential writes with strided reads than the other way round.
        nest.loops.sort_unstable_by_key(|level| Reverse(level.dst_stride));
        nest
    }

    pub(crate) fn runs(&self) -> u64 {
        self.loops.iter().map(|level| level.count).product()
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.runs() * self.run
    }

    /// Bytes from the start of the first run to the end of the last, in the source and the destination.
    pub(crate) fn spans(&self) -> (u64, u64) {
        self.loops.iter().fold((self.run, self.run), |(src, dst), level| {
            (src + (level.count - 1) * level.src_stride, dst + (level.count - 1) * level.dst_stride)
        })
    }

    /// Calls `visit` with the two offsets of each run.
    pub(crate) fn for_each_run(&self, src: u64, dst: u64, visit: &mut impl FnMut(u64, u64)) {
        fn walk(loops: &[Loop], src: u64, dst: u64, visit: &mut impl FnMut(u64, u64)) {
            match loops {
                [] => visit(src, dst),
                [last] => {
                    for index in 0..last.count {
                        visit(src + index * last.src_stride, dst + index * last.dst_stride);
                    }
                }
                [outer, inner @ ..] => {
                    for index in 0..outer.count {
                        walk(
                            inner,
                            src + index * outer.src_stride,
                            dst + index * outer.dst_stride,
                            visit,
                        );
                    }
                }
            }
        }
        walk(&self.loops, src, dst, visit);
    }
}
