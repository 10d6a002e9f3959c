//! Works out which means other than TCP may connect UCX to a peer.
//!
//! UCX has no one-sided read over TCP. It emulates one with messages that the prefiller answers,
//! and aborts the prefiller if the decoder has died by then. So reads that UCX would emulate over
//! TCP take kvrelay's own TCP path instead.
//!
//! The rules here only exclude what is certainly absent. Where shared memory may or may not work,
//! the transport finds out by a trial read with emulation turned off.

use std::fs;
use std::path::Path;

use kvrelay_core::plan::Fabric;
use serde::{Deserialize, Serialize};

use crate::ucx_settings::UcxSettings;

/// The names in `UCX_TLS` that cannot read another process's memory.
const WITHOUT_READS: [&str; 5] = ["tcp", "self", "cuda_copy", "gdr_copy", "rocm_copy"];
/// The names in `UCX_TLS` that need no RDMA device.
const SHARED_MEMORY: [&str; 12] = [
    "sm", "shm", "mm", "posix", "sysv", "cma", "knem", "xpmem", "cuda", "cuda_ipc", "rocm",
    "rocm_ipc",
];
const HOST_MEMORY: [&str; 6] = ["mm", "posix", "sysv", "cma", "knem", "xpmem"];

/// What the system offers to UCX.
#[derive(Clone, Debug, Default)]
pub(crate) struct Hardware {
    boot_id: Option<String>,
    has_rdma: bool,
    has_multi_node_nvlink: bool,
    /// Ordinary network interfaces, which UCX uses only for TCP.
    interfaces: Vec<String>,
}

impl Hardware {
    pub(crate) fn detect() -> Self {
        Self {
            boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id").ok(),
            // A container sees the host's devices in /sys even when it cannot open them.
            has_rdma: entries("/dev/infiniband").iter().any(|name| name.starts_with("uverbs"))
                && !are_all_rdma_ports_down(),
            has_multi_node_nvlink: !entries("/dev/nvidia-caps-imex-channels").is_empty(),
            interfaces: entries("/sys/class/net"),
        }
    }
}

/// UCX uses only active ports. It is false where /sys lists none.
fn are_all_rdma_ports_down() -> bool {
    let ports = entries("/sys/class/infiniband").into_iter().flat_map(|device| {
        let folder = Path::new("/sys/class/infiniband").join(device).join("ports");
        entries(&folder).into_iter().map(move |port| folder.join(port).join("state"))
    });
    let states = Vec::from_iter(ports.map(fs::read_to_string));
    !states.is_empty()
        && states.iter().all(|state| state.as_ref().is_ok_and(|it| it.contains("DOWN")))
}

fn entries(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}

/// The means other than TCP that one agent may have. Peers get it in the agent's description.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Connectivity {
    /// The agent may have an RDMA device, or has a backend other than UCX.
    pub(crate) rdma: bool,
    /// Known only of this process's own agent.
    #[serde(skip)]
    only_ucx: bool,
    shared_memory: bool,
    /// `UCX_TLS` excludes CUDA IPC, or every kind of the host's shared memory.
    #[serde(default)]
    denies_cuda_ipc: bool,
    #[serde(default)]
    denies_host_memory: bool,
    multi_node_nvlink: bool,
    /// Identifies the machine. It is equal in all containers of one machine, and UCX uses it in the
    /// same way to recognise a local peer.
    boot_id: Option<String>,
}

/// How a decoder reads one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReadPath {
    /// Every read goes through NIXL.
    Nixl,
    /// Shared memory may work from host to host, or CUDA IPC from GPU to GPU.
    SharedMemory,
    /// UCX has nothing but TCP, for this reason.
    Tcp(&'static str),
}

impl Connectivity {
    pub(crate) fn new(ucx: &UcxSettings, only_ucx: bool, hardware: &Hardware) -> Self {
        let transports = ucx.get("TLS").unwrap_or("all");
        let is_limited_to = |names: &[&[&str]]| {
            transports.split(',').all(|name| names.iter().any(|names| names.contains(&name)))
        };
        let denies_rdma = transports
            .strip_prefix('^')
            .is_some_and(|denied| denied.split(',').any(|name| name == "ib"));
        let has_only_interfaces = ucx.get("NET_DEVICES").is_some_and(|devices| {
            devices.split(',').all(|name| hardware.interfaces.iter().any(|known| known == name))
        });
        let rdma_is_excluded =
            is_limited_to(&[&WITHOUT_READS, &SHARED_MEMORY]) || denies_rdma || has_only_interfaces;
        Self {
            rdma: !only_ucx || (hardware.has_rdma && !rdma_is_excluded),
            only_ucx,
            shared_memory: !is_limited_to(&[&WITHOUT_READS]),
            denies_cuda_ipc: !ucx.allows(&["cuda", "cuda_ipc"]),
            denies_host_memory: !HOST_MEMORY.iter().any(|name| ucx.allows(&["sm", "shm", name])),
            multi_node_nvlink: hardware.has_multi_node_nvlink,
            boot_id: hardware.boot_id.clone(),
        }
    }

    /// Chooses how to read from `peer`. A peer of the first release sends no connectivity, and is
    /// assumed to have the same as this agent.
    pub(crate) fn path_to(&self, peer: Option<&Self>) -> ReadPath {
        let peer = peer.unwrap_or(self);
        if self.rdma && peer.rdma {
            ReadPath::Nixl
        } else if !(self.shared_memory && peer.shared_memory) {
            ReadPath::Tcp("UCX_TLS leaves UCX only TCP between the two engines")
        } else if !self.is_local(peer) && !self.shares_nvlink(peer) {
            ReadPath::Tcp(
                "the prefiller is on another machine, and UCX has no RDMA device on one side",
            )
        } else {
            ReadPath::SharedMemory
        }
    }

    /// The link that UCX takes to `peer`, given whether this agent's pools and the peer's are on a GPU.
    ///
    /// NIXL has no call that tells. Without RDMA and without emulation, a read can succeed in no other
    /// way. With RDMA this follows UCX's ranking, which puts memory of the same machine first.
    pub(crate) fn fabric_to(
        &self,
        peer: Option<&Self>,
        on_gpu: [bool; 2],
        may_be_tcp: bool,
    ) -> Fabric {
        let has_rdma = self.path_to(peer) == ReadPath::Nixl;
        let is_certain = if has_rdma { self.only_ucx && peer.is_some() } else { !may_be_tcp };
        let peer = peer.unwrap_or(self);
        let (is_local, shares_memory) =
            (self.is_local(peer), self.shared_memory && peer.shared_memory);
        match on_gpu {
            _ if !is_certain => Fabric::Descriptors,
            [true, true] if has_rdma && (self.denies_cuda_ipc || peer.denies_cuda_ipc) => {
                Fabric::Rdma
            }
            [false, false] if has_rdma && (self.denies_host_memory || peer.denies_host_memory) => {
                Fabric::Rdma
            }
            [true, true] if shares_memory && (is_local || self.shares_nvlink(peer)) => {
                Fabric::CudaIpc
            }
            [false, false] if shares_memory && is_local => Fabric::SharedMemory,
            _ if has_rdma => Fabric::Rdma,
            // Staged reads from a host to a GPU's host. All others fall back to TCP.
            _ => Fabric::SharedMemory,
        }
    }

    /// Whether `peer` may be on this machine.
    fn is_local(&self, peer: &Self) -> bool {
        self.boot_id.as_ref().zip(peer.boot_id.as_ref()).is_none_or(|(ours, theirs)| ours == theirs)
    }

    fn shares_nvlink(&self, peer: &Self) -> bool {
        self.multi_node_nvlink && peer.multi_node_nvlink
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ucx_settings::tests::settings;

    fn connectivity(machine: &str, has_rdma: bool, variables: &[(&str, &str)]) -> Connectivity {
        let hardware = Hardware {
            boot_id: Some(machine.to_owned()),
            has_rdma,
            has_multi_node_nvlink: false,
            interfaces: vec!["lo".to_owned(), "eth0".to_owned()],
        };
        Connectivity::new(&settings("{}", false, variables), true, &hardware)
    }

    #[test]
    fn rdma_counts_unless_a_setting_certainly_excludes_it() {
        for (variable, value, rdma) in [
            ("UCX_TLS", "all", true),
            ("UCX_TLS", "rc,cuda_copy,tcp", true),
            ("UCX_TLS", "a_future_transport,tcp", true),
            ("UCX_TLS", "^cuda_ipc,tcp", true),
            ("UCX_TLS", "^ib", false),
            ("UCX_TLS", "tcp,sm,cuda", false),
            ("UCX_NET_DEVICES", "all", true),
            ("UCX_NET_DEVICES", "eth0,mlx5_0:1", true),
            ("UCX_NET_DEVICES", "^eth0", true),
            ("UCX_NET_DEVICES", "lo,eth0", false),
        ] {
            assert_eq!(
                connectivity("a", true, &[(variable, value)]).rdma,
                rdma,
                "{variable}={value}"
            );
            assert!(!connectivity("a", false, &[(variable, value)]).rdma);
        }
    }

    #[test]
    fn tcp_is_chosen_only_where_ucx_has_nothing_else() {
        let (plain, rdma) = (connectivity("a", false, &[]), connectivity("a", true, &[]));
        let tcp_only = connectivity("a", true, &[("UCX_TLS", "tcp,cuda_copy")]);
        assert_eq!(rdma.path_to(Some(&connectivity("b", true, &[]))), ReadPath::Nixl);
        assert_eq!(rdma.path_to(None), ReadPath::Nixl);
        for (decoder, prefiller) in [(&plain, Some(&plain)), (&rdma, Some(&plain)), (&plain, None)]
        {
            assert_eq!(decoder.path_to(prefiller), ReadPath::SharedMemory);
        }
        let elsewhere = connectivity("b", false, &[]);
        for (decoder, prefiller) in [
            (&plain, Some(&elsewhere)),
            (&rdma, Some(&elsewhere)),
            (&rdma, Some(&tcp_only)),
            (&tcp_only, None),
        ] {
            assert!(
                matches!(decoder.path_to(prefiller), ReadPath::Tcp(_)),
                "{decoder:?} {prefiller:?}"
            );
        }
    }

    #[test]
    fn another_backend_and_multi_node_nvlink_are_left_to_nixl() {
        let ucx = settings("{}", false, &[]);
        assert_eq!(
            Connectivity::new(&ucx, false, &Hardware::default()).path_to(None),
            ReadPath::Nixl
        );
        let linked =
            |machine| Connectivity { multi_node_nvlink: true, ..connectivity(machine, false, &[]) };
        assert_eq!(linked("a").path_to(Some(&linked("b"))), ReadPath::SharedMemory);
    }

    #[test]
    fn the_fabric_follows_from_the_machines_and_where_the_pools_are() {
        let fabric = |has_rdma, peer, on_gpu, may_be_tcp| {
            let [ours, theirs] = ["a", peer].map(|machine| connectivity(machine, has_rdma, &[]));
            ours.fabric_to(Some(&theirs), on_gpu, may_be_tcp)
        };
        for has_rdma in [false, true] {
            assert_eq!(fabric(has_rdma, "a", [true; 2], false), Fabric::CudaIpc);
            assert_eq!(fabric(has_rdma, "a", [false; 2], false), Fabric::SharedMemory);
        }
        assert_eq!(fabric(true, "a", [true, false], true), Fabric::Rdma);
        assert_eq!(fabric(true, "b", [true; 2], true), Fabric::Rdma);
        assert_eq!(fabric(false, "a", [true; 2], true), Fabric::Descriptors);
        for (transports, on_gpu) in
            [("^cuda_ipc", true), ("rc,cuda_copy", true), ("rc", false), ("^sm", false)]
        {
            let limited = connectivity("a", true, &[("UCX_TLS", transports)]);
            assert_eq!(
                connectivity("a", true, &[]).fabric_to(Some(&limited), [on_gpu; 2], false),
                Fabric::Rdma
            );
        }
    }
}
