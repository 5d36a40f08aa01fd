//! The options of the ready executor, and the example.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::local::Cluster;
use crate::support::*;

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "it reads the table of sockets in /proc")]
async fn it_listens_on_loopback_only() {
    let cluster = cluster("", 1, "").await;
    let process = &cluster.executors[0].process;
    let proc = process.proc();

    crate::local::eventually(async || {
        let open = process.open_files();
        let read = |table| fs::read_to_string(proc.join(table)).unwrap_or_default();
        let tables = read("net/tcp") + &read("net/tcp6");
        let sockets = tables.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        let is_ours = |inode| open.contains(&format!("socket:[{inode}]").into());
        let listening = sockets.filter(|fields| fields[3] == "0A" && is_ours(fields[9]));
        let hosts = Vec::from_iter(listening.map(|fields| fields[1].split(':').next().unwrap()));
        (hosts == ["0100007F"; 3]).then_some(()).ok_or(format!("{hosts:?}"))
    })
    .await;
}

#[tokio::test]
async fn the_stock_memory_options_set_the_limit() {
    let mut cluster = Cluster::start("").await;
    for options in ["--memory-pool-size 2GB", "--memory-limit 0", "", "--memory-pool-fraction 0.35"]
    {
        cluster.add(ours(), options).await;
    }
    let mut limits = Vec::new();
    for executor in &cluster.executors {
        limits.push(executor.accounts().await[0]["hard_limit"].as_u64());
    }
    assert_eq!(limits[..2], [Some(2_000_000_000), None]);
    assert!(limits[2].unwrap().abs_diff(2 * limits[3].unwrap()) <= 2, "{limits:?}");
}

#[tokio::test]
async fn a_small_limit_lowers_the_default_vcores_but_not_those_that_are_asked_for() {
    for (options, vcores) in [("", 1), ("--vcores 3", 3), ("--concurrent-tasks 5", 5)] {
        let cluster = cluster("", 1, options).await;
        assert_eq!(mentions(&cluster, &format!("(default: available CPU cores): {vcores}\n")), 1);
    }
}

#[test]
fn a_bad_limit_is_refused_with_its_cause() {
    for (limit, cause) in [("64", "at least 1MiB"), ("lots", "invalid byte size")] {
        let output = ours().args(["--memory-limit", limit]).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && message.contains(cause), "{message}");
    }
}

#[test]
fn the_example_prints_a_result_and_both_reports() {
    let examples = Path::new(env!("CARGO_BIN_EXE_memctx-executor")).with_file_name("examples");
    let output = Command::new(examples.join("cluster"))
        .args(["--scale", "0.001", "SELECT count(DISTINCT l_orderkey) FROM lineitem"])
        .output()
        .expect("`cargo test` builds the example, unless it is given a test target");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.contains("| 1500 "), "{text}");
    assert_eq!(text.matches("hard limit 32 MiB").count(), 2, "{text}");
}
