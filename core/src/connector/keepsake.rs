use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::Payload;

/// A connector's own value in the driver's keeping. It is dropped on the engine's thread, outside
/// any call to its connector, so a panic in its destructor stops here.
#[derive(Debug, Default)]
pub struct Keepsake {
    value: Option<Box<dyn Any + Send>>,
    /// What the ranks have added to a task's memo.
    pub notes: Vec<Payload>,
}

impl Keepsake {
    pub(super) fn new(value: impl Any + Send) -> Self {
        Self { value: Some(Box::new(value)), notes: Vec::new() }
    }

    pub(super) fn get<T: Any>(&self) -> Option<&T> {
        self.value.as_ref()?.downcast_ref()
    }

    pub(super) fn take<T: Any>(&mut self) -> Option<T> {
        self.value.take_if(|value| value.is::<T>())?.downcast().ok().map(|value| *value)
    }
}

impl Drop for Keepsake {
    fn drop(&mut self) {
        let value = self.value.take();
        if catch_unwind(AssertUnwindSafe(|| drop(value))).is_err() {
            crate::error_limited!("a connector panicked while its guard or memo was dropped");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_the_destructor_does_not_reach_the_engine() {
        struct Fuse;
        impl Drop for Fuse {
            fn drop(&mut self) {
                panic!("blown");
            }
        }
        assert!(catch_unwind(|| drop(Keepsake::new(Fuse))).is_ok());
    }
}
