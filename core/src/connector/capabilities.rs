use std::cmp::Reverse;
use std::time::Duration;

use num_integer::Integer;

/// Sums and multiples of a lease's duration must not overflow.
const LONGEST_TIME: Duration = Duration::from_secs(1 << 28);

/// What a connector promises. The conformance kit holds it to each promise, and skips the cases
/// for those that it does not make. The default promises no hits. It says only that the connector
/// serves hybrid models, and that whatever it moves between unlike engines is right.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Capabilities {
    chunk: Option<u32>,
    shared_chunk: Option<u32>,
    reply_chunk: Option<u32>,
    budget: Option<u64>,
    shared_replies: bool,
    decoder_lease: Option<(Duration, u32)>,
    lease: Option<(Duration, Duration)>,
    fixed_geometry: bool,
    single_group: bool,
    context_parallel: bool,
    chunks_sinks_and_rings: bool,
}

impl Capabilities {
    /// Promises that, while there is room, a repeated prompt hits up to its last multiple of
    /// `tokens`. With recurrent state, the hit ends at the last multiple that has a snapshot.
    pub fn keeps_chunks_of(self, tokens: u32) -> Self {
        Self { chunk: Some(tokens.max(1)), ..self }
    }

    /// Promises [those hits](Self::keeps_chunks_of) in every other engine with this configuration
    /// too, and after a restart.
    pub fn shares_chunks_of(self, tokens: u32) -> Self {
        Self { shared_chunk: Some(tokens.max(1)), ..self.keeps_chunks_of(tokens) }
    }

    /// Promises that the connector also keeps generated tokens, and the exact ends of each prompt and
    /// reply. Declare the connector's [chunks](Self::keeps_chunks_of) first: if it shares those, it
    /// promises to share replies too.
    pub fn keeps_replies(self) -> Self {
        Self { reply_chunk: self.chunk, shared_replies: self.shared_chunk.is_some(), ..self }
    }

    /// Promises that the connector keeps at most `bytes`.
    pub fn within_bytes(self, bytes: u64) -> Self {
        Self { budget: Some(bytes), ..self }
    }

    /// Promises to hand a prompt from a prefiller to a decoder. The prefiller keeps the blocks for
    /// `lease` after it last heard from a decoder, and for `longest` in all.
    pub fn hands_off(self, lease: Duration, longest: Duration) -> Self {
        let finite = |time: Duration| time.min(LONGEST_TIME);
        Self { lease: Some((finite(lease), finite(longest.max(lease)))), ..self }
    }

    /// Promises to hand a finished request back from a decoder to the prefiller of the next turn. The
    /// decoder keeps the blocks for `lease`, unless it needs them. The prefiller reads them if that
    /// lengthens its hit by at least `least_gain` tokens.
    pub fn hands_back(self, lease: Duration, least_gain: u32) -> Self {
        Self { decoder_lease: Some((lease.min(LONGEST_TIME), least_gain)), ..self }
    }

    /// Says that the connector may refuse or miss between engines whose ranks, blocks or layouts differ.
    pub fn between_equal_engines_only(self) -> Self {
        Self { fixed_geometry: true, ..self }
    }

    /// Promises to serve an engine whose ranks [divide the tokens](crate::Group::with_context_parallel).
    /// Such an engine does not start with a connector that lacks this.
    ///
    /// A connector that copies only by a [`Packing`](crate::plan::Packing) or a
    /// [`Route`](crate::plan::Route), and keeps each rank's buffers apart, can promise it as it is.
    pub fn context_parallel(self) -> Self {
        Self { context_parallel: true, ..self }
    }

    /// Promises the connector's hits also where a group's [retention](crate::Retention) is
    /// chunked-local, has sinks or is a ring. Without this promise it may miss there.
    pub fn chunks_sinks_and_rings(self) -> Self {
        Self { chunks_sinks_and_rings: true, ..self }
    }

    /// For a composite: what it promises with one more `child`. It keeps
    /// [`context_parallel`](Self::context_parallel) and
    /// [`chunks_sinks_and_rings`](Self::chunks_sinks_and_rings) only if the child has them too.
    pub fn with_child(self, child: Self) -> Self {
        // A smaller tier may have evicted a prompt, so only the largest tier's chunk is promised.
        let of_largest_tier = |chunk: fn(&Self) -> Option<u32>| {
            let tiers = [self, child]
                .into_iter()
                .filter_map(|tier| Some((Reverse(tier.budget.unwrap_or(u64::MAX)), chunk(&tier)?)));
            tiers.min().map(|(_, chunk)| chunk)
        };
        let budget = match (self.chunk, child.chunk) {
            (None, _) => child.budget,
            (_, None) => self.budget,
            _ => self.budget.zip(child.budget).map(|(ours, theirs)| ours.saturating_add(theirs)),
        };
        let leases = self.lease.into_iter().chain(child.lease);
        Self {
            chunk: of_largest_tier(Self::chunk),
            shared_chunk: of_largest_tier(Self::shared_chunk),
            reply_chunk: self
                .reply_chunk
                .into_iter()
                .chain(child.reply_chunk)
                .reduce(|a, b| a.gcd(&b)),
            shared_replies: self.shared_replies || child.shared_replies,
            budget,
            decoder_lease: self.decoder_lease.max(child.decoder_lease),
            lease: leases.reduce(|ours, theirs| (ours.0.max(theirs.0), ours.1.max(theirs.1))),
            fixed_geometry: self.fixed_geometry || child.fixed_geometry,
            single_group: self.single_group || child.single_group,
            context_parallel: self.context_parallel && child.context_parallel,
            chunks_sinks_and_rings: self.chunks_sinks_and_rings && child.chunks_sinks_and_rings,
        }
    }

    /// The tokens of a chunk, if the connector keeps prompts.
    pub fn chunk(&self) -> Option<u32> {
        self.chunk
    }

    /// The tokens of a chunk, if other engines find what the connector keeps.
    pub fn shared_chunk(&self) -> Option<u32> {
        self.shared_chunk
    }

    /// A number of tokens that divides every chunk of a reply, if the connector keeps replies. While a
    /// request decodes, an engine need call `computed` only for a step that passes a multiple of it.
    pub fn reply_chunk(&self) -> Option<u32> {
        self.reply_chunk
    }

    /// How long a decoder keeps a finished request for the next turn, if the connector hands back.
    pub fn decoder_lease(&self) -> Option<Duration> {
        self.decoder_lease.map(|(lease, _)| lease)
    }

    /// The fewest tokens for which a prefiller reads a decoder's KV, if the connector hands back.
    pub fn least_gain(&self) -> Option<u32> {
        self.decoder_lease.map(|(_, tokens)| tokens)
    }

    /// Whether other engines find the replies that the connector keeps.
    pub fn shares_replies(&self) -> bool {
        self.shared_replies
    }

    /// The most bytes that the connector keeps, if there is a limit.
    pub fn budget(&self) -> Option<u64> {
        self.budget
    }

    /// How long a lease stands without renewal, if the connector hands off.
    pub fn lease(&self) -> Option<Duration> {
        self.lease.map(|(lease, _)| lease)
    }

    /// How long a lease stands at most, if the connector hands off.
    pub fn longest_lease(&self) -> Option<Duration> {
        self.lease.map(|(_, longest)| longest)
    }

    /// Whether the connector serves between engines whose ranks, blocks or layouts differ.
    pub fn reshards(&self) -> bool {
        !self.fixed_geometry
    }

    /// Whether the connector serves hybrid models, as all but a [`SingleGroup`](super::SingleGroup) must.
    pub fn serves_hybrid_models(&self) -> bool {
        !self.single_group
    }

    /// Whether the connector serves an engine whose ranks divide the tokens.
    pub fn serves_context_parallel(&self) -> bool {
        self.context_parallel
    }

    /// Whether the connector promises its hits with chunked-local attention, sinks and rings.
    pub fn serves_chunks_sinks_and_rings(&self) -> bool {
        self.chunks_sinks_and_rings
    }

    pub(super) fn single_group(self) -> Self {
        Self { single_group: true, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_composite_has_a_budget_only_if_every_tier_has() {
        let none = Capabilities::default();
        let (tier, second) = (none.keeps_chunks_of(256).within_bytes(10), Duration::from_secs(1));
        let stack = none.with_child(tier).with_child(none.hands_off(second, second));
        assert_eq!((stack.budget(), stack.lease()), (Some(10), Some(second)));
        assert_eq!(stack.with_child(tier).budget(), Some(20));

        let stack = stack.with_child(none.shares_chunks_of(512));
        assert_eq!(
            (stack.budget(), stack.chunk(), stack.shared_chunk()),
            (None, Some(512), Some(512))
        );
    }
}
