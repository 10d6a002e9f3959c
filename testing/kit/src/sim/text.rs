//! Prompts that are described by a few numbers, and the prefix that two of them share.

use std::fmt;

use kvrelay_testing_engine::{PromptSpec, mix};

const VOCABULARY: u64 = 1 << 17;

/// One difference from the plain text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Variant {
    Plain,
    Salt(&'static str),
    Adapter(&'static str),
    Media {
        at: u32,
        digest: u64,
    },
    /// One other token, after which the text goes on as before.
    Typo(u32),
    /// From this token on it is what the model generates, as in a conversation's next turn.
    Answer(u32),
}

/// The first `len` tokens of an endless text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Text {
    pub(crate) number: u64,
    pub(crate) len: u32,
    pub(crate) variant: Variant,
}

impl Text {
    pub(crate) fn of_len(self, len: u32) -> Self {
        Self { len: len.max(1), ..self }
    }

    pub(crate) fn with(self, variant: Variant) -> Self {
        Self { variant, ..self }
    }

    /// How many leading tokens have the same KV in both texts, for a model without a drafter.
    pub(super) fn common(self, other: Self) -> u32 {
        let departure = |text: Self| match text.variant {
            _ if self.variant == other.variant => text.len,
            Variant::Plain => text.len,
            Variant::Salt(_) | Variant::Adapter(_) => 0,
            Variant::Media { at, .. } | Variant::Typo(at) | Variant::Answer(at) => at.min(text.len),
        };
        if self.number == other.number { departure(self).min(departure(other)) } else { 0 }
    }

    /// The next turn: this text, the `reply` tokens that the model generates for it, and `more`.
    pub(crate) fn next_turn(self, reply: u32, more: u32) -> Self {
        let variant =
            if self.variant == Variant::Plain { Variant::Answer(self.len) } else { self.variant };
        Self { len: self.len + reply + more, variant, ..self }
    }

    /// Whether this text starts with `earlier` and the `reply` tokens that the model generates for it.
    pub(super) fn continues(self, earlier: Self, reply: u32) -> bool {
        let whole = earlier.next_turn(reply, 0);
        let is_generated = matches!(whole.variant, Variant::Answer(at) if at <= earlier.len);
        is_generated && self.of_len(whole.len) == whole && self.len >= whole.len
    }

    pub(super) fn generate(self, seed: u64) -> PromptSpec {
        let stream = mix(mix(seed) ^ self.number);
        let token = |place: u32| {
            let typo = u32::from(self.variant == Variant::Typo(place));
            (mix(stream.wrapping_add(place.into())) % VOCABULARY) as u32 ^ typo
        };
        let mut prompt =
            PromptSpec { tokens: (0..self.len).map(token).collect(), ..PromptSpec::default() };
        match self.variant {
            Variant::Salt(salt) => prompt.salt = Some(salt.to_owned()),
            Variant::Adapter(adapter) => prompt.adapter = Some(adapter.to_owned()),
            Variant::Media { at, digest } if at < self.len => prompt.media = Some((at, digest)),
            Variant::Answer(at) if at < self.len => {
                prompt.tokens.truncate(at as usize);
                prompt.answered = self.len - at;
            }
            _ => {}
        }
        prompt
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} tokens of text {}", self.len, self.number)?;
        match self.variant {
            Variant::Plain => Ok(()),
            Variant::Salt(salt) => write!(f, " with the salt `{salt}`"),
            Variant::Adapter(adapter) => write!(f, " with the adapter `{adapter}`"),
            Variant::Media { at, digest } => write!(f, " with media {digest:#x} at token {at}"),
            Variant::Typo(at) => write!(f, " with token {at} changed"),
            Variant::Answer(at) => write!(f, " with the model's answer from token {at}"),
        }
    }
}
