"""Runs one-step workflows with the DBOS SDK, for `scripts/bench dbos`.

Each client starts or enqueues a workflow, waits until its step has been recorded, and starts the next.
"""

import argparse
import os
import threading
import time
import uuid

from dbos import DBOS, Queue

finished: list[float] = []
waiting: dict[int, threading.Semaphore] = {}


@DBOS.step()
def step() -> int:
    return 1


@DBOS.workflow()
def workflow(client: int) -> None:
    step()
    finished.append(time.monotonic())
    waiting[client].release()


def keep_busy(client: int, queue: Queue | None) -> None:
    waiting[client] = threading.Semaphore(0)
    while True:
        if queue:
            queue.enqueue(workflow, client)
        else:
            workflow(client)
        waiting[client].acquire()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("url")
    parser.add_argument("--clients", type=int, default=0, help="0 only creates the schema")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--queued", action="store_true")
    arguments = parser.parse_args()

    # A version of its own keeps this run from recovering what the last one left unfinished.
    run = uuid.uuid4().hex
    DBOS(
        config={
            "name": "bench",
            "system_database_url": arguments.url.replace("postgres://", "postgresql://"),
            "application_version": run,
            "sys_db_pool_size": 2 * arguments.clients + 10,
            "max_executor_threads": arguments.clients + 10,
            "log_level": "ERROR",
        }
    )
    DBOS.listen_queues([run])
    DBOS.launch()
    if arguments.clients:
        queue = None
        if arguments.queued:
            queue = DBOS.register_queue(run, worker_concurrency=arguments.clients, polling_interval_sec=0.1)
        for client in range(arguments.clients):
            threading.Thread(target=keep_busy, args=(client, queue), daemon=True).start()
        time.sleep(arguments.seconds / 2)
        start = time.monotonic()
        time.sleep(arguments.seconds)
        rate = sum(at > start for at in finished) / (time.monotonic() - start)
        print(len(finished), rate, flush=True)
    # The SDK would wait for the workflows that are still running.
    os._exit(0)


if __name__ == "__main__":
    main()
