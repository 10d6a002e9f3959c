use serde::{Deserialize, Serialize};

/// The machine or container that a process runs in, for checking budgets of host memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Machine {
    /// The host name.
    pub name: String,
    /// The bytes of memory that its processes may use, or `u64::MAX` where the system does not tell.
    pub memory: u64,
}

impl Machine {
    /// The machine that this process runs in.
    pub fn current() -> Self {
        let container_limit = std::fs::read_to_string("/sys/fs/cgroup/memory.max")
            .ok()
            .and_then(|text| text.trim().parse().ok());
        let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self { name, memory: physical_memory().min(container_limit.unwrap_or(u64::MAX)) }
    }
}

#[cfg(target_os = "linux")]
fn physical_memory() -> u64 {
    let info = rustix::system::sysinfo();
    u64::try_from(u128::from(info.totalram) * u128::from(info.mem_unit)).unwrap_or(u64::MAX)
}

#[cfg(not(target_os = "linux"))]
fn physical_memory() -> u64 {
    u64::MAX
}
