use kvrelay::{GroupId, KernelBlockId, Snapshot};

fn snapshot(block: KernelBlockId) -> Snapshot {
    Snapshot::new(GroupId::new(0), block, 16)
}

fn main() {}
