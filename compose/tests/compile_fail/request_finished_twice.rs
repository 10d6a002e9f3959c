use kvrelay::{FinishReason, Request, Scheduler};

fn finish(scheduler: &mut Scheduler, request: Request) {
    let _ = scheduler.request_finished(request, FinishReason::Completed, &(), &[]);
    let _ = scheduler.request_finished(request, FinishReason::Aborted, &(), &[]);
}

fn main() {}
