//! Writes a large object in parts, over several connections at once. The object appears only when
//! the upload is completed.

use bytes::Bytes;
use futures_util::future::try_join_all;
use kvrelay_core::Result;
use object_store::MultipartId;
use object_store::aws::AmazonS3;
use object_store::multipart::MultipartStore;
use object_store::path::Path;

use super::S3;

/// S3's least size for any part but the last.
const PART_BYTES: usize = 5 << 20;
const MOST_PARTS: usize = 10_000;
/// A smaller object gains less than the two extra requests cost.
pub(super) const LEAST_BYTES: usize = 3 * PART_BYTES;

/// Aborts an upload that was not completed, since S3 would keep and bill its parts.
struct OpenUpload(Option<(AmazonS3, Path, MultipartId)>);

impl Drop for OpenUpload {
    fn drop(&mut self) {
        if let (Some((client, path, id)), Ok(runtime)) =
            (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(async move { client.abort_multipart(&path, &id).await });
        }
    }
}

impl S3 {
    pub(super) async fn write_in_parts(&self, path: Path, bytes: Vec<u8>) -> Result<()> {
        let (client, bytes) = (&self.client, Bytes::from(bytes));
        let id = self.request(|| client.create_multipart(&path)).await?;
        let mut upload = OpenUpload(Some((client.clone(), path.clone(), id.clone())));
        let (path, id) = (&path, &id);
        let parts = bytes.chunks(PART_BYTES.max(bytes.len().div_ceil(MOST_PARTS)));
        let puts = Vec::from_iter(parts.enumerate().map(|(index, part)| {
            let part = bytes.slice_ref(part);
            self.request(move || client.put_part(path, id, index, part.clone().into()))
        }));
        let parts = try_join_all(puts).await?;
        self.request(|| client.complete_multipart(path, id, parts.clone())).await?;
        upload.0 = None;
        Ok(())
    }
}
