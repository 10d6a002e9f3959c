//! The checking connector, around an engine that is right and one that is sloppy on demand.

mod flaws;
mod layout;
mod memory;
mod reference;
mod sloppy;
