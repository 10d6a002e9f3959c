use kvrelay::{Result, error};
use parking_lot::Mutex;
use pyo3::{PyResult, Python};

use crate::raise;

/// A driver that Python owns. It is used, and shut down, with the GIL released.
pub(crate) struct Slot<T>(Mutex<Option<T>>);

impl<T: Send> Slot<T> {
    pub(crate) fn fill(py: Python<'_>, start: impl FnOnce() -> Result<T> + Send) -> PyResult<Self> {
        crate::start_logging();
        Ok(Self(Mutex::new(Some(py.detach(start).map_err(raise)?))))
    }

    pub(crate) fn with<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut T) -> Result<R> + Send,
    ) -> PyResult<R> {
        py.detach(|| work(self.0.lock().as_mut().ok_or_else(shut_down)?)).map_err(raise)
    }

    /// For reading a field. Taking the GIL back can cost a switch interval, 5 ms by default.
    pub(crate) fn peek<R>(&self, read: impl FnOnce(&mut T) -> R) -> PyResult<R> {
        self.0.lock().as_mut().map(read).ok_or_else(|| raise(shut_down()))
    }

    pub(crate) fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.0.lock().take()));
    }
}

fn shut_down() -> kvrelay::Error {
    error!(Misuse, "the connector has been shut down")
}
