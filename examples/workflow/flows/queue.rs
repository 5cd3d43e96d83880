//! Queues and schedules. A queue's limits hold within each key, so that one shard alone can enforce them.

use std::time::Duration;

use super::{Flows, Id, NewWorkflow, Result, insert};

/// A limit of None is no limit.
#[derive(Clone, Copy, Default)]
pub struct Queue {
    pub name: &'static str,
    /// How many of a key's workflows may run at once.
    pub concurrency: Option<i64>,
    /// The same, for each partition of a key.
    pub partition_concurrency: Option<i64>,
    /// How many of a key's workflows may start within any such period.
    pub rate: Option<(i64, Duration)>,
    /// How many workflows one worker may run at once, over all keys.
    pub worker_concurrency: Option<i64>,
}

const LOAD: &str = "
    SELECT count(*) FILTER (WHERE state = 'running'),
           count(*) FILTER (WHERE dequeued_at > clock_timestamp() - make_interval(secs => $3))
    FROM flow.status WHERE shard_key = $1 AND queue = $2";

const CLAIM: &str = "
    UPDATE flow.status SET state = 'running', worker = $3, dequeued_at = clock_timestamp()
    WHERE shard_key = $1 AND workflow_id = (
        SELECT workflow_id FROM flow.status waiting
        WHERE shard_key = $1 AND queue = $2 AND state = 'enqueued' AND $4 > (
            SELECT count(*) FROM flow.status other
            WHERE (other.shard_key, other.queue, other.queue_partition, other.state)
                = (waiting.shard_key, waiting.queue, waiting.queue_partition, 'running'))
        ORDER BY created_at LIMIT 1 FOR UPDATE SKIP LOCKED)
    RETURNING workflow_id";

impl Flows {
    /// Claims a workflow that the limits allow, trying first the key that has waited longest.
    pub async fn dequeue(&mut self, queue: &Queue, worker: &str) -> Result<Option<Id>> {
        let own = "SELECT count(*) FROM flow.status WHERE queue = $1 AND state = 'running' AND worker = $2";
        if is_reached(queue.worker_concurrency, self.client.query_one(own, &[&queue.name, &worker]).await?.get(0)) {
            return Ok(None);
        }
        let keys = "SELECT shard_key FROM flow.status WHERE queue = $1 AND state = 'enqueued'
                    GROUP BY shard_key ORDER BY min(created_at)";
        for row in self.client.query(keys, &[&queue.name]).await? {
            if let Some(id) = self.dequeue_from(row.get(0), queue, worker).await? {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    async fn dequeue_from(&mut self, key: &str, queue: &Queue, worker: &str) -> Result<Option<Id>> {
        let transaction = self.client.transaction().await?;
        let lock = "SELECT 1 FROM flow.queues WHERE shard_key = $1 AND queue = $2 FOR NO KEY UPDATE SKIP LOCKED";
        if transaction.query_opt(lock, &[&key, &queue.name]).await?.is_none() {
            return Ok(None);
        }
        let (starts, period) = queue.rate.unzip();
        let load = transaction.query_one(LOAD, &[&key, &queue.name, &period.unwrap_or_default().as_secs_f64()]).await?;
        if is_reached(queue.concurrency, load.get(0)) || is_reached(starts, load.get(1)) {
            return Ok(None);
        }
        let per_partition = queue.partition_concurrency.unwrap_or(i64::MAX);
        let claimed = transaction.query_opt(CLAIM, &[&key, &queue.name, &worker, &per_partition]).await?;
        transaction.commit().await?;
        Ok(claimed.map(|row| Id::new(key, row.get(0))))
    }

    /// Its first run is due at once.
    pub async fn schedule(&self, key: &str, name: &str, queue: &str, period: Duration) -> Result<()> {
        let sql = "INSERT INTO flow.schedules VALUES ($1, $2, $3, make_interval(secs => $4)) ON CONFLICT DO NOTHING";
        self.client.execute(sql, &[&key, &name, &queue, &period.as_secs_f64()]).await?;
        Ok(())
    }

    /// Enqueues a run of each due schedule, under the schedule's key.
    pub async fn fire_schedules(&mut self) -> Result<Vec<Id>> {
        let advance = "UPDATE flow.schedules SET next_at = next_at + period, runs = runs + 1
                       WHERE shard_key = $1 AND name = $2 AND next_at <= now() RETURNING queue, name || '-' || runs";
        let mut fired = Vec::new();
        for due in self.client.query("SELECT shard_key, name FROM flow.schedules WHERE next_at <= now()", &[]).await? {
            let (key, name): (&str, &str) = (due.get(0), due.get(1));
            let transaction = self.client.transaction().await?;
            // No row means that another worker was first.
            if let Some(run) = transaction.query_opt(advance, &[&key, &name]).await? {
                let id = Id::new(key, run.get(1));
                insert(&transaction, &id, NewWorkflow { name, queue: run.get(0), ..NewWorkflow::default() }).await?;
                fired.push(id);
            }
            transaction.commit().await?;
        }
        Ok(fired)
    }
}

fn is_reached(limit: Option<i64>, count: i64) -> bool {
    limit.is_some_and(|limit| count >= limit)
}
