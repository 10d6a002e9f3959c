//! A prompt, in the form in which Python gives it.

use kvrelay::Prompt;
use kvrelay::connector::Placeholder;
use pyo3::FromPyObject;
use pyo3::pybacked::PyBackedBytes;

/// All that decides a request's KV.
#[derive(FromPyObject)]
pub(crate) struct PromptFields {
    /// 32-bit numbers in the machine's order, which cross far faster than a list.
    tokens: PyBackedBytes,
    salt: Option<String>,
    adapter: Option<String>,
    adapter_digest: Option<String>,
    /// The first token, the end and the digest of each.
    placeholders: Vec<(u32, u32, String)>,
    /// Other inputs that change the KV from a token on, such as embeddings.
    media: Vec<(u32, String)>,
}

impl PromptFields {
    pub(crate) fn prompt(&self) -> Prompt {
        let tokens = self.tokens.as_chunks().0.iter().map(|token| u32::from_ne_bytes(*token));
        let prompt = Prompt::new(Vec::from_iter(tokens));
        let prompt = self.salt.iter().fold(prompt, Prompt::salt);
        let prompt = self.adapter.iter().fold(prompt, Prompt::adapter);
        let prompt = self.adapter_digest.iter().fold(prompt, Prompt::adapter_digest);
        let prompt = self.placeholders.iter().fold(prompt, |prompt, (start, end, digest)| {
            prompt.placeholder(Placeholder::new(*start..*end, digest.as_bytes()))
        });
        self.media.iter().fold(prompt, |prompt, (at, digest)| prompt.media(*at, digest.as_bytes()))
    }
}
