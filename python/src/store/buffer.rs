//! Memory that a Python backend reads an object from, or reads a store's bytes into.

#![allow(unsafe_code)]

use pyo3::prelude::*;

/// Bytes that stay at one address. `kvrelay/_store_calls.py` makes a `memoryview` of them which keeps this
/// object alive, since Python 3.10's stable ABI has no buffer protocol.
#[pyclass(frozen, module = "kvrelay._native")]
pub(crate) struct Buffer {
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    size: usize,
    _owner: Vec<u8>,
}

impl Buffer {
    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the owner keeps the bytes, and a backend writes them only during its `get_into`.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.size) }
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(mut bytes: Vec<u8>) -> Self {
        Self { address: bytes.as_mut_ptr() as usize, size: bytes.len(), _owner: bytes }
    }
}

#[pymethods]
impl Buffer {
    #[new]
    fn new(size: usize) -> Self {
        vec![0; size].into()
    }
}
