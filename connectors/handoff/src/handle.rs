//! The handle, which a prefiller puts in `kv_transfer_params.kvrelay_handle` to tell a decoder
//! about a lease. It passes through an untrusted client, so it is signed.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use kvrelay_core::connector::{Placeholder, RequestView};
use kvrelay_core::{
    CacheSpec, Coverage, Digests, Key, Result, Retention, TransferParams, ensure, error,
};
use serde::{Deserialize, Serialize};

use crate::config::HandoffSettings;
use crate::secret::{Nonce, TAG_BYTES, TagPurpose};
use crate::wire::{Address, VERSION, is_loopback, limits};

/// The longest `kvrelay_handle`. The field holds a handle from each handoff connector of the
/// prefiller, separated by commas.
const MAX_FIELD_BYTES: usize = 64 << 10;
/// The most handles in the field, which is the most connectors that a stack can have.
const MAX_HANDLES: usize = 64;
/// The most bytes of media placeholders in one handle. That is about 160 of vLLM's images, and
/// three such handles fit the field.
const MAX_PLACEHOLDER_BYTES: usize = 15 << 10;
/// The most [`Extent::shorter`] prefixes that are compared with a prompt.
const MAX_SHORTER: usize = 34;

/// Names a lease, and the prefiller that granted it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LeaseRef {
    pub(crate) address: Address,
    /// A random id that changes whenever the prefiller starts, is reset or moves its memory.
    pub(crate) incarnation: Nonce,
    pub(crate) id: Nonce,
}

/// Names a lease and says which tokens it covers. It never names blocks, so a client cannot use it
/// to ask for other memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Handle {
    pub(crate) transport: String,
    /// The name of the connector that made the handle. It tells apart two connectors of one stack
    /// that have the same transport.
    pub(crate) connector: String,
    pub(crate) lease: LeaseRef,
    /// The lease holds the KV that a request needs in order to resume after this many tokens.
    pub(crate) tokens: u32,
    /// The key of those tokens. Like `identity`, it is computed without the digests of the weights,
    /// so that an engine with digests can hand off to one without.
    pub(crate) prefix: Key,
    pub(crate) identity: Key,
    /// The prompt's media placeholders, or `None` if it has none. An empty list means that there
    /// were too many to fit.
    ///
    /// This field and `digests` are encoded as a second value after the other fields, where earlier
    /// releases do not look.
    #[serde(skip)]
    pub(crate) placeholders: Option<Vec<Placeholder>>,
    #[serde(skip)]
    pub(crate) digests: Digests,
    /// Encoded as a third value.
    #[serde(skip)]
    pub(crate) extent: Extent,
}

/// What a lease holds beyond the KV for resuming after the handle's `tokens`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Extent {
    /// The first leased token of each kind of sliding window, if that is before the window. The
    /// reader's prefix cache can use those tokens.
    pub(crate) windows: Vec<(Retention, u32)>,
    /// Shorter prefixes after which a request can resume too, longest first, each with its key. The
    /// next turn may have changed the end of a decoder's reply.
    pub(crate) shorter: Vec<(u32, Key)>,
}

impl Handle {
    /// Encodes the handle as `v<wire version>.<body and tag in base64>`.
    pub(crate) fn sign(&self, settings: &HandoffSettings) -> String {
        let mut body = encode(self);
        let has_extent = self.extent != Extent::default();
        if self.placeholders.is_some() || !self.digests.is_empty() || has_extent {
            let placeholders = self
                .placeholders
                .as_deref()
                .map(|list| if encode(list).len() <= MAX_PLACEHOLDER_BYTES { list } else { &[] });
            body.extend(encode(&(placeholders, &self.digests)));
        }
        if has_extent {
            body.extend(encode(&self.extent));
        }
        Self::sign_body(body, settings)
    }

    /// What a request can load from the lease into `cache`.
    pub(crate) fn coverage(&self, cache: &CacheSpec) -> Coverage {
        let mut coverage = cache.needs(self.tokens);
        for (id, group) in cache.groups().filter(|(_, group)| !group.is_recurrent()) {
            let window = self.extent.windows.iter().find(|(rule, _)| *rule == group.retention());
            coverage.extend(window.map(|(_, first)| (id, *first..self.tokens)));
        }
        coverage
    }

    /// The handle for the longest of the lease's prefixes that `request` starts with, if there is one.
    pub(crate) fn cut_to(&self, request: &RequestView) -> Option<Self> {
        let shorter = self.extent.shorter.iter().take(MAX_SHORTER).copied();
        let mut prefixes = [(self.tokens, self.prefix)].into_iter().chain(shorter);
        let (tokens, prefix) =
            prefixes.find(|(tokens, key)| request.key_without_digests(*tokens) == Some(*key))?;
        Some(Self { tokens, prefix, ..self.clone() })
    }

    /// Whether `request` starts with the prompt that this handle was made for.
    pub(crate) fn is_for(&self, request: &RequestView) -> bool {
        request.key_without_digests(self.tokens) == Some(self.prefix)
    }

    /// Checks that the prefiller had the weights and the adapter that a request with `digests` runs with.
    pub(crate) fn check_digests(&self, digests: &Digests) -> Result<()> {
        self.digests.check_agrees(digests, ["the prefiller", "the decoder"])
    }

    /// Returns the media placeholders that `request` must have in order to be the prompt that this
    /// handle was made for. Returns `None` if no placeholders would make it so, because its tokens,
    /// salt or adapter differ.
    pub(crate) fn placeholders_for(&self, request: &RequestView) -> Option<Vec<Placeholder>> {
        let matches = |request: &RequestView| self.is_for(request);
        let own = request.placeholders();
        let Some(listed) = &self.placeholders else { return matches(request).then_some(own) };
        let Some(last) = listed.last() else {
            // The placeholders were too many to list, so any token may be one.
            let anywhere = Placeholder::new(0..request.prompt_len(), []);
            return Some(if matches(request) { own } else { vec![anywhere] });
        };
        let was_appended = |placeholder: &&Placeholder| {
            let start = placeholder.tokens.start;
            start >= self.tokens && start > last.tokens.start
        };
        let theirs: Vec<_> =
            listed.iter().chain(own.iter().filter(was_appended)).cloned().collect();
        let fits = if theirs == own {
            matches(request)
        } else {
            matches(&request.with_placeholders(request.id(), &theirs))
        };
        fits.then_some(theirs)
    }

    fn sign_body(mut bytes: Vec<u8>, settings: &HandoffSettings) -> String {
        bytes.extend(settings.secrets.tags(TagPurpose::Handle, &bytes)[0]);
        format!("v{VERSION}.{}", URL_SAFE_NO_PAD.encode(bytes))
    }

    /// Returns the handle in `params` that suits the connector `name` best, and all other handles
    /// whose signature is valid. The best has this connector's transport and, if possible, its
    /// name.
    pub(crate) fn find(
        params: &TransferParams,
        name: &str,
        settings: &HandoffSettings,
    ) -> (Result<Self>, Vec<Self>) {
        let mut handles: Vec<_> = match Self::field(params) {
            Ok(field) => field.split(',').map(|text| Self::verify(text, settings)).collect(),
            Err(error) => vec![Err(error)],
        };
        handles.sort_by_key(|handle| match handle {
            Ok(handle) => (false, handle.transport != settings.transport, handle.connector != name),
            Err(_) => (true, true, true),
        });
        let usable = handles[0]
            .clone()
            .and_then(|best| check_transport(&best.transport, settings).map(|()| best));
        let others = handles.into_iter().skip(usable.is_ok().into()).flatten().collect();
        (usable, others)
    }

    fn field(params: &TransferParams) -> Result<&str> {
        let key = TransferParams::HANDLES;
        let field = params.text(key)?.ok_or_else(|| {
            error!(Incompatible, "kv_transfer_params has no {key}: the prefiller runs another connector, such as vLLM's own, or the router dropped the field")
        })?;
        ensure!(
            field.len() <= MAX_FIELD_BYTES,
            Protocol,
            "{key} has {} bytes, and the most is {MAX_FIELD_BYTES}",
            field.len()
        );
        let handles = field.split(',').count();
        ensure!(
            handles <= MAX_HANDLES,
            Protocol,
            "{key} has {handles} handles, and the most is {MAX_HANDLES}"
        );
        Ok(field)
    }

    /// Checks the signature, and only then decodes the handle.
    pub(crate) fn verify(text: &str, settings: &HandoffSettings) -> Result<Self> {
        let malformed = || error!(Protocol, "{} is malformed", TransferParams::HANDLES);
        let (version, encoded) =
            text.strip_prefix('v').and_then(|rest| rest.split_once('.')).ok_or_else(malformed)?;
        let version: u32 = version.parse().map_err(|_| malformed())?;
        ensure!(
            version == VERSION,
            Incompatible,
            "the wire version is {version} on the prefiller and {VERSION} on the decoder"
        );
        let bytes = URL_SAFE_NO_PAD.decode(encoded).map_err(|_| malformed())?;
        let (body, tag) = bytes.split_last_chunk::<TAG_BYTES>().ok_or_else(malformed)?;
        let signed = settings.secrets.signer(TagPurpose::Handle, body, tag).is_some();
        ensure!(
            signed,
            Protocol,
            "the handle is damaged, forged, or signed with another shared secret"
        );

        let handle = Self::decode(body).map_err(|_| malformed())?;
        let reachable = settings.secrets.are_set() || is_loopback(&handle.lease.address.host);
        ensure!(
            reachable,
            Protocol,
            "the handle points beyond loopback, and no shared secret is set"
        );
        Ok(handle)
    }

    fn decode(body: &[u8]) -> Result<Self, rmp_serde::decode::Error> {
        let mut decoder = rmp_serde::Deserializer::new(body);
        // rmp-serde allows one level less than the depth that it is given.
        decoder.set_max_depth(limits::MAX_NESTING + 1);
        let mut handle = Self::deserialize(&mut decoder)?;
        if !decoder.get_ref().is_empty() {
            (handle.placeholders, handle.digests) = Deserialize::deserialize(&mut decoder)?;
        }
        if !decoder.get_ref().is_empty() {
            handle.extent = Extent::deserialize(&mut decoder)?;
        }
        Ok(handle)
    }
}

fn encode(value: &(impl Serialize + ?Sized)) -> Vec<u8> {
    rmp_serde::to_vec(value).unwrap_or_default()
}

pub(crate) fn check_transport(peer: &str, settings: &HandoffSettings) -> Result<()> {
    ensure!(
        peer == settings.transport,
        Incompatible,
        "the connector is {peer:.64} on the peer and {} here",
        settings.transport
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use kvrelay_core::{CacheIdentity, Dtype};
    use kvrelay_testing_handoff::allocations::measure;
    use pretty_assertions::assert_eq;

    use super::*;
    use crate::config::tests::resolve;
    use crate::secret::SECRET_VARIABLE;

    fn handle(connector: &str, address: &str) -> Handle {
        let key = CacheIdentity::new("m", Dtype::Bf16).fingerprint();
        let lease = LeaseRef {
            address: address.to_owned().try_into().unwrap(),
            incarnation: Nonce([1; 16]),
            id: Nonce([2; 16]),
        };
        Handle {
            transport: "TcpConnector".to_owned(),
            connector: connector.to_owned(),
            lease,
            tokens: 37,
            prefix: key,
            identity: key,
            placeholders: None,
            digests: Digests::default(),
            extent: Extent::default(),
        }
    }

    fn find(field: &str, settings: &HandoffSettings) -> Result<Handle, String> {
        Handle::find(
            &TransferParams::default().with_text(TransferParams::HANDLES, field),
            "second",
            settings,
        )
        .0
        .map_err(|error| error.to_string())
    }

    #[test]
    fn a_twin_finds_its_own_handle_or_else_the_first() {
        let settings = resolve("{}", &[]).unwrap();
        let (first, second) = (handle("first", "127.0.0.1:1"), handle("second", "127.0.0.1:2"));
        assert_eq!(
            find(&format!("{},junk,{}", first.sign(&settings), second.sign(&settings)), &settings),
            Ok(second)
        );
        assert_eq!(find(&format!("junk,{}", first.sign(&settings)), &settings), Ok(first));
    }

    #[test]
    fn placeholders_follow_the_fields_that_earlier_releases_read() {
        let settings = resolve("{}", &[]).unwrap();
        let plain = handle("first", "127.0.0.1:1");
        let with = |count| Handle {
            placeholders: Some(vec![Placeholder::new(3..12, [7; 80]); count]),
            ..plain.clone()
        };
        assert_eq!(find(&with(160).sign(&settings), &settings), Ok(with(160)));
        assert_eq!(find(&with(1000).sign(&settings), &settings), Ok(with(0)));

        let signed = URL_SAFE_NO_PAD.decode(&with(2).sign(&settings)["v1.".len()..]).unwrap();
        let body = &signed[..signed.len() - TAG_BYTES];
        assert_eq!(limits::decode::<Handle>(body).unwrap(), plain);
    }

    #[test]
    fn the_extent_follows_them_too() {
        let settings = resolve("{}", &[]).unwrap();
        let plain = handle("first", "127.0.0.1:1");
        let extent =
            Extent { windows: vec![(Retention::Window(8), 16)], shorter: vec![(30, plain.prefix)] };
        let extended = Handle { extent, ..plain.clone() };
        assert_eq!(find(&extended.sign(&settings), &settings), Ok(extended.clone()));

        let signed = URL_SAFE_NO_PAD.decode(&extended.sign(&settings)["v1.".len()..]).unwrap();
        assert_eq!(limits::decode::<Handle>(&signed[..signed.len() - TAG_BYTES]).unwrap(), plain);
    }

    #[test]
    fn no_changed_or_shortened_handle_is_accepted() {
        let settings = resolve("{}", &[]).unwrap();
        let text = handle("first", "127.0.0.1:1").sign(&settings);
        for place in 0..text.len() {
            let other = if &text[place..=place] == "A" { "B" } else { "A" };
            assert!(
                find(&format!("{}{other}{}", &text[..place], &text[place + 1..]), &settings)
                    .is_err()
            );
            assert!(find(&text[..place], &settings).is_err());
        }
        let error = find(&text.replacen("v1.", "v7.", 1), &settings).unwrap_err();
        assert_eq!(error, "the wire version is 7 on the prefiller and 1 on the decoder");
    }

    #[test]
    fn handles_are_refused_by_their_size_and_number_before_any_is_decoded() {
        let settings = resolve("{}", &[]).unwrap();
        let handle = handle("first", "127.0.0.1:1").sign(&settings);
        let padded = |bytes: usize| format!("{handle},{}", "x".repeat(bytes - handle.len() - 1));
        let repeated = |times| vec![&*handle; times].join(",");
        for (largest, too_large, refusal) in [
            (
                padded(MAX_FIELD_BYTES),
                padded(MAX_FIELD_BYTES + 1),
                "65537 bytes, and the most is 65536",
            ),
            (repeated(MAX_HANDLES), repeated(MAX_HANDLES + 1), "65 handles, and the most is 64"),
        ] {
            assert!(find(&largest, &settings).is_ok());
            let params = TransferParams::default().with_text(TransferParams::HANDLES, too_large);
            let ((found, spares), allocated) =
                measure(|| Handle::find(&params, "first", &settings));
            assert_eq!(found.unwrap_err().to_string(), format!("kvrelay_handle has {refusal}"));
            assert!(spares.is_empty() && allocated < 4096, "{allocated}");
        }
    }

    #[test]
    fn debug_output_has_only_the_start_of_the_lease_s_id() {
        let text = format!("{:?}", handle("first", "127.0.0.1:1"));
        assert!(text.contains("id: 0202… }"), "{text}");
    }

    #[test]
    fn a_client_cannot_choose_the_address() {
        let (open, guarded) = (
            resolve("{}", &[]).unwrap(),
            resolve("{}", &[(SECRET_VARIABLE, "sixteen-or-more-bytes")]).unwrap(),
        );
        let forged = handle("first", "elsewhere.example:80").sign(&open);
        assert_eq!(
            find(&forged, &open).unwrap_err(),
            "the handle points beyond loopback, and no shared secret is set"
        );
        assert_eq!(
            find(&forged, &guarded).unwrap_err(),
            "the handle is damaged, forged, or signed with another shared secret"
        );
    }
}
