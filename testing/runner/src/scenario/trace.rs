//! Mooncake traces: one JSON object a line.

use std::collections::HashMap;
use std::io::{BufRead, Read};
use std::path::Path;

use kvrelay::config::{Bounded, Json};
use kvrelay::{Result, ensure, error};
use kvrelay_testing_model::{Tokens, text_file};
use serde::Deserialize;

use super::{PlannedRequest, PromptSeeds};

const TOKENS_PER_HASH: u32 = 512;
const MAX_LINE_BYTES: u64 = 16 << 20;

/// Other keys, such as `timestamp`, are ignored.
#[derive(Deserialize)]
#[serde(expecting = "an object with input_length, output_length and hash_ids")]
struct Line {
    input_length: Tokens,
    output_length: Bounded<0, { 1 << 24 }>,
    hash_ids: Vec<u64>,
}

/// A prompt of a Mooncake trace, as a cache of whole chunks sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TracePrompt {
    /// The prompt's length, at least 1.
    pub tokens: u32,
    /// An id for each whole chunk. Two chunks have the same id only if their whole prefixes are
    /// equal.
    pub chunks: Vec<u64>,
}

impl TracePrompt {
    /// The tokens in a chunk.
    pub const CHUNK_TOKENS: u32 = TOKENS_PER_HASH;

    /// Reads a trace's prompts, or the first `limit` of them.
    pub fn read_all(path: &Path, limit: Option<u64>) -> Result<Vec<Self>> {
        let mut numbers = HashMap::new();
        let prompt = |line: Line| {
            let tokens = line.input_length.get_u32();
            let whole = line.hash_ids.into_iter().take((tokens / TOKENS_PER_HASH) as usize);
            let chunks = whole.scan(0, |before, id| {
                let next = numbers.len() as u64 + 1;
                *before = *numbers.entry((*before, id)).or_insert(next);
                Some(*before)
            });
            Self { tokens, chunks: chunks.collect() }
        };
        Ok(lines(path, limit)?.into_iter().map(prompt).collect())
    }
}

pub(super) fn read(path: &Path, limit: Option<u64>) -> Result<Vec<PlannedRequest>> {
    let request = |line: Line| PlannedRequest {
        text: PromptSeeds::of_trace(line.input_length.get_u32(), TOKENS_PER_HASH, &line.hash_ids),
        output_tokens: line.output_length.get_u32().max(1),
        salt: None,
        prefill: true,
        conversation: Default::default(),
    };
    Ok(lines(path, limit)?.into_iter().map(request).collect())
}

fn lines(path: &Path, limit: Option<u64>) -> Result<Vec<Line>> {
    let unreadable = |cause| text_file::unreadable(path, cause);
    let mut file = text_file::open(path)?;
    let (mut requests, mut line) = (Vec::new(), Vec::new());
    for number in 1u64.. {
        line.clear();
        if Some(requests.len() as u64) == limit
            || file
                .by_ref()
                .take(MAX_LINE_BYTES)
                .read_until(b'\n', &mut line)
                .map_err(unreadable)?
                == 0
        {
            break;
        }
        requests.extend(
            parse(&line).map_err(|error| {
                error.context(format_args!("{}, line {number}", path.display()))
            })?,
        );
    }
    ensure!(!requests.is_empty(), Config, "{} has no requests", path.display());
    Ok(requests)
}

fn parse(line: &[u8]) -> Result<Option<Line>> {
    ensure!(
        (line.len() as u64) < MAX_LINE_BYTES,
        Config,
        "it is longer than {MAX_LINE_BYTES} bytes"
    );
    let text = text_file::decode(line)?.trim_start_matches('\u{feff}').trim();
    if text.is_empty() {
        return Ok(None);
    }
    ensure!(
        !text.starts_with('['),
        Config,
        "it starts an array, and a trace has one object on each line"
    );
    ensure!(
        !text.contains('\r'),
        Config,
        "it has a bare carriage return, and lines must end in LF or CRLF"
    );
    // The parser's own line number would always be 1.
    let json = Json::parse(text).map_err(|error| {
        error!(Config, "{}", error.to_string().replace("at line 1 column", "at column"))
    })?;
    let Line { input_length, output_length, hash_ids } = json.read()?;
    let (len, expected) =
        (input_length.get_u32(), input_length.get_u32().div_ceil(TOKENS_PER_HASH));
    ensure!(
        hash_ids.len() == expected as usize,
        Config,
        "hash_ids has {} ids, and an input_length of {len} needs {expected}",
        hash_ids.len()
    );
    Ok(Some(Line { input_length, output_length, hash_ids }))
}
