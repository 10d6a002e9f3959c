//! The prefiller's side: leases on the scheduler, and their blocks on each rank.

mod desk;
mod exports;
mod leases;

pub(crate) use desk::Desk;
pub(crate) use exports::Exports;
pub(crate) use leases::Call;
