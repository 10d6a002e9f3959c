//! The handle: our one field in `kv_transfer_params`. It comes through an untrusted client.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use kvrelay_core::connector::{Placeholder, RequestView};
use kvrelay_core::{Digests, Key, Result, TransferParams, ensure, error};
use serde::{Deserialize, Serialize};

use crate::config::Settings;
use crate::secret::{Nonce, Purpose, TAG_BYTES};
use crate::wire::{Address, VERSION, is_loopback, limits};

/// For all the handles of a stack together.
pub(crate) const MAX_FIELD_BYTES: usize = 64 << 10;
/// As many as a stack can have connectors.
pub(crate) const MAX_HANDLES: usize = 64;
/// About 160 of vLLM's pictures. Three such handles fit the field.
const MAX_PLACEHOLDER_BYTES: usize = 15 << 10;

/// Where a lease is kept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LeaseRef {
    pub(crate) address: Address,
    /// New whenever the prefiller starts, resets or moves its memory.
    pub(crate) incarnation: Nonce,
    pub(crate) lease: Nonce,
}

/// Names a lease and says what it covers. It never names blocks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Handle {
    pub(crate) transport: String,
    /// The name of the connector that made it, which tells twins apart.
    pub(crate) connector: String,
    pub(crate) at: LeaseRef,
    /// The lease has what a request needs to resume after this many tokens.
    pub(crate) tokens: u32,
    /// This and `identity` leave out the digests, so that engines with and without them pair.
    pub(crate) prefix: Key,
    pub(crate) identity: Key,
    /// The prompt's placeholders, if it has any. The list is empty if they are too many to carry.
    /// With `digests`, it follows the other fields as a value that earlier releases do not read.
    #[serde(skip)]
    pub(crate) placeholders: Option<Vec<Placeholder>>,
    #[serde(skip)]
    pub(crate) digests: Digests,
}

impl Handle {
    /// `v<wire version>.<body and tag in base64>`
    pub(crate) fn sign(&self, settings: &Settings) -> String {
        let mut body = encode(self);
        if self.placeholders.is_some() || !self.digests.is_empty() {
            let placeholders = self
                .placeholders
                .as_deref()
                .map(|list| if encode(list).len() <= MAX_PLACEHOLDER_BYTES { list } else { &[] });
            body.extend(encode(&(placeholders, &self.digests)));
        }
        Self::sign_body(body, settings)
    }

    /// Whether `request` starts with the prompt that this handle was made for.
    pub(crate) fn is_for(&self, request: &RequestView) -> bool {
        request.key_without_digests(self.tokens) == Some(self.prefix)
    }

    /// Checks that the prefiller had the weights and the adapter that `request` runs with.
    pub(crate) fn check_digests(&self, request: &RequestView) -> Result<()> {
        self.digests.check_agrees(request.digests(), ["the prefiller", "the decoder"])
    }

    /// The placeholders with which `request` is the prompt that this handle was made for. There
    /// are none if it has other tokens, or another salt or adapter.
    pub(crate) fn placeholders_for(&self, request: &RequestView) -> Option<Vec<Placeholder>> {
        let is_ours = |request: &RequestView| self.is_for(request);
        let own = request.placeholders();
        let Some(listed) = &self.placeholders else { return is_ours(request).then_some(own) };
        let Some(last) = listed.last() else {
            // Any token may be one of the unlisted placeholders.
            let anywhere = Placeholder::new(0..request.prompt_len(), []);
            return Some(if is_ours(request) { own } else { vec![anywhere] });
        };
        let was_appended = |placeholder: &&Placeholder| {
            let start = placeholder.tokens.start;
            start >= self.tokens && start > last.tokens.start
        };
        let theirs: Vec<_> =
            listed.iter().chain(own.iter().filter(was_appended)).cloned().collect();
        let fits = if theirs == own {
            is_ours(request)
        } else {
            is_ours(&request.with_placeholders(request.id(), &theirs))
        };
        fits.then_some(theirs)
    }

    pub(crate) fn sign_body(mut bytes: Vec<u8>, settings: &Settings) -> String {
        bytes.extend(settings.secrets.tags(Purpose::Handle, &bytes)[0]);
        format!("v{VERSION}.{}", URL_SAFE_NO_PAD.encode(bytes))
    }

    /// The handle in `params` that is meant for the connector `name`, and the genuine others.
    pub(crate) fn find(
        params: &TransferParams,
        name: &str,
        settings: &Settings,
    ) -> (Result<Self>, Vec<Self>) {
        let mut handles: Vec<_> = match Self::field(params) {
            Ok(field) => field.split(',').map(|text| Self::verify(text, settings)).collect(),
            Err(error) => vec![Err(error)],
        };
        handles.sort_by_key(|handle| {
            handle.as_ref().map_or((true, true, true), |handle| {
                (false, handle.transport != settings.transport, handle.connector != name)
            })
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

    /// Nothing is parsed before the tag is found good.
    fn verify(text: &str, settings: &Settings) -> Result<Self> {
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
        let signed = settings.secrets.signer(Purpose::Handle, body, tag).is_some();
        ensure!(
            signed,
            Protocol,
            "the handle is damaged, forged, or signed with another shared secret"
        );

        let handle = Self::decode(body).map_err(|_| malformed())?;
        let reachable = settings.secrets.are_set() || is_loopback(&handle.at.address.host);
        ensure!(
            reachable,
            Protocol,
            "the handle points beyond loopback, and no shared secret is set"
        );
        Ok(handle)
    }

    fn decode(body: &[u8]) -> Result<Self, rmp_serde::decode::Error> {
        let mut decoder = rmp_serde::Deserializer::new(body);
        // It refuses the level that takes its count to 0.
        decoder.set_max_depth(limits::MAX_NESTING + 1);
        let mut handle = Self::deserialize(&mut decoder)?;
        if !decoder.get_ref().is_empty() {
            (handle.placeholders, handle.digests) = Deserialize::deserialize(&mut decoder)?;
        }
        Ok(handle)
    }
}

fn encode(value: &(impl Serialize + ?Sized)) -> Vec<u8> {
    rmp_serde::to_vec(value).unwrap_or_default()
}

pub(crate) fn check_transport(peer: &str, settings: &Settings) -> Result<()> {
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
    use pretty_assertions::assert_eq;

    use super::*;
    use crate::config::tests::resolve;
    use crate::secret::SECRET_VARIABLE;

    fn handle(connector: &str, address: &str) -> Handle {
        let key = CacheIdentity::new("m", Dtype::Bf16).fingerprint();
        let at = LeaseRef {
            address: address.to_owned().try_into().unwrap(),
            incarnation: Nonce([1; 16]),
            lease: Nonce([2; 16]),
        };
        Handle {
            transport: "TcpConnector".to_owned(),
            connector: connector.to_owned(),
            at,
            tokens: 37,
            prefix: key,
            identity: key,
            placeholders: None,
            digests: Digests::default(),
        }
    }

    fn find(field: &str, settings: &Settings) -> Result<Handle, String> {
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
