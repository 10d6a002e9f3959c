//! A simulated accelerator, whose memory the host cannot address.

#![allow(unsafe_code)]

use kvrelay::memory::{Device, DeviceBuffer, DeviceKind, Direction, Host, StridedCopy};
use kvrelay::{Result, ensure};

/// Device addresses are host addresses plus this offset, where Linux maps nothing unasked. Reading
/// one ends the process, as reading a GPU's would, and a system call refuses it.
const DEVICE_OFFSET: usize = 1 << 54;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Accelerator;

/// Translates `address` to the host's. Fails unless it is a device address exactly when `is_far`.
fn on_host(address: usize, on_device: bool) -> Result<usize> {
    ensure!(
        (address >= DEVICE_OFFSET) == on_device,
        Misuse,
        "{address:#x} is not in the {}'s memory",
        if on_device { "device" } else { "host" }
    );
    Ok(address % DEVICE_OFFSET)
}

fn translate(copies: &[StridedCopy], [src, dst]: [bool; 2]) -> Result<Vec<StridedCopy>> {
    let translate = |copy: &StridedCopy| {
        Ok(copy.clone().between(on_host(copy.src(), src)?, on_host(copy.dst(), dst)?))
    };
    copies.iter().map(translate).collect()
}

// SAFETY: it maps what it is asked for, and copies on the caller's thread.
unsafe impl Device for Accelerator {
    fn kind(&self) -> DeviceKind {
        DeviceKind::Other
    }

    fn allocate(&self, bytes: u64) -> Result<DeviceBuffer> {
        let memory = Host.allocate(bytes)?;
        // SAFETY: our copies take the address back to the memory, which the buffer owns.
        Ok(unsafe {
            DeviceBuffer::from_raw(memory.as_ptr() as usize + DEVICE_OFFSET, bytes, memory)
        })
    }

    unsafe fn copy(&self, direction: Direction, copies: &[StridedCopy]) -> Result<()> {
        let to_cache = direction == Direction::ToCache;
        // SAFETY: they are our caller's runs, at the addresses by which the host knows them.
        unsafe { Host.copy(direction, &translate(copies, [!to_cache, to_cache])?) }
    }

    fn can_copy_within(&self) -> bool {
        true
    }

    unsafe fn copy_within(&self, copies: &[StridedCopy]) -> Result<()> {
        // SAFETY: as in `copy`.
        unsafe { Host.copy(Direction::ToCache, &translate(copies, [true, true])?) }
    }

    unsafe fn zero(&self, copies: &[StridedCopy]) -> Result<()> {
        let sourceless: Vec<_> = copies.iter().map(|it| it.clone().between(0, it.dst())).collect();
        // SAFETY: as in `copy`.
        unsafe { Host.zero(&translate(&sourceless, [false, true])?) }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn the_kernel_finds_no_memory_at_its_addresses() {
        unsafe extern "C" {
            fn write(descriptor: i32, bytes: *const u8, count: usize) -> isize;
        }
        let (_reader, writer) = std::io::pipe().unwrap();
        let written = |device: &dyn Device| {
            let memory = device.allocate(8).unwrap();
            // SAFETY: the kernel checks the address.
            unsafe { write(writer.as_raw_fd(), memory.as_ptr(), 8) }
        };
        assert_eq!([written(&Host), written(&Accelerator)], [8, -1]);
    }
}
