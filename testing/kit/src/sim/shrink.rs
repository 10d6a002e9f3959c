//! Makes a failing list of events as short as it can be made.

use std::time::{Duration, Instant};

use super::{Event, FailedRun, Totals, Trial, Violation, supervise};

/// Shrinking a hang runs into the timeout again and again, so the timeout is shorter.
const PATIENCE_WHILE_SHRINKING: Duration = Duration::from_millis(300);

impl Trial {
    pub(crate) fn run(&self, events: &[Event]) -> Result<Totals, FailedRun> {
        let events = events.to_vec();
        supervise(self.clone(), move |simulator| simulator.play(&events))
    }

    /// Drops ever smaller runs of events for as long as the same symptom stays. A connector's own
    /// threads can make a failure come and go, and the list is then left longer.
    pub(crate) fn shrink(&self, events: &[Event], found: FailedRun) -> (Vec<Event>, Violation) {
        let whole = &events[..events.len().min(found.event + 1)];
        let hasty = Self { patience: self.patience.min(PATIENCE_WHILE_SHRINKING), ..self.clone() };
        let fails = |trial: &Self, events: &[Event]| {
            trial
                .run(events)
                .err()
                .filter(|again| again.violation.symptom == found.violation.symptom)
        };
        let (started, mut shortest, mut span) =
            (Instant::now(), whole.to_vec(), whole.len().div_ceil(2));
        while span > 0 {
            let (before, mut start) = (shortest.len(), 0);
            while start < shortest.len() && started.elapsed() < self.patience {
                let mut shorter = shortest.clone();
                shorter.drain(start..shorter.len().min(start + span));
                match fails(&hasty, &shorter) {
                    Some(again) => {
                        shorter.truncate(again.event + 1);
                        shortest = shorter;
                    }
                    None => start += span,
                }
            }
            span = if span == 1 && shortest.len() < before {
                1
            } else {
                span.min(shortest.len() + 1) / 2
            };
        }
        match (shortest.len() < whole.len()).then(|| fails(self, &shortest)).flatten() {
            Some(again) => (shortest, again.violation),
            None => (whole.to_vec(), found.violation),
        }
    }
}
