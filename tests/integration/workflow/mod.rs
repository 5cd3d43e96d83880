//! The workflow example, driven through the router: what an application may rely on when its tables have a key.

#[path = "../../../examples/workflow/flows/mod.rs"]
mod flows;
mod listing;
mod placement;
mod queues;

use self::flows::{Flows, Id, NewWorkflow};
use crate::support::{Cluster, Config, Router};

const SHARDS: usize = 3;

struct App {
    router: Router,
    cluster: Cluster,
}

impl App {
    /// The application, with its schema made through the router, and a first connection.
    async fn start() -> (Self, Flows) {
        let cluster = Cluster::new(SHARDS).await;
        let app = Self { router: Router::start(Config::new(&cluster)).await, cluster };
        let flows = app.connect().await;
        flows.create_schema().await.unwrap();
        (app, flows)
    }

    async fn connect(&self) -> Flows {
        Flows::connect(&self.router.url()).await.unwrap()
    }

    fn id_on(&self, shard: usize, id: &str) -> Id {
        Id::new(&self.cluster.key_on(shard), id)
    }

    /// Does the operation, which must run on this shard and no other.
    async fn only_on<T>(&self, shard: usize, operation: impl Future<Output = flows::Result<T>>) -> T {
        self.cluster.forget_statements().await;
        let result = operation.await.unwrap();
        assert_eq!(self.cluster.shards_that_ran(r"\mflow\.").await, [shard]);
        result
    }
}

fn with_input(input: &str) -> NewWorkflow<'_> {
    NewWorkflow { name: "test", input, ..NewWorkflow::default() }
}

fn in_queue(queue: &str) -> NewWorkflow<'_> {
    NewWorkflow { queue: Some(queue), ..with_input("") }
}
