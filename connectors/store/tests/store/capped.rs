//! A store with `max_bytes` never evicts a prefix's head before its tail.

use pretty_assertions::assert_eq;
use serde_json::{Value, json};

use crate::shm::{MAX_BYTES, Segment};
use crate::{CHUNK, TOKEN_BYTES, dense, loaded, serve, with_store};

/// About how many chunks each kind of store has room for.
const ROOM: u64 = MAX_BYTES / (CHUNK * TOKEN_BYTES);

fn for_each_store(test: impl Fn(&dyn Fn(&[(u64, u64)]) -> kvrelay_testing::RunReport)) {
    let (directory, segment) = (tempfile::tempdir().unwrap(), Segment::new());
    for url in [json!(directory.path()), Value::from(segment.url())] {
        // Short steps, so that a prompt's later chunks are saved later.
        let engine = with_store(
            json!({"max_step_tokens": 3 * CHUNK}),
            json!({"url": url, "max_bytes": MAX_BYTES}),
        );
        test(&|prompts| {
            let requests = prompts
                .iter()
                .map(|(text, chunks)| json!({"text": text, "prompt_tokens": chunks * CHUNK + 1}));
            serve(&dense(), &engine, json!({"requests": Vec::from_iter(requests)}))
        });
    }
}

#[test]
fn what_is_left_of_the_oldest_prompt_is_its_head() {
    for_each_store(|serve| {
        let first = serve(&[(1, 30), (2, 10), (1, 30), (3, 25), (4, 10)]);
        let evicted = first.counter("evictions");
        assert_eq!(loaded(&first), 30 * CHUNK);
        assert!((11..40).contains(&evicted), "{first:#?}");
        // Text 2 has gone first, since text 1 was used after it.
        assert_eq!(loaded(&serve(&[(1, 30)])), (40 - evicted) * CHUNK);
    });
}

#[test]
fn a_prompt_that_is_longer_than_the_store_keeps_its_head() {
    for_each_store(|serve| {
        let first = serve(&[(1, 2 * ROOM)]);
        // A save that a later one has overtaken evicts that one's chunks.
        let evicted = first.counter("evictions");
        let kept = 2 * ROOM - first.counter("objects_declined") - evicted;
        assert_eq!(first.counter("jobs_failed"), 0);
        assert!((kept..=kept + evicted).contains(&first.counter("objects_written")), "{first:#?}");
        assert!((ROOM * 2 / 3..ROOM).contains(&kept), "{first:#?}");
        assert_eq!(loaded(&serve(&[(1, 2 * ROOM), (1, 2 * ROOM)])), 2 * kept * CHUNK);
    });
}
