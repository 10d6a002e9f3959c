//! Explains JSON syntax errors. The text may contain a password, so an error never quotes it.

use crate::{Error, error};

/// Common mistakes in JSON: the text at which the parser stops, and the advice to give.
const COMMON_MISTAKES: [(&[&str], &str); 6] = [
    (&["//", "/*", "#"], "JSON has no comments"),
    (&["```"], "take away the Markdown fence"),
    (&["'", "“", "”", "‘", "’"], "JSON's quotes are straight and double"),
    (&["True", "False", "None"], "write true, false and null"),
    (&["NaN", "Infinity"], "a number must be finite"),
    (&["\u{a0}"], "that is a no-break space"),
];

/// The error for a `text` that the JSON parser refused, with advice if the mistake is a common one.
pub fn syntax_error(text: &str, cause: &serde_json::Error) -> Error {
    let (line, column) = (cause.line(), cause.column());
    if cause.to_string().starts_with("recursion limit") {
        return error!(Config, "the JSON is nested too deeply at line {line} column {column}");
    }
    let rest = text.split('\n').nth(line.saturating_sub(1));
    let rest = rest.and_then(|rest| rest.get(column.saturating_sub(1)..)).unwrap_or_default();
    let mistake =
        COMMON_MISTAKES.iter().find(|(starts, _)| starts.iter().any(|it| rest.starts_with(it)));
    match mistake {
        Some((_, advice)) if cause.is_syntax() => error!(Config, "bad JSON: {cause}: {advice}"),
        _ if text.trim().is_empty() => error!(Config, "bad JSON: {cause}: the text is empty"),
        _ => error!(Config, "bad JSON: {cause}"),
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Json;

    #[test]
    fn a_common_mistake_is_named_with_its_position() {
        for (text, ending) in [
            ("\u{feff}// note\n{}", "line 1 column 1: JSON has no comments"),
            ("{\r\n  \"é\": 1 # note\r\n}", "line 2 column 11: JSON has no comments"),
            ("```json\n{}\n```", "take away the Markdown fence"),
            ("{'a': 1}", "JSON's quotes are straight and double"),
            ("{“a”: 1}", "JSON's quotes are straight and double"),
            (r#"{"a": True}"#, "write true, false and null"),
            (r#"{"a": NaN}"#, "a number must be finite"),
            ("{\u{a0}}", "that is a no-break space"),
            (" \n", "the text is empty"),
            (r#"{"a": "é"#, "EOF while parsing a string at line 1 column 9"),
        ] {
            let error = Json::parse(text).unwrap_err().to_string();
            assert!(error.ends_with(ending), "{text}: {error}");
        }
    }
}
