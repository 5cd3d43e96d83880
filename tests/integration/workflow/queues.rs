//! Queue limits under racing workers. Nothing finishes during a race, so its outcome does not depend on timing.

use std::time::Duration;

use futures_util::future::join_all;

use super::flows::{Flows, Id, NewWorkflow, Queue};
use super::{App, SHARDS, in_queue};
use crate::support::Sql;

const WORKERS: usize = 5;
const KEYS: usize = 2 * SHARDS;
const PER_KEY: usize = 6;

/// Two keys on each shard, each with workflows in two partitions.
async fn app_with_backlog() -> (App, Flows) {
    let (app, mut flows) = App::start().await;
    for key in (0..SHARDS).flat_map(|shard| app.cluster.keys_on(shard).take(2)) {
        for n in 0..PER_KEY {
            let partition = Some(if n < 4 { "left" } else { "right" });
            flows.start(&Id::new(&key, &n.to_string()), NewWorkflow { partition, ..in_queue("q") }).await.unwrap();
        }
    }
    (app, flows)
}

/// All workers claim at once until none can claim more. Returns what they claimed.
async fn race(app: &App, queue: Queue) -> Vec<Id> {
    let mut workers = join_all((0..WORKERS).map(|_| app.connect())).await;
    let queue = Queue { name: "q", ..queue };
    let mut claimed = Vec::new();
    loop {
        let round = workers.iter_mut().zip(1..).map(async |(flows, n)| flows.dequeue(&queue, &format!("w{n}")).await);
        let before = claimed.len();
        claimed.extend(join_all(round).await.into_iter().filter_map(Result::unwrap));
        if claimed.len() == before {
            return claimed;
        }
    }
}

/// How many workflows run in each group.
async fn running_by(app: &App, columns: &str) -> Vec<String> {
    let sql = format!("SELECT count(*) FROM flow.status WHERE state = 'running' GROUP BY {columns}");
    app.router.connect().await.rows(&sql).await
}

async fn finish_all(flows: &mut Flows, ids: &[Id]) {
    for id in ids {
        flows.finish(id, "").await.unwrap();
    }
}

#[tokio::test]
async fn concurrency_holds_within_each_key_and_each_workflow_runs_once() {
    let (app, mut flows) = app_with_backlog().await;
    let queue = Queue { concurrency: Some(2), ..Queue::default() };
    for _ in 0..PER_KEY / 2 {
        let claimed = race(&app, queue).await;
        assert_eq!(claimed.len(), 2 * KEYS);
        assert_eq!(running_by(&app, "shard_key").await, ["2"; KEYS]);
        finish_all(&mut flows, &claimed).await;
    }
    assert_eq!(race(&app, queue).await, []);
}

#[tokio::test]
async fn a_partition_limit_holds_within_each_key() {
    let (app, _) = app_with_backlog().await;
    race(&app, Queue { partition_concurrency: Some(1), ..Queue::default() }).await;
    assert_eq!(running_by(&app, "shard_key, queue_partition").await, ["1"; 2 * KEYS]);
}

#[tokio::test]
async fn a_rate_holds_within_each_key_until_its_period_is_over() {
    let (app, mut flows) = app_with_backlog().await;
    let queue = Queue { rate: Some((2, Duration::from_secs(3600))), ..Queue::default() };
    for _ in 0..2 {
        let claimed = race(&app, queue).await;
        assert_eq!(running_by(&app, "shard_key").await, ["2"; KEYS]);
        finish_all(&mut flows, &claimed).await;
        assert_eq!(race(&app, queue).await, []);
        app.router.connect().await.run("UPDATE flow.status SET dequeued_at = dequeued_at - interval '1 hour'").await;
    }
}

#[tokio::test]
async fn a_workers_own_limit_holds_across_keys() {
    let (app, _) = app_with_backlog().await;
    let claimed = race(&app, Queue { worker_concurrency: Some(3), concurrency: Some(3), ..Queue::default() }).await;
    assert_eq!(running_by(&app, "worker").await, ["3"; WORKERS]);
    let stored = app.cluster.on_each("SELECT 1 FROM flow.status WHERE state = 'running'").await;
    assert!(stored.iter().all(|rows| !rows.is_empty()), "the claims should span the shards: {claimed:?}");
}
