//! The serialised form of a [`Group`], which peers of every release exchange.
//!
//! The fields are those of the first release, and all that is newer lies in further variants of
//! [`Rule`]. So that release reads every group that it can serve, and fails on any other.

use serde::{Deserialize, Serialize};

use super::Group;
use crate::Retention;

#[derive(Serialize, Deserialize)]
enum Rule {
    Full,
    Window(u32),
    Recurrent,
    NewerRetention(Retention),
    ContextParallel { retention: Retention, dcp: u32, interleave: u32, rank: u32 },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Serialised {
    retention: Rule,
    block_size: u32,
    kernel_block_size: u32,
    num_blocks: u32,
    pool: u32,
    opaque: bool,
}

impl From<Group> for Serialised {
    fn from(group: Group) -> Self {
        let Group { kernel_block_size, num_blocks, pool, opaque, dcp, interleave, .. } = group;
        let retention = match group.retention {
            retention if dcp != 1 => {
                Rule::ContextParallel { retention, dcp, interleave, rank: group.context_rank }
            }
            Retention::Full => Rule::Full,
            Retention::Window(tokens) => Rule::Window(tokens),
            Retention::Recurrent => Rule::Recurrent,
            newer => Rule::NewerRetention(newer),
        };
        let block_size = group.rank_block_size;
        Self { retention, block_size, kernel_block_size, num_blocks, pool, opaque }
    }
}

impl From<Serialised> for Group {
    fn from(serialised: Serialised) -> Self {
        let Serialised { retention, block_size, kernel_block_size, num_blocks, pool, opaque } =
            serialised;
        let group = |retention| Self {
            kernel_block_size,
            pool,
            opaque,
            ..Self::new(retention, block_size, num_blocks)
        };
        match retention {
            Rule::Full => group(Retention::Full),
            Rule::Window(tokens) => group(Retention::Window(tokens)),
            Rule::Recurrent => group(Retention::Recurrent),
            Rule::NewerRetention(retention) => group(retention),
            Rule::ContextParallel { retention, dcp, interleave, rank } => {
                group(retention).with_context_parallel(dcp, interleave).on_context_rank(rank)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rules and the fields of the first release.
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum FirstRule {
        Full,
        Window(u32),
        Recurrent,
    }
    type FirstGroup = (FirstRule, u32, u32, u32, u32, bool);

    #[test]
    fn the_first_release_reads_the_groups_that_it_can_serve_and_no_other() {
        let as_first = |group: Group| {
            let bytes = rmp_serde::to_vec(&group).unwrap();
            assert_eq!(rmp_serde::from_slice::<Group>(&bytes).unwrap(), group);
            rmp_serde::from_slice::<FirstGroup>(&bytes).map_err(|error| error.to_string())
        };
        let window = Group::new(Retention::Window(9), 32, 7).with_kernel_blocks(16).in_pool(2);
        assert_eq!(
            as_first(window.with_opaque_pages().with_context_parallel(1, 16)),
            Ok((FirstRule::Window(9), 32, 16, 7, 2, true))
        );
        let split = window.with_context_parallel(2, 1).on_context_rank(1);
        assert!(as_first(split).unwrap_err().contains("unknown variant `ContextParallel`"));
        let chunked = Group::new(Retention::ChunkedLocal(64), 16, 7);
        assert!(as_first(chunked).unwrap_err().contains("unknown variant `NewerRetention`"));
    }
}
