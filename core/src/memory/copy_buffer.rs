use super::HostBuffer;
use crate::{Result, error};

const HUGE_PAGE_BYTES: u64 = 2 << 20;

/// A host buffer for a job to copy to or from. It is pinned (page-locked) if the device offers that.
/// [`Pools::copy_buffer`](super::Pools::copy_buffer) makes one.
#[derive(Debug)]
pub struct CopyBuffer(Backing);

/// `Mapped` is boxed to keep this as small as a boxed slice, since a tier has one for each chunk.
#[derive(Debug)]
enum Backing {
    Heap(Box<[u8]>),
    Mapped(Box<HostBuffer>),
}

impl CopyBuffer {
    pub(super) fn pinned(buffer: HostBuffer) -> Self {
        Self(Backing::Mapped(Box::new(buffer)))
    }

    pub(super) fn pageable(bytes: u64) -> Result<Self> {
        if bytes >= HUGE_PAGE_BYTES {
            return Ok(Self(Backing::Mapped(Box::new(HostBuffer::new(bytes)?))));
        }
        // `vec!` would abort the engine when memory runs out.
        let (mut buffer, len) = (Vec::new(), usize::try_from(bytes).unwrap_or(usize::MAX));
        buffer
            .try_reserve_exact(len)
            .map_err(|cause| error!(Unavailable, "cannot allocate {bytes} bytes: {cause}"))?;
        buffer.resize(len, 0);
        Ok(Self(Backing::Heap(buffer.into_boxed_slice())))
    }
}

impl std::ops::Deref for CopyBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Backing::Heap(bytes) => bytes,
            Backing::Mapped(buffer) => HostBuffer::as_ref(buffer),
        }
    }
}

impl std::ops::DerefMut for CopyBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Backing::Heap(bytes) => bytes,
            Backing::Mapped(buffer) => buffer.bytes_mut(),
        }
    }
}

impl AsRef<[u8]> for CopyBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for CopyBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}
