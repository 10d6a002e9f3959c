//! Handoffs between two network namespaces that a veth pair joins, with the shared secret.
//!
//! Each test runs itself again as the decoder, in namespaces of its own, and the decoder does the
//! same for the prefiller. That needs `unshare`, `mount` and `ip`, and root or unprivileged user
//! namespaces. Neither namespace has a route to anything else, and names come from a hosts file.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use kvrelay::connector::Status;
use kvrelay::{Stack, TransferParams};
use kvrelay_testing_handoff::engine::{Engine, MODEL, prompt};
use serde_json::json;

const ROLE: &str = "KVRELAY_TEST_ROLE";
const FOLDER: &str = "KVRELAY_TEST_FOLDER";
/// Sets the prefiller's lines apart from the test runner's.
const MARK: &str = "prefiller says: ";
const FIRST_PORT: usize = 5600;

/// A connector, and its `ucx_tcp_emulation`.
const CONNECTORS: [(&str, Option<bool>); 3] =
    [("TcpConnector", None), ("NixlConnector", None), ("NixlConnector", Some(true))];

#[derive(Clone, Copy)]
struct End {
    /// What the engine binds and advertises.
    host: &'static str,
    /// The arguments of `ip address add`.
    address: &'static str,
}

#[derive(Clone, Copy)]
struct Network {
    prefiller: End,
    decoder: End,
    /// Otherwise the prefiller gets a boot id of its own, by which UCX too tells machines apart.
    is_one_machine: bool,
}

const IPV4: Network = Network {
    prefiller: End { host: "192.0.2.1", address: "192.0.2.1/24" },
    decoder: End { host: "192.0.2.2", address: "192.0.2.2/24" },
    is_one_machine: false,
};

#[test]
fn by_ipv4() {
    play_role("by_ipv4", IPV4);
}

#[test]
fn by_ipv6() {
    let prefiller = End { host: "2001:db8::1", address: "2001:db8::1/64 nodad" };
    let decoder = End { host: "2001:db8::2", address: "2001:db8::2/64 nodad" };
    play_role("by_ipv6", Network { prefiller, decoder, ..IPV4 });
}

#[test]
fn by_host_name() {
    let prefiller = End { host: "prefiller.test", ..IPV4.prefiller };
    let decoder = End { host: "decoder.test", ..IPV4.decoder };
    play_role("by_host_name", Network { prefiller, decoder, ..IPV4 });
}

#[test]
fn on_one_machine_nixl_still_uses_shared_memory() {
    let network = Network { is_one_machine: true, ..IPV4 };
    play_role("on_one_machine_nixl_still_uses_shared_memory", network);
}

fn play_role(test: &str, network: Network) {
    let folder = || PathBuf::from(env::var_os(FOLDER).unwrap());
    match env::var(ROLE).as_deref() {
        Ok("decoder") => be_decoder(test, network, &folder()),
        Ok("prefiller") => be_prefiller(network, &folder()),
        _ => start_decoder(test),
    }
}

fn in_new_namespaces(test: &str, role: &str, options: &[&str]) -> Command {
    let mut command = Command::new("unshare");
    command.args(options).args(["--net", "--mount"]).arg(env::current_exe().unwrap());
    command.args([&format!("tests::namespaces::{test}"), "--exact", "--nocapture"]);
    command.env(ROLE, role).env_remove("UCX_NET_DEVICES").env_remove("UCX_TLS");
    command
}

fn start_decoder(test: &str) {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("secret", "a-secret-of-sixteen-bytes-or-more"),
        ("hosts", "192.0.2.1 prefiller.test\n192.0.2.2 decoder.test\n"),
        ("nsswitch.conf", "hosts: files\n"),
        ("boot_id", "0a1b2c3d-0000-4000-8000-000000000001\n"),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let output = in_new_namespaces(test, "decoder", &["--map-root-user"])
        .env(FOLDER, folder.path())
        .output()
        .expect("this test needs `unshare`, from util-linux");
    let [out, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(out.contains("running 1 test"), "this test needs root or user namespaces: {errors}");
    assert!(output.status.success(), "{out}{errors}");
}

#[track_caller]
fn run(program: &str, arguments: &str) {
    let status = Command::new(program).args(arguments.split(' ')).status();
    assert!(
        status.as_ref().is_ok_and(|status| status.success()),
        "{program} {arguments}: {status:?}"
    );
}

#[track_caller]
fn replace_file(path: &str, with: &Path) {
    assert!(Command::new("mount").arg("--bind").arg(with).arg(path).status().unwrap().success());
}

/// Returns when both ends of the veth pair are up, since UCX skips an interface that is not.
fn bring_up(link: &str, end: End) {
    // UCX lists the interfaces in /sys, which shows those of the namespace that mounted it.
    run("mount", "-t sysfs sysfs /sys");
    run("ip", &format!("address add dev {link} {}", end.address));
    run("ip", "link set lo up");
    run("ip", &format!("link set {link} up"));
    let deadline = Instant::now() + Duration::from_secs(60);
    while fs::read_to_string(format!("/sys/class/net/{link}/operstate")).unwrap() != "up\n" {
        assert!(Instant::now() < deadline, "{link} has not come up");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn engine(case: usize, role: &str, end: End, peers: &[String], folder: &Path) -> Engine {
    let (connector, emulation) = CONNECTORS[case];
    let mut extra = json!({
        "bind_host": end.host,
        "port": FIRST_PORT + case,
        "peers": peers,
        "shared_secret_file": folder.join("secret"),
    });
    if let Some(emulation) = emulation {
        extra["ucx_tcp_emulation"] = emulation.into();
    }
    let config =
        json!({"kv_connector": connector, "kv_role": role, "kv_connector_extra_config": extra});
    Engine::with_stack(MODEL, &Stack::from_json(&config.to_string(), &MODEL.describe().0).unwrap())
}

fn be_prefiller(network: Network, folder: &Path) {
    if !network.is_one_machine {
        replace_file("/proc/sys/kernel/random/boot_id", &folder.join("boot_id"));
    }
    let mut decoder_lines = std::io::stdin().lines();
    let mut say_and_wait = |text: &str| {
        println!("{MARK}{text}");
        decoder_lines.next().expect("the decoder has ended").unwrap();
    };
    say_and_wait("its namespace is there");
    bring_up("prefill0", network.prefiller);
    for case in 0..CONNECTORS.len() {
        let mut prefiller = engine(case, "kv_producer", network.prefiller, &[], folder);
        say_and_wait(&prefiller.endpoint());
        say_and_wait(&prefiller.prefill(prompt(1)).to_json());
        prefiller.until_unpinned();
        assert_eq!(prefiller.counter("leases_expired"), 0);
        say_and_wait("the lease has ended");
    }
}

fn be_decoder(test: &str, network: Network, folder: &Path) {
    // The prefiller's mount namespace starts as a copy of this one.
    replace_file("/etc/hosts", &folder.join("hosts"));
    replace_file("/etc/nsswitch.conf", &folder.join("nsswitch.conf"));
    let mut command = in_new_namespaces(test, "prefiller", &[]);
    let mut prefiller = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = prefiller.stdin.take().unwrap();
    let mut lines = BufReader::new(prefiller.stdout.take().unwrap()).lines();
    let mut go_on = || writeln!(input).unwrap();
    let mut hear = || {
        let said = lines.find_map(|line| Some(line.unwrap().split_once(MARK)?.1.to_owned()));
        said.expect("the prefiller has ended")
    };

    hear();
    run("ip", &format!("link add decode0 type veth peer name prefill0 netns {}", prefiller.id()));
    go_on();
    bring_up("decode0", network.decoder);
    for (case, (connector, emulation)) in CONNECTORS.into_iter().enumerate() {
        println!("{connector} with ucx_tcp_emulation {emulation:?}");
        let mut decoder = engine(case, "kv_consumer", network.decoder, &[hear()], folder);
        decoder.until(|decoder| (decoder.status() == Status::Healthy).then_some(()));
        go_on();
        let params = TransferParams::from_json(&hear());
        assert_eq!(params.text("remote_host"), Ok(Some(network.prefiller.host)));
        // It compares every byte that was loaded.
        assert_eq!(decoder.decode(prompt(1), &params), 39);
        let falls_back =
            connector == "NixlConnector" && emulation.is_none() && !network.is_one_machine;
        assert_one_handoff(&decoder, connector, falls_back);
        decoder.until_unpinned();
        go_on();
        hear();
        drop(decoder);
        go_on();
    }
    let status = prefiller.wait().unwrap();
    assert!(status.success(), "the prefiller ended with {status}");
}

#[track_caller]
fn assert_one_handoff(decoder: &Engine, connector: &str, falls_back: bool) {
    let usage = decoder.scheduler.stats().usage;
    assert_eq!((usage.local_compute, usage.local_cache_hit), (1, 0));
    assert_eq!(Vec::from_iter(usage.by_connector), [(connector.to_owned(), 39)]);
    assert_eq!(decoder.counter("bytes_loaded"), 39 * MODEL.token_bytes() as u64);
    let over_tcp = if falls_back { decoder.counter("bytes_pulled") } else { 0 };
    assert_eq!(decoder.counter("bytes_pulled_over_tcp"), over_tcp);
    let health = decoder.scheduler.health();
    assert_eq!(health.connectors[0].remarks.len(), usize::from(falls_back), "{health:?}");
}
