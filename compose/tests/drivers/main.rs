//! The two drivers, with scripted connectors whose jobs each test ends by hand.

mod complete_loads;
mod config;
mod containment;
mod engine_loads;
mod fences;
mod forwarding;
mod handoff;
mod hits;
mod lifecycle;
mod limits;
mod load_failures;
mod loads;
mod metrics;
mod mistral_rs;
mod observability;
mod phases;
mod quarantine;
mod relay;
mod replica;
mod retention;
mod rig;
mod saves;
mod script;
mod single_group;
mod tier_room;
