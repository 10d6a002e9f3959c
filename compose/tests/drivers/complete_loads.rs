//! A load succeeds only if every byte was written, whichever calls wrote which bytes.
#![allow(unsafe_code)]

use kvrelay::LoadResult::Complete;
use kvrelay::job::LoadJob;
use kvrelay::plan::Row;
use kvrelay::{ErrorKind, GroupId};
use pretty_assertions::assert_eq;

use crate::rig::*;

#[derive(Clone, Copy, Debug)]
enum Call {
    Write,
    WriteRows,
    Transfer,
}

/// Writes the four tokens from `first` on. A transfer is always of the first four.
fn write(rig: &Rig, (job, rank): (&mut LoadJob, usize), call: Call, first: u32) {
    let (group, tokens, bytes) = (GroupId::new(0), first..first + 4, [7; 4]);
    match call {
        Call::Write => {
            job.write(&rig.a.packing(rank, group), tokens.clone(), &bytes, tokens).unwrap()
        }
        Call::WriteRows => {
            job.write_rows(group, tokens.clone(), &[Row::new(0, 0, 0)], &bytes, tokens).unwrap()
        }
        // SAFETY: no device was given the addresses.
        Call::Transfer => unsafe { rig.a.transfer_first_block(job, rank).stopped(Ok(())) },
    }
}

/// Runs a load of eight tokens, in which every rank makes `calls` and reports success.
fn load_by(calls: [(Call, u32); 2]) -> (Rig, kvrelay::FinishedTransfers) {
    let mut rig = Rig::new(DENSE);
    rig.a.offer(0..8);
    let _request = rig.loading(9);
    for rank in 0..RANKS {
        let mut job = rig.a.take_load(rank);
        for (call, first) in calls {
            write(&rig, (&mut job, rank), call, first);
        }
        job.finish(Ok(()));
    }
    let finished = rig.collect();
    (rig, finished)
}

const CALLS: [Call; 3] = [Call::Write, Call::WriteRows, Call::Transfer];

#[test]
fn writing_one_half_twice_fails_the_load() {
    for first in CALLS {
        for second in CALLS {
            let (_, finished) = load_by([(first, 0), (second, 0)]);
            assert_eq!(failure(&finished).0, ErrorKind::Misuse, "{first:?}, then {second:?}");
        }
    }
}

#[test]
fn different_calls_may_each_write_a_half() {
    for first in CALLS {
        for second in [Call::Write, Call::WriteRows] {
            let (rig, finished) = load_by([(first, 0), (second, 4)]);
            assert_eq!(verdict(&finished), Complete(8), "{first:?}, then {second:?}");
            assert_eq!(rig.bytes(0, 1..2), [7; 4]);
            assert_eq!(rig.connector("a").counters["bytes_loaded"], 16);
        }
    }
}
