//! Jobs that fail or are cancelled, and executors that die, leave nothing behind.

use crate::local::{Cluster, eventually};
use crate::support::*;

/// It would run for hours, and soon spills.
const ENDLESS: &str = "SELECT count(*), max(n) FROM (SELECT a.label, b.id, count(*) AS n \
                       FROM events a, (SELECT id FROM events WHERE id < 50000) b GROUP BY 1, 2)";

#[tokio::test]
async fn a_job_that_cannot_fit_says_who_held_what_and_another_goes_on() {
    let cluster = cluster("", 2, "--vcores 2").await;
    let client = client(&cluster, "4", &[]).await;
    let too_large =
        "SELECT count(*), max(a.label || b.label) FROM events a JOIN events b USING (id)";
    let (failed, succeeded) = tokio::join!(rows(&client, too_large), rows(&client, GROUP_BY_LABEL));

    let message = failed.unwrap_err().to_string();
    for part in ["does not fit on executor number-", "Largest holders: ", "/job ", "HashJoinInput"]
    {
        assert!(message.contains(part), "{message}");
    }
    assert!(!message.contains('\\'), "{message}");
    assert_eq!(succeeded.unwrap(), answer(GROUP_BY_LABEL).await);
    assert_all_clean(&cluster).await;
}

#[tokio::test]
async fn a_cancelled_job_stops_and_frees_its_memory_and_its_files() {
    let cluster = cluster("", 2, "--vcores 1").await;
    let client = client(&cluster, "2", &[]).await;
    let cancel = async {
        let has_files = || cluster.executors.iter().any(|it| !named_spill_files(it).is_empty());
        eventually(async || has_files().then_some(()).ok_or("nothing spills".into())).await;
        let job = cluster.last_job().await;
        let mut reports = String::new();
        for executor in &cluster.executors {
            reports += &executor.process.get("/memory").await;
        }
        assert!(reports.contains(&format!("\n    job {job}: ")), "{reports}");
        assert!(reports.contains("\n      stage "), "{reports}");
        // The heap is metered, and so is what a scan reads on threads of its own.
        assert!(reports.contains("allocated") && reports.contains("file reads"), "{reports}");
        cluster.cancel(&job).await;
    };
    let (outcome, ()) = tokio::join!(rows(&client, ENDLESS), cancel);
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains("Cancelled"), "{message}");
    assert_all_clean(&cluster).await;

    let sql = "SELECT amount, count(*) FROM events WHERE id < 1000 GROUP BY 1 ORDER BY 1";
    assert_eq!(rows(&client, sql).await.unwrap(), answer(sql).await);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "spill files have names elsewhere")]
async fn a_job_outlives_an_executor_that_is_killed_while_it_spills() {
    let quick = "--executor-timeout-seconds 5 --expire-dead-executor-interval-seconds 1";
    let mut cluster = cluster(quick, 2, "--vcores 1 --executor-heartbeat-interval-seconds 1").await;
    // Ballista 55's adaptive planner cannot run a finished stage again, whichever executors it has.
    let settings = [
        ("ballista.planner.adaptive.enabled", "false"),
        ("ballista.client.io_retry_wait_time_ms", "100"),
    ];
    let client = client(&cluster, "2", &settings).await;
    let kill = async {
        let victim = first_to_spill(&cluster).await;
        cluster.executors[victim].process.kill();
        victim
    };
    let (result, victim) = tokio::join!(rows(&client, GROUP_BY_LABEL), kill);
    assert_eq!(result.unwrap(), answer(GROUP_BY_LABEL).await);

    let left = named_spill_files(&cluster.executors[victim]);
    assert!(left.is_empty(), "{left:?}");
    assert_clean(&cluster.executors[1 - victim]).await;
}

/// Waits until an executor has a spill file of an aggregation open, and returns its index.
async fn first_to_spill(cluster: &Cluster) -> usize {
    let mut found = None;
    eventually(async || {
        found = cluster.executors.iter().position(|it| !unnamed_spill_files(it).is_empty());
        found.map(drop).ok_or("no aggregation spills".into())
    })
    .await;
    found.unwrap()
}
