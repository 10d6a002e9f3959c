//! The shared secret, which authenticates peers and handles, and the random ids that must not be
//! guessed.

use std::fmt;
use std::io::Read;
use std::path::Path;

use kvrelay_core::{Result, ensure, error};
use serde::{Deserialize, Serialize};

pub(crate) const SECRET_VARIABLE: &str = "KVRELAY_SHARED_SECRET";
pub(crate) const TAG_BYTES: usize = 32;
const MIN_SECRET_BYTES: usize = 16;
const MAX_FILE_BYTES: u64 = 64 << 10;

/// What a tag authenticates. The purpose is hashed into the tag, so that a tag for one purpose
/// cannot be replayed for another.
#[derive(Clone, Copy)]
pub(crate) enum TagPurpose {
    Handle,
    Client,
    Server,
}

/// The secret that signs, and a second one that is also accepted during a rotation. If no secret is
/// set, tags are only checksums and the connector stays on loopback.
#[derive(Clone)]
pub(crate) struct Secrets {
    keys: [[u8; 32]; 2],
    set: bool,
}

impl Secrets {
    pub(crate) fn load(file: Option<&Path>, variable: Option<String>) -> Result<Self> {
        let (text, origin) = match (file, variable) {
            (Some(path), _) => (read(path)?, "shared_secret_file"),
            (None, Some(text)) => (text, SECRET_VARIABLE),
            (None, None) => return Ok(Self { keys: [derive(""); 2], set: false }),
        };
        let secrets: Vec<_> = text.trim_start_matches('\u{feff}').split_whitespace().collect();
        ensure!(
            (1..=2).contains(&secrets.len()),
            Config,
            "{origin} has {} secrets, and must have one, or two during a rotation",
            secrets.len()
        );
        ensure!(
            secrets.iter().all(|secret| secret.len() >= MIN_SECRET_BYTES),
            Config,
            "{origin} has a secret of under {MIN_SECRET_BYTES} bytes"
        );
        Ok(Self { keys: [derive(secrets[0]), derive(secrets[secrets.len() - 1])], set: true })
    }

    pub(crate) fn are_set(&self) -> bool {
        self.set
    }

    /// The tag of `message` under each secret, the signing one first.
    pub(crate) fn tags(&self, purpose: TagPurpose, message: &[u8]) -> [[u8; TAG_BYTES]; 2] {
        self.keys.map(|key| {
            blake3::Hasher::new_keyed(&key)
                .update(&[purpose as u8])
                .update(message)
                .finalize()
                .into()
        })
    }

    /// Returns the index of the secret that made `tag`, if either did. The comparison takes
    /// constant time.
    pub(crate) fn signer(&self, purpose: TagPurpose, message: &[u8], tag: &[u8]) -> Option<usize> {
        self.tags(purpose, message).into_iter().position(|ours| blake3::Hash::from(ours) == *tag)
    }
}

/// Errors leave out the path: if the operator put the secret itself in that key by mistake, it
/// would reach the log.
fn read(path: &Path) -> Result<String> {
    let mut text = String::new();
    let bytes = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
        .map_err(|cause| {
            error!(Config, "cannot read the file that shared_secret_file names").with_source(cause)
        })?;
    ensure!(
        bytes as u64 <= MAX_FILE_BYTES,
        Config,
        "shared_secret_file has more than {MAX_FILE_BYTES} bytes"
    );
    Ok(text)
}

fn derive(secret: &str) -> [u8; 32] {
    blake3::derive_key("kvrelay handoff v1 shared secret", secret.as_bytes())
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secrets").field("set", &self.set).finish_non_exhaustive()
    }
}

/// 128 random bits. Whoever knows the id of a lease may read the lease, so `Debug` shows only the
/// first two bytes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Nonce(#[serde(with = "serde_bytes")] pub(crate) [u8; 16]);

impl Nonce {
    pub(crate) fn random() -> Result<Self> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes)
            .map_err(|cause| error!(Unavailable, "the system gives no random bytes: {cause}"))?;
        Ok(Self(bytes))
    }
}

impl fmt::Debug for Nonce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:02x}{:02x}…", self.0[0], self.0[1])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secrets(text: &str) -> Secrets {
        Secrets::load(None, Some(text.to_owned())).unwrap()
    }

    #[test]
    fn each_stage_of_a_rotation_accepts_its_neighbours() {
        let (old, new) = ("the-old-shared-secret", "the-new-shared-secret");
        let stages =
            [old.to_owned(), format!("{old}\n{new}"), format!("{new}\n{old}"), new.to_owned()]
                .map(|text| secrets(&text));
        let accepts = |reader: &Secrets, writer: &Secrets| {
            reader
                .signer(TagPurpose::Handle, b"m", &writer.tags(TagPurpose::Handle, b"m")[0])
                .is_some()
        };
        assert!(
            stages
                .windows(2)
                .all(|pair| accepts(&pair[0], &pair[1]) && accepts(&pair[1], &pair[0]))
        );
        assert!(!accepts(&stages[3], &stages[0]));
    }

    #[test]
    fn a_file_may_have_a_byte_order_mark_and_crlf() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}the-old-shared-secret\r\n\r\n").unwrap();
        assert_eq!(
            Secrets::load(Some(file.path()), None).unwrap().keys,
            secrets("the-old-shared-secret").keys
        );
    }

    #[test]
    fn an_endless_file_is_refused() {
        let error = Secrets::load(Some(Path::new("/dev/zero")), None).unwrap_err().to_string();
        assert_eq!(error, "shared_secret_file has more than 65536 bytes");
    }

    #[test]
    fn a_short_secret_is_refused_without_being_shown() {
        let error = Secrets::load(None, Some("hunter2".to_owned())).unwrap_err().to_string();
        assert_eq!(error, "KVRELAY_SHARED_SECRET has a secret of under 16 bytes");
    }
}
