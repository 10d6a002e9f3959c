//! A program that uses the names of an earlier release still compiles, and means the same types.
#![allow(deprecated)]

use std::any::TypeId;

use kvrelay::Ending::{Aborted, Completed};
use kvrelay::{connector, events};

fn same<A: 'static, B: 'static>() -> bool {
    TypeId::of::<A>() == TypeId::of::<B>()
}

#[test]
fn each_former_name_is_the_renamed_type() {
    let _: [kvrelay::FinishReason; 2] = [Aborted, Completed];
    let kvrelay::Farewell { pins, .. } = kvrelay::Farewell::default();
    assert!(pins.is_empty());
    assert!(same::<kvrelay::Farewell, kvrelay::FinishedRequest>());
    assert!(same::<kvrelay::Finished, kvrelay::FinishedTransfers>());
    assert!(same::<connector::Finish<'static>, connector::FinishInfo<'static>>());
    assert!(same::<connector::Parting, connector::FinishActions>());
    assert!(same::<events::Announcer, events::EventEmitter>());
    assert!(same::<events::Description, events::PendingAnnouncement>());
}
