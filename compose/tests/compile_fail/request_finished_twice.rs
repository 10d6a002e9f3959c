use kvrelay::{Ending, Request, Scheduler};

fn finish(scheduler: &mut Scheduler, request: Request) {
    let _ = scheduler.request_finished(request, Ending::Completed, &(), &[]);
    let _ = scheduler.request_finished(request, Ending::Aborted, &(), &[]);
}

fn main() {}
