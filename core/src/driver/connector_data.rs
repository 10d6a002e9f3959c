use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// A value of a connector's own type that the scheduler holds: an offer's guard or a task's memo.
///
/// The scheduler drops the value on the engine's thread, outside any call to the connector, so a
/// panic in its destructor is caught here.
#[derive(Debug, Default)]
pub struct ConnectorData(Option<Box<dyn Any + Send>>);

impl ConnectorData {
    pub(crate) fn new(value: impl Any + Send) -> Self {
        Self(Some(Box::new(value)))
    }

    pub(crate) fn get<T: Any>(&self) -> Option<&T> {
        self.0.as_ref()?.downcast_ref()
    }

    pub(crate) fn take<T: Any>(&mut self) -> Option<T> {
        self.0.take_if(|value| value.is::<T>())?.downcast().ok().map(|value| *value)
    }
}

impl Drop for ConnectorData {
    fn drop(&mut self) {
        let value = self.0.take();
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
        struct PanicsOnDrop;
        impl Drop for PanicsOnDrop {
            fn drop(&mut self) {
                panic!("in drop");
            }
        }
        assert!(catch_unwind(|| drop(ConnectorData::new(PanicsOnDrop))).is_ok());
    }
}
