use kvrelay::connector::*;
use kvrelay::geometry::CacheLayout;
use kvrelay::{CacheIdentity, Payload, Result};

struct Forgetful;

impl SchedulerConnector for Forgetful {
    fn attach(&mut self, _: &CacheLayout, _: &[Payload]) -> Result<()> {
        Ok(())
    }
    fn add_request(&mut self, _: &RequestView) -> Intent {
        Intent::default()
    }
    fn lookup(&mut self, _: &RequestView) -> Lookup {
        Lookup::miss()
    }
    fn start_load(&mut self, _: &RequestView, _: &Load<'_>) -> Result<Task> {
        Ok(Task::default())
    }
    fn computed(&mut self, _: &RequestView, _: &Progress<'_>) -> Vec<Save> {
        Vec::new()
    }
    fn job_ended(&mut self, _: Outcome) {}
    fn reset(&mut self, _: &CacheIdentity) {}
}

fn main() {}
