//! The backend under the conformance kit.

use kvrelay_example_plugin as _;
use kvrelay_testing::{Kit, conformance};

conformance!(Kit::store(|| kvrelay_store::open("memory://conformance")).quick());
