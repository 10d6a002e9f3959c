//! Edits the example scenarios, and runs the command on them.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use pretty_assertions::assert_eq;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) const TRANSPORTS: &[&str] = &[
    "TcpConnector",
    #[cfg(feature = "nixl")]
    "NixlConnector",
];

pub(crate) fn example_text(name: &str) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/scenarios");
    fs::read_to_string(folder.join(format!("{name}.json"))).unwrap()
}

/// An example scenario whose handoff, if it has one, goes over `transport`.
pub(crate) fn example(name: &str, transport: &str) -> Value {
    let text = example_text(name).replace("NixlConnector", transport);
    serde_json::from_str(&text.replace("TcpConnector", transport)).unwrap()
}

/// Sets the value at a JSON pointer, whose last key may be new.
pub(crate) fn with(mut scenario: Value, pointer: &str, value: Value) -> Value {
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    scenario.pointer_mut(parent).unwrap_or_else(|| panic!("no {parent}"))[key] = value;
    scenario
}

pub(crate) fn number(json: &Value, pointer: &str) -> u64 {
    json.pointer(pointer).and_then(Value::as_u64).unwrap_or_else(|| panic!("no {pointer}: {json}"))
}

/// How often a test repeats something: `default`, unless `variable` asks for a longer run.
pub(crate) fn count_from(variable: &str, default: u64) -> u64 {
    let count = std::env::var(variable).map_or(default, |text| text.parse().unwrap());
    assert!(count > 0, "{variable} is 0");
    count
}

/// A working directory that holds `scenario.json`.
pub(crate) struct Folder(TempDir);

impl Folder {
    pub(crate) fn new(scenario: impl ToString) -> Self {
        Self(TempDir::new().unwrap()).with_file("scenario.json", scenario.to_string())
    }

    pub(crate) fn with_file(self, name: &str, bytes: impl AsRef<[u8]>) -> Self {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
        self
    }

    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kvrelay"));
        self.prepare(command.args(arguments.split(' ')));
        command
    }

    /// Has `command` run here, in a process group of its own that its replicas will share.
    pub(crate) fn prepare<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.current_dir(&self.0).process_group(0)
    }

    pub(crate) fn kvrelay(&self, arguments: &str) -> Outcome {
        self.finish(&mut self.command(arguments))
    }

    /// Runs `command` to its end, and checks that no replica outlives it.
    pub(crate) fn finish(&self, command: &mut Command) -> Outcome {
        // With pipes, a replica that lived on would hang the test instead of failing it.
        let paths = ["stdout", "stderr"].map(|name| self.0.path().join(name));
        let [stdout, stderr] = paths.each_ref().map(|path| File::create(path).unwrap());
        let mut child = command.stdout(stdout).stderr(stderr).spawn().unwrap();
        let status = child.wait().unwrap().code();
        let had_survivors = kill_process_group(Pid::from_child(&child), Signal::KILL).is_ok();
        assert!(!had_survivors, "a replica outlived {command:?}");
        let [stdout, stderr] = paths.map(|path| fs::read_to_string(path).unwrap());
        Outcome { status, stdout, stderr }
    }
}

#[derive(Debug)]
pub(crate) struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Outcome {
    #[track_caller]
    pub(crate) fn text(&self) -> &str {
        assert_eq!(self.status, Some(0), "{}\n{}", self.stdout, self.stderr);
        &self.stdout
    }

    pub(crate) fn mentions(&self, text: &str) -> bool {
        self.stdout.contains(text) || self.stderr.contains(text)
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(self.text()).unwrap()
    }

    /// The report of a run in which no request failed, no byte was wrong and no block leaked.
    #[track_caller]
    pub(crate) fn sound_report(&self) -> Value {
        self.report_without(&["/requests/failed", "/bytes_wrong", "/blocks_leaked"])
    }

    /// The same, in which every handoff and load succeeded too.
    #[track_caller]
    pub(crate) fn flawless_report(&self) -> Value {
        self.report_without(&[
            "/requests/aborted",
            "/failed_loads",
            "/leases_expired",
            "/handoffs_missed",
            "/remote_prefills_missed",
        ]);
        self.sound_report()
    }

    #[track_caller]
    fn report_without(&self, counts: &[&str]) -> Value {
        let report = self.json();
        for count in counts {
            assert_eq!(number(&report, count), 0, "{count}: {report:#}\n{}", self.stderr);
        }
        report
    }

    #[track_caller]
    pub(crate) fn assert_refused(&self, causes: &[&str]) {
        let named = causes.iter().all(|cause| self.stderr.contains(cause));
        assert!(
            self.status == Some(2) && self.stdout.is_empty() && named,
            "expected a refusal with {causes:?}: {self:?}"
        );
    }
}

pub(crate) fn run(scenario: &Value) -> Outcome {
    Folder::new(scenario).kvrelay("run scenario.json --json")
}

/// Checks the decoder's tokens by source, with no local hit, and the bytes that it compared.
#[track_caller]
pub(crate) fn assert_figures(report: &Value, loaded: &[(&str, u64)], computed: u64, bytes: u64) {
    let external: u64 = loaded.iter().map(|(_, tokens)| tokens).sum();
    let expected = json!({
        "prompt_tokens": external + computed,
        "local_compute": computed,
        "local_cache_hit": 0,
        "external_kv_transfer": external,
        "by_connector": Value::from_iter(loaded.iter().copied()),
    });
    assert_eq!(report["engines"]["decode"], expected);
    assert_eq!(number(report, "/bytes_verified"), bytes, "bytes_verified with {loaded:?}");
}
