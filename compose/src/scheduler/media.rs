//! Whether a decoder may compute a prompt's images and other media itself.

use kvrelay_core::connector::{Intent, RequestView};
use kvrelay_core::{Result, TransferParams, ensure};

/// What a decoder knows of the media behind a request's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Media {
    /// This engine has the request's media, or the prompt has none.
    Here,
    /// Only the prefiller has them. Their last placeholder ends at this token.
    OnPrefiller { end: u32 },
    /// The router gives media to the prefiller only, and no handle says what this prompt had.
    Unknown,
    /// The prefiller had other media, and the config does not expect that.
    Unexpected,
}

impl Media {
    pub(super) fn of(request: &RequestView, intent: &Intent, on_prefiller_only: bool) -> Self {
        let asks = request.params().flag(TransferParams::DO_REMOTE_PREFILL) != Ok(false);
        match intent.prefillers_placeholders() {
            // A router may send the decoder dummy media under the prefiller's digests.
            Some(theirs) if on_prefiller_only => Self::OnPrefiller {
                end: theirs.iter().map(|media| media.tokens.end).max().unwrap_or(0),
            },
            Some(theirs) if *theirs != request.placeholders() => Self::Unexpected,
            None if on_prefiller_only && asks => Self::Unknown,
            _ => Self::Here,
        }
    }

    /// The decoder must get the KV of all the tokens before this one from a connector.
    pub(super) fn first_computable_token(self) -> u32 {
        if let Self::OnPrefiller { end } = self { end } else { 0 }
    }

    pub(super) fn check_setting(self) -> Result<()> {
        ensure!(
            self != Self::Unexpected,
            Config,
            "the prefiller had other media for these tokens than this decoder was given. If the router gives media to the prefiller only, set media_on_prefiller_only to true in the decoder's kv_connector_extra_config"
        );
        Ok(())
    }
}
