//! Describes and classifies the S3 client's errors. The client has no public type for an HTTP
//! status, so this works on their text.

use std::error::Error;

use crate::server::start::is_tls_refusal;

const STATUS: &str = "status code: ";
const LONGEST: usize = 500;

/// The error's text with its root cause. Of the server's response only the error code is kept,
/// because the rest may quote the request and its session token. For the same reason, the client's
/// error is never kept as a source.
pub(super) fn describe(error: &object_store::Error) -> String {
    let text = error.to_string();
    // The text before this only repeats the object's name.
    let text = text.find("Error performing").map_or(&*text, |start| &text[start..]);
    let (said, body) = text.split_once('<').unwrap_or((text, ""));
    let mut message: String = said.trim_end().chars().take(LONGEST).collect();
    let code = body.split_once("Code>").and_then(|(_, rest)| rest.split_once('<'));
    let root = std::iter::successors(error.source(), |cause| (*cause).source()).last();
    match (code, root.map(|root| root.to_string())) {
        (Some((code, _)), _) => message.extend([' '].into_iter().chain(code.chars().take(LONGEST))),
        (None, Some(root)) if !text.contains(&root) => message.extend([": ", &root]),
        _ => {}
    }
    message
}

/// Whether the error is permanent, so that a retry cannot help.
pub(super) fn is_refusal(message: &str) -> bool {
    status(message)
        .is_some_and(|status| (300..500).contains(&status) && ![408, 429].contains(&status))
        || message.contains("redirect without LOCATION")
        || is_tls_refusal(message)
}

/// Whether the server asks for fewer requests. AWS and MinIO say so with 503, and others with 429.
pub(super) fn is_slow_down(message: &str) -> bool {
    match status(message) {
        Some(503) => message.contains("SlowDown"),
        status => status == Some(429),
    }
}

fn status(message: &str) -> Option<u16> {
    message.split_once(STATUS).and_then(|(_, rest)| rest.get(..3)?.parse().ok())
}
