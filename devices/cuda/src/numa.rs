//! Places pinned memory on the GPU's NUMA node. From another node, each copy would also cross the link
//! between the processors.
//!
//! Linux gives a thread new pages from the node that it runs on. Moving the thread needs no privilege,
//! whereas Docker forbids setting a memory policy, and an operator's `numactl` stays in force.

use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Runs `allocate` on one of the cores of `node`, if this thread is allowed any of them.
pub(crate) fn on_node<T>(node: Option<u32>, allocate: impl FnOnce() -> T) -> T {
    let folder = node.map(|node| format!("/sys/devices/system/node/node{node}"));
    on_cores_in(folder.as_deref().map(Path::new), allocate)
}

/// `folder` has an entry such as `cpu3` for each of the node's cores.
fn on_cores_in<T>(folder: Option<&Path>, allocate: impl FnOnce() -> T) -> T {
    let Some((folder, allowed)) = folder.zip(sched_getaffinity(None).ok()) else {
        return allocate();
    };
    let mut near = CpuSet::new();
    (0..CpuSet::MAX_CPU)
        .filter(|core| allowed.is_set(*core) && folder.join(format!("cpu{core}")).exists())
        .for_each(|core| near.set(core));
    let _an_empty_set_is_refused = sched_setaffinity(None, &near);
    let allocated = allocate();
    let _was_allowed_before = sched_setaffinity(None, &allowed);
    allocated
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_thread_moves_to_the_nodes_cores_and_back_unless_it_may_use_none_of_them() {
        let cores = || {
            let set = sched_getaffinity(None).unwrap();
            Vec::from_iter((0..CpuSet::MAX_CPU).filter(|core| set.is_set(*core)))
        };
        let (folder, before) = (tempfile::tempdir().unwrap(), cores());
        assert_eq!(on_cores_in(Some(folder.path()), cores), before);

        let last = before[before.len() - 1];
        for core in [last, last + 1] {
            std::fs::create_dir(folder.path().join(format!("cpu{core}"))).unwrap();
        }
        assert_eq!(on_cores_in(Some(folder.path()), cores), [last]);
        assert_eq!(cores(), before);
    }
}
