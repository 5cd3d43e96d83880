"""A DBOS application. Run as a program, it is killed between the two steps of a workflow."""

import os
import queue
import signal
import sys
import uuid

from dbos import DBOS, SetWorkflowID

ticks = queue.Queue()


def launch(url: str) -> None:
    url = url.replace("postgres://", "postgresql://")
    DBOS(config={"name": "client-test", "system_database_url": url, "application_version": "1"})
    DBOS.launch()


@DBOS.step()
def fresh_token() -> str:
    return uuid.uuid4().hex


@DBOS.step()
def process_id() -> int:
    return os.getpid()


@DBOS.workflow()
def two_tokens() -> list[str]:
    return [fresh_token(), fresh_token()]


@DBOS.workflow()
def double(n: int) -> int:
    return 2 * n


@DBOS.workflow()
def quadruple(n: int) -> int:
    return double(double(n))


@DBOS.workflow()
def conversation() -> str:
    DBOS.set_event("question", "name?")
    return DBOS.recv("answer", timeout_seconds=60)


@DBOS.workflow()
def count_to(last: int) -> None:
    for n in range(1, last + 1):
        DBOS.write_stream("numbers", n)
    DBOS.close_stream("numbers")


@DBOS.workflow()
def tick(_when, context) -> None:
    ticks.put(context)


@DBOS.workflow()
def interrupted() -> list[int]:
    first = process_id()
    if __name__ == "__main__":
        os.kill(first, signal.SIGKILL)
    return [first, process_id()]


if __name__ == "__main__":
    launch(sys.argv[1])
    with SetWorkflowID("interrupted"):
        interrupted()
