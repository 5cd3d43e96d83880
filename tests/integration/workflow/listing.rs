//! Lists cover every shard, in order and in pages.

use super::flows::{Filter, Flows, Id, NewWorkflow};
use super::{App, SHARDS, with_input};

/// Makes workflows that take turns over the shards. Every second is queued, and every fifth is a child of `parent`.
async fn populate(app: &App, flows: &mut Flows, parent: &Id) -> Vec<Id> {
    let ids: Vec<_> = (0..30).map(|n| app.id_on(n % SHARDS, &format!("w{n}"))).collect();
    for (n, id) in ids.iter().enumerate() {
        let (queue, parent) = ((n % 2 == 0).then_some("q"), (n % 5 == 0).then_some(parent));
        flows.start(id, NewWorkflow { queue, parent, ..with_input("") }).await.unwrap();
    }
    ids
}

async fn in_pages_of_four(flows: &Flows, filter: Filter<'_>) -> Vec<Id> {
    let mut listed = Vec::new();
    loop {
        let page = flows.list(filter, listed.last(), 4).await.unwrap();
        let length = page.len();
        assert!(length <= 4);
        listed.extend(page);
        if length < 4 {
            return listed.into_iter().map(|workflow| workflow.id).collect();
        }
    }
}

fn every(step: usize, ids: &[Id]) -> Vec<Id> {
    ids.iter().step_by(step).cloned().collect()
}

#[tokio::test]
async fn workflows_and_queued_workflows_are_listed_from_all_shards_in_order() {
    let (app, mut flows) = App::start().await;
    let ids = populate(&app, &mut flows, &app.id_on(0, "parent")).await;
    assert_eq!(in_pages_of_four(&flows, Filter::default()).await, ids);
    assert_eq!(in_pages_of_four(&flows, Filter { queued_in: Some("q"), ..Filter::default() }).await, every(2, &ids));
}

#[tokio::test]
async fn a_list_is_filtered_by_key_on_one_shard_and_by_parent_key_on_all() {
    let (app, mut flows) = App::start().await;
    let parent = app.id_on(0, "parent");
    let ids = populate(&app, &mut flows, &parent).await;

    let by_key = Filter { key: Some(&ids[1].key), ..Filter::default() };
    assert_eq!(app.only_on(1, async { Ok(in_pages_of_four(&flows, by_key).await) }).await, every(3, &ids[1..]));
    assert_eq!(in_pages_of_four(&flows, Filter { queued_in: Some("q"), ..by_key }).await, every(6, &ids[4..]));

    let by_parent = Filter { parent_key: Some(&parent.key), ..Filter::default() };
    assert_eq!(in_pages_of_four(&flows, by_parent).await, every(5, &ids));
    assert_eq!(in_pages_of_four(&flows, Filter { queued_in: Some("q"), ..by_parent }).await, every(10, &ids));
}
