"""Each test file gets a `shardwire demo` of its own: three shards, with the rule for shard_key and the DBOS preset."""

import os
import re
import socket
import subprocess
from dataclasses import dataclass

import psycopg
import pytest


@dataclass
class Demo:
    url: str
    shard_urls: list[str]

    def rows_per_shard(self, table: str) -> list[int]:
        """Counts behind the router's back."""
        counts = []
        for url in self.shard_urls:
            with psycopg.connect(url) as shard:
                counts.append(shard.execute(f"SELECT count(*) FROM {table}").fetchone()[0])
        return counts

    def assert_spread(self, table: str, total: int) -> None:
        counts = self.rows_per_shard(table)
        assert sum(counts) == total and all(counts), counts

    def assert_unsharded(self, table: str) -> None:
        home, *others = self.rows_per_shard(table)
        assert home > 0 and others == [0, 0]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def demo():
    command = [os.environ["SHARDWIRE"], "demo", "--shards", "3", "--port", str(free_port())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            urls = []
            while len(urls) < 4:
                line = process.stdout.readline()
                assert line, "the demo stopped before it was ready"
                urls += re.findall(r"postgres://\S+", line)
            yield Demo(url=urls[3], shard_urls=urls[:3])
        finally:
            process.terminate()
