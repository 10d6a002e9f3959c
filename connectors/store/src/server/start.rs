//! Tells, at start-up, a server that refuses us from one that is down.

use std::time::Duration;

use kvrelay_core::{ErrorKind, Result, error};

/// The longest that a silent server delays start-up.
const PATIENCE: Duration = Duration::from_secs(5);

/// Runs `greeting`, and fails only if that does with [`ErrorKind::Config`].
///
/// It gets a thread and a runtime of its own, since the caller may be inside a runtime or outside.
/// So nothing that it connects may be kept.
pub(super) fn check(greeting: impl Future<Output = Result<()>> + Send) -> Result<()> {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(async { tokio::time::timeout(PATIENCE, greeting).await });
        // A plain drop would wait for a name lookup that hangs.
        runtime.shutdown_background();
        std::io::Result::Ok(outcome)
    };
    let outcome = std::thread::scope(|threads| {
        let thread = std::thread::Builder::new().spawn_scoped(threads, run)?;
        thread.join().unwrap_or_else(|_| Err(std::io::Error::other("its client panicked")))
    });
    let outcome = outcome.map_err(|cause| error!(Unavailable, "cannot try the store: {cause}"))?;
    match outcome.unwrap_or_else(|_| Err(error!(TimedOut, "no answer within {PATIENCE:?}"))) {
        Err(error) if error.kind() != ErrorKind::Config => {
            tracing::warn!(%error, "the store is down, and lookups miss until it is back");
            Ok(())
        }
        outcome => outcome,
    }
}

/// Both clients take rustls's process-wide provider, and panic if there is none.
pub(super) fn provide_cryptography() {
    // If the host has chosen one, that stays. That is the way to the post-quantum key exchange for
    // whose lack rustls deprecates this one.
    #[allow(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// Whether an error's text is rustls's, for a peer that is there but will never agree. The clients
/// pass on no more than the text.
pub(super) fn is_tls_refusal(cause: &str) -> bool {
    let refusals = [
        "invalid peer certificate",
        "received corrupt message",
        "received fatal alert: BadCertificate",
        "received fatal alert: Certificate",
        "received fatal alert: UnknownCA",
    ];
    refusals.iter().any(|refusal| cause.contains(refusal))
}
