//! The parameters of NIXL's UCX backend, and the UCX settings that follow from them.

use std::collections::BTreeMap;

use crate::NixlConfig;

/// The backend parameter that holds UCX's settings, as `NAME=value,NAME=value` without the prefix
/// `UCX_`. If a name appears twice, the last value counts.
const ENGINE_CONFIG: &str = "engine_config";
/// The UCX setting that allows it to emulate a read with messages that the peer answers.
const EMULATION: &str = "PROTO_EMULATION_ENABLE";
/// The backend parameter that gives NIXL a pool of threads, each with endpoints of its own.
const THREADS: &str = "num_threads";

pub(crate) struct UcxSettings {
    params: BTreeMap<String, String>,
    variables: BTreeMap<String, String>,
}

impl UcxSettings {
    pub(crate) fn from_environment(config: &NixlConfig, loopback_only: bool) -> Self {
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Self::new(config, loopback_only, variables)
    }

    fn new(
        config: &NixlConfig,
        loopback_only: bool,
        variables: impl Iterator<Item = (String, String)>,
    ) -> Self {
        let variables = variables
            .filter_map(|(name, value)| Some((name.strip_prefix("UCX_")?.to_owned(), value)));
        let mut settings =
            Self { params: config.ucx_backend_params.clone(), variables: variables.collect() };
        // Without a bound, UCX's registration cache can leak. vLLM sets the same one.
        settings.set_default("RCACHE_MAX_UNRELEASED", "1024");
        if let Some(threads) = config.num_threads {
            settings.params.entry(THREADS.to_owned()).or_insert(threads.get().to_string());
        }
        if loopback_only {
            // By default UCX listens on every network device.
            settings.set_default("NET_DEVICES", "lo");
        }
        settings
    }

    /// What NIXL's UCX backend is created with.
    pub(crate) fn params(&self) -> &BTreeMap<String, String> {
        &self.params
    }

    /// The value that UCX gets for `name`. As in NIXL, an environment variable overrides
    /// `engine_config`.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        let configured = || {
            let settings = self.params.get(ENGINE_CONFIG)?.rsplit(',');
            settings.filter_map(|setting| setting.split_once('=')).find(|(key, _)| *key == name)
        };
        self.variables.get(name).map(String::as_str).or_else(|| Some(configured()?.1))
    }

    /// Sets the defaults for a cache in a GPU's memory.
    pub(crate) fn tune_for_a_gpu(&mut self) {
        // Without NVLink, UCX would refuse to read over CUDA IPC, and TCP is 100 times slower (vllm#52607).
        self.set_default("CUDA_IPC_ENABLE_GET_ZCOPY", "on");
    }

    /// How many posting threads NIXL starts.
    pub(crate) fn threads(&self) -> u64 {
        self.params.get(THREADS).and_then(|text| text.trim().parse().ok()).unwrap_or(0)
    }

    /// Whether `UCX_TLS` allows a transport that goes by any of `names`.
    pub(crate) fn allows(&self, names: &[&str]) -> bool {
        let transports = self.get("TLS").unwrap_or("all");
        let is_in = |list: &str| list.split(',').any(|name| name == "all" || names.contains(&name));
        transports.strip_prefix('^').map_or_else(|| is_in(transports), |denied| !is_in(denied))
    }

    /// The number of descriptors from which a read goes to NIXL's posting threads, if it has any.
    pub(crate) fn split_size(&self) -> Option<usize> {
        let number = |name: &str| self.params.get(name).map(|text| text.trim().parse().ok());
        let has_threads = number(THREADS).is_some_and(|threads| threads != Some(0));
        has_threads.then(|| number("split_batch_size").map_or(1024, |size| size.unwrap_or(0)))
    }

    /// Makes a read that UCX would have to emulate fail before anything is sent.
    pub(crate) fn forbid_emulation(&mut self) {
        self.set_default(EMULATION, "n");
    }

    pub(crate) fn may_emulate(&self) -> bool {
        let is_no = |value: &str| ["n", "no", "off", "0"].contains(&&*value.to_ascii_lowercase());
        !self.get(EMULATION).is_some_and(is_no)
    }

    /// Only emulation over TCP is dangerous. If `UCX_TLS` lacks `tcp`, UCX can emulate only over
    /// shared memory, which is harmless.
    pub(crate) fn may_emulate_over_tcp(&self) -> bool {
        self.allows(&["tcp"]) && self.may_emulate()
    }

    /// Whether UCX cancels all of an endpoint's operations when one of them fails.
    pub(crate) fn handles_peer_failure(&self) -> bool {
        self.params.get("ucx_error_handling_mode").is_none_or(|mode| mode == "peer")
    }

    /// Sets a value that the operator's `engine_config` and environment variables override.
    fn set_default(&mut self, name: &str, value: &str) {
        let settings = self.params.entry(ENGINE_CONFIG.to_owned()).or_default();
        settings.insert_str(0, &format!("{name}={value},"));
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use kvrelay_core::config::Json;

    use super::*;

    pub(crate) fn settings(
        params: &str,
        loopback_only: bool,
        variables: &[(&str, &str)],
    ) -> UcxSettings {
        let json = Json::parse(&format!(r#"{{"ucx_backend_params": {params}}}"#)).unwrap();
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        UcxSettings::new(&json.try_into().unwrap(), loopback_only, variables)
    }

    #[test]
    fn other_ucx_settings_keep_it_on_loopback_and_keep_its_registration_cache_bounded() {
        let given = |loopback_only| {
            settings(r#"{"engine_config": "TLS=tcp"}"#, loopback_only, &[]).params()[ENGINE_CONFIG]
                .clone()
        };
        assert_eq!(given(true), "NET_DEVICES=lo,RCACHE_MAX_UNRELEASED=1024,TLS=tcp");
        assert_eq!(given(false), "RCACHE_MAX_UNRELEASED=1024,TLS=tcp");
    }

    #[test]
    fn a_gpu_reads_over_cuda_ipc_and_has_no_posting_threads_unless_told_otherwise() {
        let for_a_gpu = |params| {
            let mut ucx = settings(params, false, &[]);
            ucx.tune_for_a_gpu();
            (ucx.get("CUDA_IPC_ENABLE_GET_ZCOPY") == Some("on"), ucx.split_size())
        };
        assert_eq!(for_a_gpu("{}"), (true, None));
        let told = r#"{"num_threads": "4", "engine_config": "CUDA_IPC_ENABLE_GET_ZCOPY=auto"}"#;
        assert_eq!(for_a_gpu(told), (false, Some(1024)));
        assert_eq!(
            for_a_gpu(r#"{"num_threads": "4", "split_batch_size": "64"}"#),
            (true, Some(64))
        );
    }

    #[test]
    fn ucx_emulates_over_tcp_only_if_its_transports_include_tcp() {
        for (transports, over_tcp) in [
            ("all", true),
            ("^cma", true),
            ("sm,tcp", true),
            ("posix,self", false),
            ("^tcp", false),
        ] {
            let ucx = settings("{}", false, &[("UCX_TLS", transports)]);
            assert_eq!(ucx.may_emulate_over_tcp(), over_tcp, "{transports}");
        }
    }

    #[test]
    fn a_variable_overrides_the_config_which_overrides_a_default() {
        let params = r#"{"engine_config": "NET_DEVICES=eth0"}"#;
        let variables = [("UCX_NET_DEVICES", "eth1")];
        assert_eq!(settings("{}", true, &[]).get("NET_DEVICES"), Some("lo"));
        assert_eq!(settings(params, true, &[]).get("NET_DEVICES"), Some("eth0"));
        assert_eq!(settings(params, true, &variables).get("NET_DEVICES"), Some("eth1"));
    }
}
