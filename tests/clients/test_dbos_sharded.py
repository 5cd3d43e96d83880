"""What sharding could break, for both DBOS SDKs: four shards, and two workers that race through two routers."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from dbos_cluster import PROGRAMS, Cluster, query


@pytest.fixture(scope="module", params=PROGRAMS)
def cluster(request, demo, tmp_path_factory):
    with Cluster(demo.shard_urls[1], request.param, tmp_path_factory.mktemp("dbos")) as cluster:
        cluster.serve(cluster.new_databases(4))
        yield cluster


def fill(cluster, queue, options):
    """Enqueues a workflow for each entry. None runs yet, since the queue is not registered."""
    ids = cluster.new_ids(len(options))
    for id, each in zip(ids, options, strict=True):
        cluster.workers[0].call("enqueue", queue, id, each)
    return ids


def drain(cluster, queue, limits, options):
    ids = fill(cluster, queue, options)
    cluster.workers[0].call("register", queue, limits)
    cluster.await_success(ids)
    query(cluster.router_urls[0], f"DELETE FROM {cluster.schema}.queues WHERE name = %s", queue)
    return ids


def most_at_once(events):
    return max(itertools.accumulate(1 if event == "start" else -1 for event, _ in events))


def test_rows_are_spread_evenly(cluster):
    drain(cluster, "many", {"workerConcurrency": 20}, [{}] * 240)
    for table in ["workflow_status", "workflow_input", "workflow_output", "operation_outputs"]:
        counts = cluster.rows_per_shard(table)
        assert all(0.8 <= 4 * count / sum(counts) <= 1.2 for count in counts), (table, counts)


def test_a_workflow_and_its_child_need_only_their_own_shard(cluster):
    ids = cluster.new_ids(20)
    own = [id for id, shard in zip(ids, cluster.shards_of(ids), strict=True) if shard == 2]
    with cluster.down([0, 1, 3]):
        for id in own:
            cluster.workers[0].call("run", id)
    sql = f"SELECT count(*) FROM {cluster.schema}.workflow_status "
    sql += "WHERE status = 'SUCCESS' AND left(workflow_uuid, 36) = ANY (%s)"
    assert own and query(cluster.shard_urls[2], sql, own) == [(2 * len(own),)]


def test_priorities_hold(cluster):
    priorities = cluster.random.sample(range(1, 100), 12)
    ids = drain(cluster, "ordered", {"globalConcurrency": 1}, [{"priority": priority} for priority in priorities])
    in_order = [id for _, id in sorted(zip(priorities, ids, strict=True))]
    assert cluster.events(ids) == [(event, id) for id in in_order for event in ["start", "end"]]


def test_the_concurrency_limit_holds(cluster):
    ids = drain(cluster, "limited", {"globalConcurrency": 3}, [{}] * 30)
    assert most_at_once(cluster.events(ids)) <= 3


def test_the_rate_limit_holds(cluster):
    ids = drain(cluster, "paced", {"rateLimit": {"limitPerPeriod": 5, "periodSec": 1}}, [{}] * 20)
    sql = f"SELECT started_at_epoch_ms FROM {cluster.schema}.workflow_status WHERE workflow_uuid = ANY (%s) ORDER BY 1"
    starts = [start for (start,) in query(cluster.router_urls[0], sql, ids)]
    assert all(sixth - first >= 1000 for first, sixth in zip(starts, starts[5:], strict=False)), starts


@pytest.mark.parametrize("limits", [{"partitionConcurrency": 1}, {"partitionConcurrency": 2, "globalConcurrency": 3}])
def test_partition_limits_hold(cluster, limits):
    ids = drain(cluster, f"partitioned{len(limits)}", limits, [{"queuePartitionKey": f"p{n % 3}"} for n in range(24)])
    assert most_at_once(cluster.events(ids)) <= limits.get("globalConcurrency", 3)
    for partition in [ids[0::3], ids[1::3], ids[2::3]]:
        events = cluster.events(partition)
        assert most_at_once(events) <= limits["partitionConcurrency"]
        assert limits["partitionConcurrency"] > 1 or [id for event, id in events if event == "start"] == partition


def test_a_deduplication_id_is_unique_among_all_shards(cluster):
    fill(cluster, "unserved", [{"deduplicationID": "once"}])
    for id in cluster.new_ids(6):
        with pytest.raises(AssertionError, match="(?i)deduplicat"):
            cluster.workers[1].call("enqueue", "unserved", id, {"deduplicationID": "once"})


@pytest.mark.parametrize("down", [0, 3])
def test_a_queue_without_shared_limits_runs_while_a_shard_is_down(cluster, down):
    queue = f"available{down}"
    stranded = fill(cluster, queue, [{}] * 12)
    ids = cluster.new_ids(12)
    shards = dict(zip(stranded + ids, cluster.shards_of(stranded + ids), strict=True))
    assert down in [shards[id] for id in stranded]
    cluster.workers[0].call("register", queue, {"workerConcurrency": 0})
    later = [id for id in ids if shards[id] != down]
    # Each shard's copy is changed, since the router cannot write a reference table with a shard down.
    with cluster.down([down]):
        for id in later:
            cluster.workers[1].call("enqueue", queue, id, {})
        for url in cluster.shard_urls[:down] + cluster.shard_urls[down + 1 :]:
            query(url, f"UPDATE {cluster.schema}.queues SET worker_concurrency = 4 WHERE name = %s", queue)
        cluster.await_success([id for id in stranded if shards[id] != down] + later)
    query(cluster.shard_urls[down], f"UPDATE {cluster.schema}.queues SET worker_concurrency = 4 WHERE name = %s", queue)
    cluster.await_success(stranded)


@pytest.mark.parametrize("sdk", PROGRAMS)
def test_an_existing_database_is_resharded_while_workflows_run(sdk, demo, tmp_path):
    with Cluster(demo.shard_urls[2], sdk, tmp_path) as cluster, ThreadPoolExecutor(1) as background:
        [existing], ids = cluster.new_databases(1), cluster.new_ids(20)
        first = cluster.start_worker(existing, "first")
        first.call("enqueue", "unserved", *cluster.new_ids(1), {"deduplicationID": "once"})
        for id in ids:
            first.call("enqueue", "jobs", id, {"deduplicationID": id})
            first.call("send", id, "early")
        first.process.kill()

        cluster.serve([existing])
        cluster.workers[0].call("register", "jobs", {"globalConcurrency": 10})
        targets = cluster.new_databases(4)
        # The Python SDK always has a transaction open, which times out once clients have been held for 5 seconds.
        options = ["--yes", *(f"--to={url}" for url in targets)]
        resharding = background.submit(cluster.command, "reshard", *options)
        remaining = 20
        while remaining := remaining - resharding.done():
            ids += cluster.new_ids(1)
            cluster.workers[len(ids) % 2].call("enqueue", "jobs", ids[-1], {"deduplicationID": ids[-1]})
            cluster.workers[0].call("send", ids[-1], "early")
            time.sleep(0.1)
        resharding.result()
        cluster.await_success(ids)

        cluster.shard_urls = targets
        assert all(cluster.rows_per_shard("workflow_status"))
        cluster.workers[1].call("send", ids[0], "early")
        assert sum(cluster.rows_per_shard("notifications")) == len(ids)
        with pytest.raises(AssertionError, match="(?i)deduplicat"):
            cluster.workers[1].call("enqueue", "unserved", *cluster.new_ids(1), {"deduplicationID": "once"})
        # The SDK's trigger notifies, here on several shards in one transaction.
        sql = f"INSERT INTO {cluster.schema}.notifications (destination_uuid, topic, message) "
        query(cluster.router_urls[0], sql + "SELECT unnest(%s::text[]), '', ''", ids)
        cluster.command("verify")
