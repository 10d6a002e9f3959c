//! A listing has every object that exists for the whole of it.

use std::collections::{BTreeSet, HashSet};

use kvrelay_store::Write;

use super::{Handle, new_name, object};
use crate::sim::{CheckResult, require};

/// More than the 1,000 that most services put on a page.
const OBJECTS: usize = 1200;
const OBJECTS_IN_CALL: usize = 50;
const OBJECT_BYTES: usize = 7;

pub(crate) async fn listing(writer: Handle, reader: Handle) -> CheckResult {
    let names = Vec::from_iter((0..OBJECTS).map(|_| new_name()));
    for batch in names.chunks(OBJECTS_IN_CALL) {
        writer
            .put(batch.iter().map(|name| Write::new(*name, object(OBJECT_BYTES, 3))).collect())
            .await?;
    }
    writer.delete(&names[..1]).await?;
    let (mut unlisted, mut pages, mut page) =
        (BTreeSet::from_iter(&names[1..]), HashSet::new(), None);
    loop {
        let (listing, mut listed) = (reader.list(page.as_deref()).await?, Vec::new());
        for found in &listing.objects {
            require!(found.name != names[0], Broken, "a deleted object is listed");
            if unlisted.remove(&found.name) {
                let size = found.size;
                require!(
                    size == OBJECT_BYTES as u64,
                    Broken,
                    "an object of {OBJECT_BYTES} bytes is listed with {size}"
                );
                listed.push(found.name);
            }
        }
        // Engines evict during a listing. A page that is named by its offset then skips objects.
        for batch in listed.chunks(OBJECTS_IN_CALL) {
            writer.delete(batch).await?;
        }
        let Some(next) = listing.next else { break };
        require!(
            pages.insert(next.clone()),
            Broken,
            "the listing never ends: it names the page `{next}` again"
        );
        page = Some(next);
    }
    require!(
        unlisted.is_empty(),
        Broken,
        "{} of {} objects are on no page of {}. Each page's objects were deleted once they were listed",
        unlisted.len(),
        OBJECTS - 1,
        pages.len() + 1
    );
    Ok(())
}
