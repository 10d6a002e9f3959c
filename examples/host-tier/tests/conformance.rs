//! The tier under the conformance kit.

use kvrelay_example_host_tier::HostTier;
use kvrelay_testing::{Kit, conformance};

conformance!(Kit::connector(HostTier { budget: 20_000_000 }).quick());
