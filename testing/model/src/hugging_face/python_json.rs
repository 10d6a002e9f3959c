//! JSON as Python's `json` module writes and reads it.

use kvrelay::{Result, ensure};
use kvrelay_core::driver::syntax_error;
use serde_json::Value;

/// Room for quantised checkpoints, which list every module. Parsed, a file is many times larger.
const MAX_BYTES: usize = 16 << 20;

/// Unlike `Json::parse` it keeps nulls, which differ from absent keys here, and lets the last of a
/// repeated key win.
pub(super) fn parse(text: &str) -> Result<Value> {
    ensure!(text.len() <= MAX_BYTES, Config, "a config.json has at most {MAX_BYTES} bytes");
    let text = quote_non_finite(text.trim_start_matches('\u{feff}'));
    serde_json::from_str(&text).map_err(|cause| syntax_error(&text, &cause))
}

/// Puts quotes around `NaN` and `Infinity`, which Python writes and JSON forbids. As strings they
/// are harmless in a key that nothing reads, and an error in a size. As nulls they would be taken
/// for a default.
fn quote_non_finite(text: &str) -> String {
    let mut quoted = String::with_capacity(text.len());
    let (mut in_string, mut escaped) = (false, false);
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        let mut words = ["Infinity", "-Infinity", "NaN"].into_iter();
        if let Some(word) = words.find(|word| !in_string && rest.starts_with(word)) {
            quoted.extend(["\"", word, "\""]);
            rest = &rest[word.len()..];
        } else {
            in_string ^= next == '"' && !escaped;
            escaped = next == '\\' && !escaped;
            quoted.push(next);
            rest = &rest[next.len_utf8()..];
        }
    }
    quoted
}

#[cfg(test)]
mod tests {
    use pretty_assertions::assert_eq;
    use serde_json::json;

    use super::*;

    #[test]
    fn non_finite_numbers_become_strings_and_strings_stay_as_they_are() {
        let text = r#"["é \" NaN", "\\", Infinity, -Infinity, NaN, -1]"#;
        let expected = json!(["é \" NaN", "\\", "Infinity", "-Infinity", "NaN", -1]);
        assert_eq!(parse(text).unwrap(), expected);
    }

    #[test]
    fn a_mark_is_skipped_a_null_is_kept_and_the_last_key_wins() {
        assert_eq!(parse("\u{feff}{\"a\": 1,\r\n\"a\": null}").unwrap(), json!({"a": null}));
    }

    #[test]
    fn deep_and_oversized_files_are_refused() {
        let refusal = |text: String| parse(&text).unwrap_err().to_string();
        assert_eq!(
            refusal("[".repeat(100_000)),
            "the JSON is nested too deeply at line 1 column 128"
        );
        assert_eq!(refusal(" ".repeat(MAX_BYTES + 1)), "a config.json has at most 16777216 bytes");
    }
}
