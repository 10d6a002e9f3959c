//! Converts between text and tokens, in the ChatML format that SmolLM2 was tuned on.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use tokenizers::Tokenizer;

pub(crate) const SYSTEM: &str = "You answer questions briefly and exactly.";

pub(crate) struct Chat(Tokenizer);

impl Chat {
    pub(crate) fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let tokenizer = Tokenizer::from_file(&path)
            .map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
        ensure!(
            tokenizer.token_to_id("<|im_start|>").is_some(),
            "{} has no <|im_start|>, and ChatML is the only chat format here",
            path.display()
        );
        Ok(Self(tokenizer))
    }

    pub(crate) fn prompt(&self, message: &str) -> Result<Vec<u32>> {
        let text = format!(
            "<|im_start|>system\n{SYSTEM}<|im_end|>\n\
             <|im_start|>user\n{message}<|im_end|>\n\
             <|im_start|>assistant\n"
        );
        Ok(self.0.encode(text, false).map_err(anyhow::Error::from_boxed)?.get_ids().to_vec())
    }

    pub(crate) fn text(&self, tokens: &[u32]) -> Result<String> {
        self.0.decode(tokens, true).map_err(anyhow::Error::from_boxed)
    }
}
