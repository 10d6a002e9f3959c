//! A backend without ranged reads is asked for each object about once. It is registered from a closure.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kvrelay::Result;
use kvrelay_store::{
    Abilities, Backend, BlockStore, Listing, ObjectName, Read, Write, async_trait,
};
use serde_json::json;

use crate::{loaded, prompts, serve, with_store};

/// A directory that counts the objects which a call fetches. An empty range only asks whether one exists.
#[derive(Debug)]
struct WholeObjects(Arc<dyn BlockStore>, Arc<AtomicU64>);

#[async_trait]
impl BlockStore for WholeObjects {
    fn abilities(&self) -> Abilities {
        Abilities::default().without_ranged_reads()
    }

    async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        let answers = self.0.get(reads).await?;
        let found = reads
            .iter()
            .zip(&answers)
            .filter(|(read, answer)| !read.range.is_empty() && answer.is_some());
        let mut names = Vec::from_iter(found.map(|(read, _)| read.name));
        names.dedup();
        self.1.fetch_add(names.len() as u64, Ordering::Relaxed);
        Ok(answers)
    }

    async fn put(&self, writes: Vec<Write>) -> Result<()> {
        self.0.put(writes).await
    }

    async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        self.0.delete(names).await
    }

    async fn list(&self, page: Option<&str>) -> Result<Listing> {
        self.0.list(page).await
    }
}

#[test]
fn a_lookup_fetches_a_few_objects_and_a_load_fetches_each_once() {
    let fetched = Arc::new(AtomicU64::new(0));
    let counter = fetched.clone();
    Backend::from_fn("Whole", move |url| {
        Ok(Arc::new(WholeObjects(kvrelay_store::open(url.rest())?, counter.clone())))
    })
    .register()
    .unwrap();
    // An object has 1 MiB, which is two extents and more than a batch.
    let model =
        json!({"name": "m", "layers": [{"kind": "attention", "kv_heads": 8, "head_dim": 128}]});
    for policy in ["recompute", "fail"] {
        let store = tempfile::tempdir().unwrap();
        let keys =
            json!({"url": format!("whole://{}", store.path().display()), "batch_bytes": 1 << 19});
        let mut engine = with_store(json!({}), keys);
        engine["kv_transfer_config"]["kv_load_failure_policy"] = policy.into();
        serve(&model, &engine, prompts(&[20 * 256]));
        // A whole hit fetches its first and last chunk. For 20 chunks of 32, a bisection finds 3 and the first.
        for (chunks, by_lookup) in [(20, 2), (32, 4)] {
            fetched.store(0, Ordering::Relaxed);
            let report = serve(&model, &engine, prompts(&[chunks * 256 + 1]));
            assert_eq!((loaded(&report), report.failed_loads), (20 * 256, 0));
            let fetched = fetched.load(Ordering::Relaxed);
            assert!(
                (21..=20 + by_lookup).contains(&fetched),
                "{fetched} objects for {chunks} chunks under {policy}"
            );
        }
    }
}
