"""A router that shards by `org_id`, over new databases of a role that is no superuser, as on managed Postgres."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg
from conftest import Demo, free_port

CONFIG = """
[server]
listen = "127.0.0.1:{port}"

[[users]]
name = "site"
password = "secret"

[[databases]]
name = "site"
shards = {shards}

[[sharded_tables]]
database = "site"
colo = "orgs"
name = "{tenants}"
column = "id"

[[sharded_tables]]
database = "site"
colo = "orgs"
column = "org_id"
"""


@contextmanager
def serve(demo: Demo, folder: Path, tenants: str) -> Iterator[tuple[Demo, int]]:
    """`tenants` is the table that has a row for each tenant. The shards must pass `verify` at the end."""
    port, shards = free_port(), []
    for number, url in enumerate(demo.shard_urls):
        with psycopg.connect(url, autocommit=True) as server:
            if not server.execute("SELECT 1 FROM pg_roles WHERE rolname = 'owner'").fetchone():
                server.execute("CREATE ROLE owner LOGIN PASSWORD 'secret'")
            server.execute(f"CREATE DATABASE site_{number} OWNER owner")
            shards.append(f"postgres://owner:secret@{server.info.host}:{server.info.port}/site_{number}")
    config = folder / "shardwire.toml"
    config.write_text(CONFIG.format(port=port, shards=shards, tenants=tenants))
    with subprocess.Popen([os.environ["SHARDWIRE"], "serve", "--config", config]) as router:
        try:
            site = Demo(url=f"postgres://site:secret@127.0.0.1:{port}/site", shard_urls=shards)
            while not accepts(site.url):
                assert router.poll() is None, "the router stopped before it was ready"
                time.sleep(0.1)
            yield site, port
            subprocess.run([os.environ["SHARDWIRE"], "verify", "--config", config], check=True)
        finally:
            router.terminate()


def accepts(url: str) -> bool:
    try:
        psycopg.connect(url).close()
    except psycopg.OperationalError:
        return False
    return True
