"""DBOS for Python, unmodified and unsharded, with the router as its system database."""

import os
import signal
import subprocess
import sys

import pytest
from dbos import DBOS, SetWorkflowID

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


def test_a_killed_workflow_is_recovered_without_repeating_its_step(demo, killed_process):
    assert DBOS.retrieve_workflow("interrupted").get_result() == [killed_process, os.getpid()]
    demo.assert_unsharded("dbos.workflow_status")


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
