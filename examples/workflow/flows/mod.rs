//! A small durable-workflow library in plain Postgres SQL. It knows nothing of shards: it only names a workflow's
//! key in every statement about that workflow.

mod list;
mod queue;
mod signals;

use std::error::Error;

use futures_util::{StreamExt, stream};
use tokio::sync::broadcast;
use tokio_postgres::{AsyncMessage, Client, GenericClient, NoTls};

pub use list::Filter;
pub use queue::Queue;

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// A workflow is named by its key and its ID together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Id {
    pub key: String,
    pub id: String,
}

impl Id {
    pub fn new(key: &str, id: &str) -> Self {
        Self { key: key.to_owned(), id: id.to_owned() }
    }
}

#[derive(Default)]
pub struct NewWorkflow<'a> {
    pub name: &'a str,
    pub input: &'a str,
    /// Without a queue, it is running from the start.
    pub queue: Option<&'a str>,
    pub partition: Option<&'a str>,
    pub parent: Option<&'a Id>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Workflow {
    pub state: String,
    pub input: String,
    pub output: Option<String>,
}

/// One connection to the system database.
pub struct Flows {
    client: Client,
    /// `key/id` of each workflow that gets a message or sets an event.
    wakes: broadcast::Receiver<String>,
}

impl Flows {
    pub async fn connect(url: &str) -> Result<Self> {
        let (client, mut connection) = tokio_postgres::connect(url, NoTls).await?;
        let (waker, wakes) = broadcast::channel(64);
        tokio::spawn(async move {
            let mut messages = stream::poll_fn(|context| connection.poll_message(context));
            while let Some(Ok(message)) = messages.next().await {
                if let AsyncMessage::Notification(notification) = message {
                    waker.send(notification.payload().to_owned()).ok();
                }
            }
        });
        client.batch_execute("LISTEN flow").await?;
        Ok(Self { client, wakes })
    }

    pub async fn create_schema(&self) -> Result<()> {
        Ok(self.client.batch_execute(include_str!("../schema.sql")).await?)
    }

    /// Starts or enqueues a workflow. Returns false, and changes nothing, if it exists.
    pub async fn start(&mut self, id: &Id, new: NewWorkflow<'_>) -> Result<bool> {
        let transaction = self.client.transaction().await?;
        let is_new = insert(&transaction, id, new).await?;
        transaction.commit().await?;
        Ok(is_new)
    }

    /// A direct child takes its parent's key. To give it another, enqueue it with `start`.
    pub async fn start_child(&mut self, parent: &Id, name: &str, input: &str) -> Result<Id> {
        let child = Id::new(&parent.key, &format!("{}.{name}", parent.id));
        self.start(&child, NewWorkflow { name, input, parent: Some(parent), ..NewWorkflow::default() }).await?;
        Ok(child)
    }

    /// Does the work and records its output, unless an earlier run of the workflow already has.
    pub async fn step(&self, id: &Id, step: i32, work: impl FnOnce() -> String) -> Result<String> {
        let look = "SELECT w.state, s.output FROM flow.status w
                    LEFT JOIN flow.steps s ON (s.shard_key, s.workflow_id, s.step) = (w.shard_key, w.workflow_id, $3)
                    WHERE w.shard_key = $1 AND w.workflow_id = $2";
        let row = self.client.query_one(look, &[&id.key, &id.id, &step]).await?;
        match (row.get(0), row.get(1)) {
            ("cancelled", _) => Err("the workflow was cancelled".into()),
            (_, Some(output)) => Ok(output),
            (_, None) => {
                let (record, output) = ("INSERT INTO flow.steps VALUES ($1, $2, $3, $4)", work());
                self.client.execute(record, &[&id.key, &id.id, &step, &output]).await?;
                Ok(output)
            }
        }
    }

    pub async fn finish(&mut self, id: &Id, output: &str) -> Result<()> {
        let transaction = self.client.transaction().await?;
        let end =
            "UPDATE flow.status SET state = 'done' WHERE shard_key = $1 AND workflow_id = $2 AND state = 'running'";
        if transaction.execute(end, &[&id.key, &id.id]).await? == 1 {
            transaction.execute("INSERT INTO flow.outputs VALUES ($1, $2, $3)", &[&id.key, &id.id, &output]).await?;
        }
        Ok(transaction.commit().await?)
    }

    pub async fn cancel(&self, id: &Id) -> Result<()> {
        let sql =
            "UPDATE flow.status SET state = 'cancelled' WHERE shard_key = $1 AND workflow_id = $2 AND state <> 'done'";
        self.client.execute(sql, &[&id.key, &id.id]).await?;
        Ok(())
    }

    pub async fn retrieve(&self, id: &Id) -> Result<Workflow> {
        let sql = "SELECT state, input, output FROM flow.status
                   JOIN flow.inputs USING (shard_key, workflow_id) LEFT JOIN flow.outputs USING (shard_key, workflow_id)
                   WHERE shard_key = $1 AND workflow_id = $2";
        let row = self.client.query_one(sql, &[&id.key, &id.id]).await?;
        Ok(Workflow { state: row.get(0), input: row.get(1), output: row.get(2) })
    }
}

async fn insert(transaction: &impl GenericClient, Id { key, id }: &Id, new: NewWorkflow<'_>) -> Result<bool> {
    let NewWorkflow { name, input, queue, partition, parent } = new;
    let state = if queue.is_some() { "enqueued" } else { "running" };
    let (parent_key, parent_id) = parent.map(|parent| (&parent.key, &parent.id)).unzip();
    let sql =
        "INSERT INTO flow.status (shard_key, workflow_id, name, state, queue, queue_partition, parent_key, parent_id)
               VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING";
    if transaction.execute(sql, &[key, id, &name, &state, &queue, &partition, &parent_key, &parent_id]).await? == 0 {
        return Ok(false);
    }
    transaction.execute("INSERT INTO flow.inputs VALUES ($1, $2, $3)", &[key, id, &input]).await?;
    if let Some(queue) = queue {
        transaction.execute("INSERT INTO flow.queues VALUES ($1, $2) ON CONFLICT DO NOTHING", &[key, &queue]).await?;
    }
    Ok(true)
}
