use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A connector's own value in the driver's keeping. It is dropped on the engine's thread, outside
/// any call to its connector, so a panic in its destructor stops here.
#[derive(Debug, Default)]
pub struct Keepsake(Option<Box<dyn Any + Send>>);

impl Keepsake {
    pub(super) fn new(value: impl Any + Send) -> Self {
        Self(Some(Box::new(value)))
    }

    pub(super) fn get<T: Any>(&self) -> Option<&T> {
        self.0.as_ref()?.downcast_ref()
    }

    pub(super) fn take<T: Any>(&mut self) -> Option<T> {
        self.0.take_if(|value| value.is::<T>())?.downcast().ok().map(|value| *value)
    }
}

impl Drop for Keepsake {
    fn drop(&mut self) {
        let value = self.0.take();
        if catch_unwind(AssertUnwindSafe(|| drop(value))).is_err() {
            tracing::error!("a connector panicked while its guard or memo was dropped");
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
