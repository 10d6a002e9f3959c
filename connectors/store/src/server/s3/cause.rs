//! Puts the client's errors in words. It has no public type for a status, so text is all there is.

use std::error::Error;

use crate::server::start::is_tls_refusal;

const STATUS: &str = "status code: ";
const LONGEST: usize = 500;

/// The error and its root. Of a server's answer only the code is kept: the rest may quote the
/// request, with its session token.
pub(super) fn describe(error: &object_store::Error) -> String {
    let text = error.to_string();
    // What comes before says again which object it is.
    let text = text.find("Error performing").map_or(&*text, |start| &text[start..]);
    let (said, body) = text.split_once('<').unwrap_or((text, ""));
    let mut words: String = said.trim_end().chars().take(LONGEST).collect();
    let code = body.split_once("Code>").and_then(|(_, rest)| rest.split_once('<'));
    let root = std::iter::successors(error.source(), |cause| (*cause).source()).last();
    match (code, root.map(|root| root.to_string())) {
        (Some((code, _)), _) => words.extend([' '].into_iter().chain(code.chars().take(LONGEST))),
        (None, Some(root)) if !text.contains(&root) => words.extend([": ", &root]),
        _ => {}
    }
    words
}

/// Whether trying again later is of no use.
pub(super) fn is_refusal(words: &str) -> bool {
    let status = words.split_once(STATUS).and_then(|(_, rest)| rest.get(..3)?.parse::<u16>().ok());
    status.is_some_and(|status| (300..500).contains(&status) && ![408, 429].contains(&status))
        || words.contains("redirect without LOCATION")
        || is_tls_refusal(words)
}
