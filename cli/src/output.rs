//! Results on the standard output, and progress beside it.

use std::io::{ErrorKind, Write};

use indicatif::{ProgressBar, ProgressStyle};
use kvrelay::{Result, error};
use serde::Serialize;

pub(crate) fn progress_bar(len: u64, of_what: &str, hidden: bool) -> ProgressBar {
    let template = format!("{{wide_bar}} {{human_pos}}/{{human_len}} {of_what}, {{eta}} left");
    let style =
        ProgressStyle::with_template(&template).unwrap_or_else(|_| ProgressStyle::default_bar());
    if hidden { ProgressBar::hidden() } else { ProgressBar::new(len).with_style(style) }
}

pub(crate) fn show<T: Serialize>(
    output: impl Write,
    value: &T,
    json: bool,
    as_text: fn(&T) -> String,
) -> Result<()> {
    if json { write_json(output, value) } else { write_out(output, &as_text(value)) }
}

pub(crate) fn write_json(output: impl Write, value: &impl Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value)
        .map_err(|cause| error!(Unavailable, "cannot write the result").with_source(cause))?;
    write_out(output, &text)
}

pub(crate) fn write_out(mut output: impl Write, text: &str) -> Result<()> {
    match writeln!(output, "{text}") {
        // A reader such as `head` has seen enough.
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => {
            Err(error!(Unavailable, "cannot write the result").with_source(cause))
        }
        _ => Ok(()),
    }
}
