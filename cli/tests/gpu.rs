//! `kvrelay gpu`, against a STAND-IN for CUDA's driver. No GPU takes part.

#![cfg(feature = "cuda")]

#[path = "../../devices/cuda/tests/stand_in/build.rs"]
mod stand_in;

use std::process::{Command, Output};

use serde_json::Value;

fn gpu(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvrelay"));
    command.arg("gpu").args(arguments.split_whitespace()).env_remove("KVRELAY_SEED");
    command
}

fn on_the_stand_in(arguments: &str) -> Command {
    let mut command = gpu(arguments);
    // NIXL would take it for the real driver.
    command.env("LD_LIBRARY_PATH", stand_in::folder()).env("KVRELAY_NIXL_LIBRARY", "/absent");
    // Times on the stand-in mean nothing, so they must not turn a path off.
    command.env("KVRELAY_CUDA_BATCHES", "1").env("KVRELAY_CUDA_KERNEL", "1");
    command.env_remove("CUDA_VISIBLE_DEVICES");
    command
}

#[track_caller]
fn refusal(output: Output) -> String {
    assert_eq!(output.status.code(), Some(2), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn it_runs_the_cases_and_the_benchmark_and_says_what_it_left_out() {
    let output = on_the_stand_in("--json --mib 1 --only k07").output().unwrap();
    assert_eq!(output.status.code(), Some(0), "{output:?}");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["device"], "GPU 0, a stand-in that is no GPU, CUDA 13.0");
    let rows = report["bandwidth"].as_array().unwrap();
    assert_eq!(rows.iter().filter(|row| row["bytes_wrong"] == 0).count(), 10);
    let paths =
        report["fast_paths"].as_array().unwrap().iter().filter(|path| path["on_for_loads"] == true);
    assert!(paths.map(|path| path["name"].as_str().unwrap()).eq(["batches", "kernel"]), "{report}");
    let [ran @ .., nixl] = &report["connectors"].as_array().unwrap()[..] else { panic!() };
    for connector in ran {
        let cases = connector["ran"]["cases"].as_array().unwrap();
        let verified: u64 = cases.iter().filter_map(|case| case["bytes_verified"].as_u64()).sum();
        assert!(connector["ran"]["failed"] == 0 && verified > 0, "{connector}");
    }
    assert_eq!((ran.len(), nixl["absent"].is_string()), (3, true), "{nixl}");
}

#[test]
fn a_driver_that_copies_wrongly_fails_the_benchmark_and_the_cases() {
    let mut command = on_the_stand_in("--mib 1 --only k07_a_prompt_hits_again");
    let output = command.env("STAND_IN_FAULT", "copy_loses_a_byte").output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(report.contains("wrong bytes") && report.contains("0 passed, 1 failed"), "{report}");
}

#[test]
fn a_wrong_fast_path_is_reported_and_the_cases_pass_without_it() {
    for (fault, path) in [("batch_loses_a_run", "batches"), ("kernel_loses_a_tile", "kernel")] {
        let mut command = on_the_stand_in("--json --mib 1 --only k07_a_prompt_hits_again");
        let output = command.env("STAND_IN_FAULT", fault).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let all = |list: &str| report[list].as_array().unwrap().iter();
        assert!(all("fast_paths").all(|it| it["on_for_loads"] == (it["name"] != path)), "{report}");
        assert!(all("bandwidth").all(|row| row["bytes_wrong"] == 0), "{report}");
        let mut tiers = all("connectors").take(2).map(|it| &it["ran"]);
        assert!(tiers.all(|ran| ran["passed"] == 1 && ran["failed"] == 0), "{report}");
    }
}

#[test]
fn a_missing_gpu_is_an_error_that_says_so() {
    let hidden = on_the_stand_in("").env("CUDA_VISIBLE_DEVICES", "-1").output().unwrap();
    let cause = "error: CUDA has no usable GPU: cuInit failed with CUDA_ERROR_NO_DEVICE\n";
    assert_eq!(refusal(hidden), cause);

    // With whatever driver this machine has, or none.
    let error = refusal(gpu("--ordinal 4000").output().unwrap());
    let causes = ["cannot load CUDA's driver", "CUDA has no usable GPU", "there is no GPU 4000"];
    assert!(causes.iter().any(|cause| error.contains(cause)), "{error}");
}
