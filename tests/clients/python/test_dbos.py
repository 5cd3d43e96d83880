"""DBOS for Python, unmodified and sharded by the preset, with the router as its system database."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
from dbos import DBOS, SendMessage, SetWorkflowID

import dbos_app as app


@pytest.fixture(scope="module", autouse=True)
def killed_process(demo):
    """A first process creates the schema and dies in a workflow. Then this one launches."""
    first = subprocess.Popen([sys.executable, app.__file__, demo.url])
    try:
        assert first.wait(timeout=120) == -signal.SIGKILL
    finally:
        first.kill()
    app.launch(demo.url)
    yield first.pid
    DBOS.destroy()


def test_a_killed_workflow_is_recovered_without_repeating_its_step(killed_process):
    assert DBOS.retrieve_workflow("interrupted").get_result() == [killed_process, os.getpid()]


def test_a_workflow_runs_its_steps_once():
    results = []
    for _ in range(2):
        with SetWorkflowID("once"):
            results.append(app.two_tokens())
    assert results[0] == results[1] == [step["output"] for step in DBOS.list_workflow_steps("once")]


def test_child_workflows():
    assert app.quadruple(3) == 12


def test_a_queue_with_limits():
    queue = DBOS.register_queue("limited", global_concurrency=2, limiter={"limit": 100, "period": 1})
    handles = [queue.enqueue(app.double, n) for n in range(4)]
    assert [handle.get_result() for handle in handles] == [0, 2, 4, 6]


def test_events_and_messages():
    handle = DBOS.start_workflow(app.conversation)
    assert DBOS.get_event(handle.workflow_id, "question") == "name?"
    DBOS.send(handle.workflow_id, "Ada", "answer")
    assert handle.get_result() == "Ada"


def test_one_send_reaches_workflows_on_several_shards():
    handles = [DBOS.start_workflow(app.conversation) for _ in range(8)]
    DBOS.send_bulk([SendMessage(handle.workflow_id, "all", "answer") for handle in handles])
    assert [handle.get_result() for handle in handles] == ["all"] * 8


def test_workflows_are_enqueued_and_sent_messages_in_sql(demo):
    DBOS.register_queue("from-sql", polling_interval_sec=0.1)
    with psycopg.connect(demo.url, autocommit=True) as sql:
        enqueue = "SELECT dbos.enqueue_workflow('conversation', 'from-sql', deduplication_id => %s)"
        ids = [sql.execute(enqueue, [f"id{n}"]).fetchone()[0] for n in range(6)]
        with pytest.raises(psycopg.errors.UniqueViolation, match="DBOS queue duplicated"):
            sql.execute(enqueue, ["id0"])
        for id in ids:
            sql.execute("SELECT dbos.send_message(%s, '7', 'answer')", [id])
    assert [DBOS.retrieve_workflow(id).get_result() for id in ids] == [7] * 6


def test_streams():
    handle = DBOS.start_workflow(app.count_to, 3)
    assert list(DBOS.read_stream(handle.workflow_id, "numbers")) == [1, 2, 3]


def test_schedules():
    DBOS.create_schedule(schedule_name="every-second", workflow_fn=app.tick, schedule="* * * * * *", context="hello")
    assert app.ticks.get(timeout=90) == "hello"
    DBOS.delete_schedule("every-second")
    assert DBOS.list_schedules() == []


def test_cancel_and_resume():
    handle = DBOS.register_queue("stalled", limiter={"limit": 0, "period": 3600}).enqueue(app.double, 21)
    assert [queued.workflow_id for queued in DBOS.list_queued_workflows(queue_name="stalled")] == [handle.workflow_id]
    DBOS.cancel_workflow(handle.workflow_id)
    assert handle.get_status().status == "CANCELLED"
    DBOS.register_queue("moving")
    assert DBOS.resume_workflow(handle.workflow_id, queue_name="moving").get_result() == 42


def test_a_fork_keeps_earlier_steps_and_runs_later_ones_again():
    original = DBOS.start_workflow(app.two_tokens)
    first, second = original.get_result()
    forked = DBOS.fork_workflow(original.workflow_id, 2).get_result()
    assert forked[0] == first and forked[1] != second


def test_listing_in_pages():
    for n in range(5):
        with SetWorkflowID(f"listed-{n}"):
            app.double(n)
    page = DBOS.list_workflows(workflow_id_prefix="listed-", sort_desc=True, offset=1, limit=3)
    assert [(workflow.workflow_id, workflow.output) for workflow in page] == [(f"listed-{n}", 2 * n) for n in (3, 2, 1)]


def test_the_example_spreads_its_workflows(demo):
    example = Path(__file__).parents[3] / "examples/dbos/orders.py"
    url = demo.url.replace("postgres://", "postgresql://")
    assert "Fulfilled 100 orders worth 49500." in subprocess.check_output([sys.executable, example, url], text=True)
    demo.assert_spread("dbos.workflow_status WHERE application_name = 'orders'", 200)
