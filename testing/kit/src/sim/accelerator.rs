//! A simulated accelerator, whose memory the host cannot address.

#![allow(unsafe_code)]

use kvrelay::memory::{Device, DeviceBuffer, DeviceKind, Direction, Host, StridedCopy};
use kvrelay::{Result, ensure};

/// Its addresses lie so far above the host memory behind them, where Linux maps nothing unasked.
/// Reading one ends the process, as with a GPU's, and a system call refuses it.
const FAR: usize = 1 << 54;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Accelerator;

/// The host's address for one that should be the device's, or should not.
fn on_host(address: usize, is_far: bool) -> Result<usize> {
    ensure!(
        (address >= FAR) == is_far,
        Misuse,
        "{address:#x} is not in the {}'s memory",
        if is_far { "device" } else { "host" }
    );
    Ok(address % FAR)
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
        Ok(unsafe { DeviceBuffer::from_raw(memory.as_ptr() as usize + FAR, bytes, memory) })
    }

    unsafe fn copy(&self, direction: Direction, copies: &[StridedCopy]) -> Result<()> {
        let to_cache = direction == Direction::ToCache;
        // SAFETY: they are our caller's runs, at the addresses by which the host knows them.
        unsafe { Host.copy(direction, &translate(copies, [!to_cache, to_cache])?) }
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
