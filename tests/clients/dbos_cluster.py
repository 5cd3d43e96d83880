"""Shards, routers and DBOS workers that a test starts by itself, on the server of a demo."""

import json
import os
import random
import re
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg
from conftest import free_port

HERE = Path(__file__).parent
PROGRAMS = {
    "python": [sys.executable, HERE / "python/dbos_worker.py"],
    "typescript": ["node", HERE / "node/dbos-worker.js"],
}
# The second tries `preset_schema`.
SCHEMAS = {"python": "dbos", "typescript": "flows"}

CONFIG = """
[server]
listen = "127.0.0.1:{port}"
log_level = "error"

[[users]]
name = "postgres"
password = "secret"

[[databases]]
name = "dbos"
shards = {shards}
preset = "dbos"
preset_schema = "{schema}"
pool_size = 8
"""


def query(url, sql, *values):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql, values or None)
        return cursor.fetchall() if cursor.description else []


def eventually(what, holds):
    deadline = time.monotonic() + 90
    while not holds():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.2)


def is_listening(url):
    try:
        return bool(query(url, "SELECT 1"))
    except psycopg.OperationalError:
        return False


class Worker:
    def __init__(self, process):
        self.process = process
        self.expect_ok()

    def call(self, *call):
        print(json.dumps(call), file=self.process.stdin, flush=True)
        self.expect_ok()

    def expect_ok(self):
        reply = next((line for line in self.process.stdout if line.startswith("reply ")), "the worker stopped")
        assert reply.strip() == "reply ok", reply


class Cluster(ExitStack):
    """Ends its processes when it is left."""

    def __init__(self, server_url, sdk, folder):
        super().__init__()
        self.server_url, self.sdk, self.schema, self.folder = server_url, sdk, SCHEMAS[sdk], folder
        self.log = folder / "steps.log"
        self.log.touch()
        self.random = random.Random(1)
        self.shard_urls, self.router_urls, self.workers = [], [], []

    def new_databases(self, count):
        names = [f"shard_{uuid.uuid4().hex}" for _ in range(count)]
        for name in names:
            query(self.server_url, f"CREATE DATABASE {name}")
        return [f"{self.server_url.rsplit('/', 1)[0]}/{name}" for name in names]

    def spawn(self, *command, **options):
        process = self.enter_context(subprocess.Popen(command, text=True, **options))
        self.callback(process.kill)
        return process

    def start_worker(self, url, executor):
        command = [*PROGRAMS[self.sdk], url, self.schema, executor, self.log]
        return Worker(self.spawn(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))

    def serve(self, shard_urls):
        """Two routers, with a worker each."""
        self.shard_urls = shard_urls
        for number in range(2):
            port = free_port()
            self.config = self.folder / f"router{number}.toml"
            self.config.write_text(CONFIG.format(port=port, shards=json.dumps(shard_urls), schema=self.schema))
            self.spawn(os.environ["SHARDWIRE"], "serve", "--config", self.config)
            self.router_urls.append(f"postgres://postgres:secret@127.0.0.1:{port}/dbos")
            eventually("the router listens", lambda: is_listening(self.router_urls[-1]))
            self.workers.append(self.start_worker(self.router_urls[-1], f"worker{number}"))

    def command(self, *arguments):
        command = [os.environ["SHARDWIRE"], *arguments, "--config", self.config]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def new_ids(self, count):
        return [str(uuid.UUID(int=self.random.getrandbits(128), version=4)) for _ in range(count)]

    def shards_of(self, ids):
        return [int(shard) for shard in re.findall(r"-> shard (\d+)", self.command("locate", "--type=text", *ids))]

    def events(self, ids):
        """The starts and ends of these workflows' steps, in the order that they happened."""
        events = [tuple(line.split()) for line in self.log.read_text().splitlines()]
        return [event for event in events if event[-1] in ids]

    def await_success(self, ids):
        sql = (
            f"SELECT count(*) FROM {self.schema}.workflow_status WHERE status = 'SUCCESS' AND workflow_uuid = ANY (%s)"
        )
        eventually("the workflows have succeeded", lambda: query(self.router_urls[0], sql, ids) == [(len(ids),)])
        assert sorted(id for event, id in self.events(ids) if event == "start") == sorted(ids)

    def rows_per_shard(self, table):
        return [query(url, f"SELECT count(*) FROM {self.schema}.{table}")[0][0] for url in self.shard_urls]

    @contextmanager
    def down(self, shards):
        names = [self.shard_urls[shard].rsplit("/", 1)[1] for shard in shards]
        for name in names:
            query(self.server_url, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        query(self.server_url, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = ANY (%s)", names)
        try:
            yield
        finally:
            for name in names:
                query(self.server_url, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
