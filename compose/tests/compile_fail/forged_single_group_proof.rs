use kvrelay::connector::{SingleGroup, SingleGroupConnector};

fn adapt(dense_only: impl SingleGroupConnector + 'static) -> SingleGroup {
    SingleGroup::new(dense_only, kvrelay::SingleGroupProof(()))
}

fn main() {}
