//! Keeps agents from closing while the process exits.
//!
//! An agent closes on an I/O thread, a moment after the engine has dropped its worker. If `main`
//! has returned by then, the C runtime is destroying the globals of NIXL and UCX, and closing the
//! agent crashes the process. So an exit handler waits for the agents first.

#![allow(unsafe_code)]

use std::sync::Once;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// How long an exit waits for open agents to start closing. An agent never does if the engine has
/// kept its worker, or if a read from a frozen peer is still under way.
const WAIT_FOR_OPEN: Duration = Duration::from_secs(2);
/// How long an exit then waits for the agents that are closing.
const WAIT_FOR_CLOSING: Duration = Duration::from_secs(30);

struct Agents {
    /// Includes those that are closing.
    open: usize,
    closing: usize,
    may_close: bool,
}

static AGENTS: Mutex<Agents> = Mutex::new(Agents { open: 0, closing: 0, may_close: true });
static CLOSED: Condvar = Condvar::new();

/// Counts one agent as open until this value is dropped, which must be after the agent.
pub(crate) struct ExitGuard {
    is_closing: bool,
}

impl ExitGuard {
    /// Call this after the agent has started. Exit handlers run in reverse order, so ours then runs
    /// before the destructors that NIXL and its plugins have registered.
    pub(crate) fn new() -> Self {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| at_exit(wait_for_agents));
        AGENTS.lock().open += 1;
        Self { is_closing: false }
    }

    /// Returns false if the exit has gone too far, and the agent must be leaked.
    pub(crate) fn start_closing(&mut self) -> bool {
        let mut agents = AGENTS.lock();
        self.is_closing = agents.may_close;
        agents.closing += usize::from(self.is_closing);
        self.is_closing
    }
}

impl Drop for ExitGuard {
    fn drop(&mut self) {
        let mut agents = AGENTS.lock();
        agents.open -= 1;
        agents.closing -= usize::from(self.is_closing);
        CLOSED.notify_all();
    }
}

fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler takes no argument and cannot unwind. If this library is unloaded first,
    // the C runtime calls the handler then.
    unsafe { libc::atexit(handler) };
}

extern "C" fn wait_for_agents() {
    // A forked child may have inherited the lock from a thread that it does not have.
    let Some(mut agents) = AGENTS.try_lock_for(WAIT_FOR_OPEN) else { return };
    CLOSED.wait_while_for(&mut agents, |agents| agents.open > 0, WAIT_FOR_OPEN);
    agents.may_close = false;
    CLOSED.wait_while_for(&mut agents, |agents| agents.closing > 0, WAIT_FOR_CLOSING);
}

#[cfg(test)]
mod tests {
    use std::process::{Command, exit};
    use std::sync::{Arc, Barrier};

    use serde_json::json;

    use super::*;
    use crate::local_agent::LocalAgent;
    use crate::tests::inspected;

    /// Runs `body` and then `exit` in a process of its own, and returns what that process printed.
    /// `last` runs after all of NIXL's destructors.
    fn exiting_after(test: &str, body: fn(), last: extern "C" fn()) -> String {
        const IN_CHILD: &str = "KVRELAY_TEST_EXITS";
        if std::env::var_os(IN_CHILD).is_some() {
            at_exit(last);
            body();
            exit(0);
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args([&format!("exit::tests::{test}"), "--exact", "--nocapture"]).env(IN_CHILD, "1");
        // glibc then overwrites freed memory, so that using NIXL's destroyed globals crashes.
        child.env("GLIBC_TUNABLES", "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0");
        let output = child.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn an_exit_waits_for_a_thread_that_closes_an_agent() {
        static EXIT_HAS_BEGUN: Barrier = Barrier::new(2);
        extern "C" fn release_the_thread() {
            EXIT_HAS_BEGUN.wait();
        }
        extern "C" fn report() {
            println!("agents left: {}", AGENTS.lock().open);
        }
        let close_at_exit = || {
            let agent = inspected(json!({})).1;
            at_exit(release_the_thread);
            std::thread::spawn(move || {
                EXIT_HAS_BEGUN.wait();
                drop(agent);
            });
        };
        let printed =
            exiting_after("an_exit_waits_for_a_thread_that_closes_an_agent", close_at_exit, report);
        assert!(printed.contains("agents left: 0"), "{printed}");
    }

    #[test]
    fn an_agent_that_outlives_nixls_globals_is_leaked() {
        static KEPT: Mutex<Option<Arc<LocalAgent>>> = Mutex::new(None);
        extern "C" fn drop_the_agent() {
            drop(KEPT.lock().take());
            println!("the agent was dropped");
        }
        let keep_an_agent = || *KEPT.lock() = Some(inspected(json!({})).1);
        let printed = exiting_after(
            "an_agent_that_outlives_nixls_globals_is_leaked",
            keep_an_agent,
            drop_the_agent,
        );
        assert!(printed.contains("the agent was dropped"), "{printed}");
    }
}
