//! Checks a server at start-up. A server that refuses us stops the engine, and one that is down
//! does not.

use std::time::Duration;

use kvrelay_core::{ErrorKind, Result, error};

/// The longest that a silent server delays start-up.
const START_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs `probe`, and returns its error only if the kind is [`ErrorKind::Config`].
///
/// The probe gets a thread and a runtime of its own, because the caller may or may not be inside a
/// runtime. Connections that it opens end with that runtime, so they must not be kept.
pub(super) fn check(probe: impl Future<Output = Result<()>> + Send) -> Result<()> {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(async { tokio::time::timeout(START_TIMEOUT, probe).await });
        // A plain drop would wait for a name lookup that hangs.
        runtime.shutdown_background();
        std::io::Result::Ok(outcome)
    };
    let outcome = std::thread::scope(|threads| {
        let thread = std::thread::Builder::new().spawn_scoped(threads, run)?;
        thread.join().unwrap_or_else(|_| Err(std::io::Error::other("its client panicked")))
    });
    let outcome =
        outcome.map_err(|cause| error!(Unavailable, "cannot try the store").with_source(cause))?;
    match outcome.unwrap_or_else(|_| Err(error!(TimedOut, "no answer within {START_TIMEOUT:?}"))) {
        Err(error) if error.kind() != ErrorKind::Config => {
            tracing::warn!(%error, "the store is down, and lookups miss until it is back");
            Ok(())
        }
        outcome => outcome,
    }
}

/// Installs a process-wide rustls provider. The S3 and Valkey clients both panic if there is none.
pub(super) fn install_tls_provider() {
    // A provider that the host has installed stays. rustls deprecates `ring` for having no
    // post-quantum key exchange, so a host that wants one installs its own provider first.
    #[allow(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// Whether an error is a TLS failure that a retry cannot fix, such as an untrusted certificate. The
/// client libraries pass on only the text of rustls's errors.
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
