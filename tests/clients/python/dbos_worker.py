"""A DBOS worker that test_dbos_sharded.py drives: a JSON list on a line of stdin is a call, and gets a line in reply.

node/dbos-worker.js is the same in TypeScript's SDK.
"""

import json
import os
import sys
import time

from dbos import DBOS, SetEnqueueOptions, SetWorkflowID

URL, SCHEMA, EXECUTOR, LOG = sys.argv[1:]


def note(event, workflow_id):
    with open(LOG, "a") as log:
        log.write(f"{event} {workflow_id}\n")


@DBOS.step()
def work(workflow_id):
    note("start", workflow_id)
    time.sleep(0.03)
    note("end", workflow_id)


@DBOS.workflow()
def job():
    work(DBOS.workflow_id)


@DBOS.workflow()
def parent():
    job()


def run(workflow_id):
    with SetWorkflowID(workflow_id):
        parent()


def register(queue, limits):
    names = {
        "workerConcurrency": "worker_concurrency",
        "globalConcurrency": "global_concurrency",
        "partitionConcurrency": "partition_concurrency",
    }
    options = {names[name]: value for name, value in limits.items() if name in names}
    if rate := limits.get("rateLimit"):
        options["limiter"] = {"limit": rate["limitPerPeriod"], "period": rate["periodSec"]}
    DBOS.register_queue(queue, polling_interval_sec=0.1, on_conflict="always_update", **options)


def enqueue(queue, workflow_id, options):
    names = {"priority": "priority", "queuePartitionKey": "queue_partition_key", "deduplicationID": "deduplication_id"}
    with SetWorkflowID(workflow_id), SetEnqueueOptions(**{names[name]: value for name, value in options.items()}):
        DBOS.enqueue_workflow(queue, job)


def send(workflow_id, key):
    DBOS.send(workflow_id, "hello", idempotency_key=key)


DBOS(
    config={
        "name": "client-test",
        "system_database_url": URL.replace("postgres://", "postgresql://"),
        "dbos_system_schema": SCHEMA,
        "executor_id": EXECUTOR,
        "application_version": "1",
        "log_level": "ERROR",
    }
)
DBOS.launch()
print("reply ok", flush=True)
for line in sys.stdin:
    name, *arguments = json.loads(line)
    try:
        globals()[name](*arguments)
        print("reply ok", flush=True)
    except Exception as error:
        print("reply", repr(error), flush=True)
os._exit(0)
