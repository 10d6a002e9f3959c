use kvrelay::{GroupId, RemoteBlockId, Snapshot};

fn snapshot(block: RemoteBlockId) -> Snapshot {
    Snapshot::new(GroupId::new(0), block, 16)
}

fn main() {}
