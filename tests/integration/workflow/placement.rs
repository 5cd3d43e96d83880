//! A workflow lives on the shard of its key.

use std::time::Duration;

use super::flows::{Id, NewWorkflow};
use super::{App, SHARDS, in_queue, with_input};
use crate::support::{eventually, patiently};

#[tokio::test]
async fn each_operation_on_a_workflow_touches_its_shard_alone() {
    let (app, mut flows) = App::start().await;
    for shard in 0..SHARDS {
        let id = app.id_on(shard, "w");
        assert!(app.only_on(shard, flows.start(&id, with_input("in"))).await);
        assert_eq!(app.only_on(shard, flows.step(&id, 1, || "first".to_owned())).await, "first");
        assert_eq!(app.only_on(shard, flows.step(&id, 1, || "again".to_owned())).await, "first");
        app.only_on(shard, flows.send(&id, "topic", "hello")).await;
        assert_eq!(app.only_on(shard, flows.receive(&id, "topic")).await, "hello");
        app.only_on(shard, flows.set_event(&id, "phase", "one")).await;
        assert_eq!(app.only_on(shard, flows.get_event(&id, "phase")).await, "one");
        app.only_on(shard, flows.write_stream(&id, "log", "a")).await;
        app.only_on(shard, flows.write_stream(&id, "log", "b")).await;
        assert_eq!(app.only_on(shard, flows.read_stream(&id, "log")).await, ["a", "b"]);
        app.only_on(shard, flows.cancel(&id)).await;
        assert_eq!(app.only_on(shard, flows.retrieve(&id)).await.state, "cancelled");
        assert!(flows.step(&id, 2, String::new).await.is_err());
    }
}

#[tokio::test]
async fn all_rows_of_a_workflow_lie_on_one_shard() {
    let (app, mut flows) = App::start().await;
    for shard in 0..SHARDS {
        let id = app.id_on(shard, "w");
        flows.start(&id, with_input("in")).await.unwrap();
        flows.step(&id, 1, String::new).await.unwrap();
        flows.send(&id, "topic", "").await.unwrap();
        flows.set_event(&id, "phase", "").await.unwrap();
        flows.write_stream(&id, "log", "").await.unwrap();
        flows.finish(&id, "out").await.unwrap();
    }
    let own_keys: Vec<_> = (0..SHARDS).map(|shard| vec![app.cluster.key_on(shard)]).collect();
    for table in ["status", "inputs", "outputs", "steps", "events", "messages", "streams"] {
        assert_eq!(app.cluster.on_each(&format!("SELECT shard_key FROM flow.{table}")).await, own_keys, "{table}");
    }
}

#[tokio::test]
async fn one_id_under_two_keys_is_two_workflows() {
    let (app, mut flows) = App::start().await;
    // Two of the keys share a shard, and the third does not.
    let keys = app.cluster.keys_on(0).take(2).chain([app.cluster.key_on(1)]);
    let ids: Vec<_> = keys.map(|key| Id::new(&key, "same")).collect();
    for id in &ids {
        assert!(flows.start(id, with_input(&id.key)).await.unwrap());
        assert!(!flows.start(id, with_input("again")).await.unwrap());
    }
    flows.cancel(&ids[0]).await.unwrap();
    flows.finish(&ids[1], "out").await.unwrap();
    for (id, state) in ids.iter().zip(["cancelled", "done", "running"]) {
        let workflow = flows.retrieve(id).await.unwrap();
        assert_eq!((workflow.input.as_str(), workflow.state.as_str()), (id.key.as_str(), state));
    }
}

#[tokio::test]
async fn a_direct_child_has_its_parents_key_and_an_enqueued_child_any() {
    let (app, mut flows) = App::start().await;
    let (parent, far) = (app.id_on(1, "parent"), app.id_on(2, "far"));
    flows.start(&parent, with_input("")).await.unwrap();
    assert_eq!(app.only_on(1, flows.start_child(&parent, "near", "")).await.key, parent.key);
    app.only_on(2, flows.start(&far, NewWorkflow { parent: Some(&parent), ..in_queue("q") })).await;
    let children = app.cluster.on_each("SELECT workflow_id FROM flow.status WHERE parent_id = 'parent'").await;
    assert_eq!(children, [vec![], vec!["parent.near"], vec!["far"]]);
}

#[tokio::test]
async fn a_scheduled_workflow_has_its_schedules_key_and_starts_once() {
    let (app, mut flows) = App::start().await;
    for shard in 0..SHARDS {
        flows.schedule(&app.cluster.key_on(shard), "hourly", "q", Duration::from_secs(3600)).await.unwrap();
    }
    let mut rival = app.connect().await;
    let (first, second) = tokio::try_join!(flows.fire_schedules(), rival.fire_schedules()).unwrap();
    assert_eq!(first.len() + second.len(), SHARDS);
    let expected: Vec<_> = (0..SHARDS).map(|shard| vec![format!("{}|hourly-1", app.cluster.key_on(shard))]).collect();
    assert_eq!(app.cluster.on_each("SELECT shard_key, workflow_id FROM flow.status").await, expected);
}

#[tokio::test]
async fn a_trigger_on_any_shard_wakes_a_waiting_workflow() {
    let (app, mut flows) = App::start().await;
    let waiter = app.connect().await;
    for shard in 0..SHARDS {
        let id = app.id_on(shard, "w");
        flows.start(&id, with_input("")).await.unwrap();
        app.cluster.forget_statements().await;
        let has_looked_in = async |table| !app.cluster.shards_that_ran(table).await.is_empty();
        let wait =
            async { (waiter.receive(&id, "topic").await.unwrap(), waiter.get_event(&id, "phase").await.unwrap()) };
        let wake = async {
            eventually("it finds no message", async || has_looked_in(r"flow\.messages").await).await;
            flows.send(&id, "topic", "hello").await.unwrap();
            eventually("it finds no event", async || has_looked_in(r"flow\.events").await).await;
            flows.set_event(&id, "phase", "two").await.unwrap();
        };
        let ((message, event), ()) = patiently("a wake-up", async { tokio::join!(wait, wake) }).await;
        assert_eq!([message, event], ["hello", "two"]);
    }
}
