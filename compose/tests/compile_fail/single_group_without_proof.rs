use kvrelay::MultiConnector;
use kvrelay::connector::SingleGroupConnector;

fn stack(dense_only: impl SingleGroupConnector + 'static) -> MultiConnector {
    MultiConnector::default().with(dense_only)
}

fn main() {}
