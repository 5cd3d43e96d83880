"""Prometheus's own parser reads the metrics page."""

import os
import subprocess
import time
from urllib.error import URLError
from urllib.request import urlopen

import psycopg
import pytest
from conftest import free_port
from prometheus_client.parser import text_string_to_metric_families

DATABASE = 'a"} 1\\b'


@pytest.fixture
def router(demo, tmp_path):
    """A second router on the demo's shards. Yields its SQL port and the URL of its metrics."""
    port, metrics_port = free_port(), free_port()
    config = tmp_path / "shardwire.toml"
    config.write_text(f"""
        server = {{ listen = "127.0.0.1:{port}", metrics_listen = "127.0.0.1:{metrics_port}" }}
        users = [{{ name = "postgres", password = "secret" }}]
        databases = [{{ name = '{DATABASE}', shards = {demo.shard_urls} }}]
        sharded_tables = [{{ database = '{DATABASE}', column = "shard_key" }}]
    """)
    with subprocess.Popen([os.environ["SHARDWIRE"], "serve", "--config", config]) as process:
        try:
            while not answers(f"http://127.0.0.1:{metrics_port}/readyz"):
                assert process.poll() is None, "the router stopped before it was ready"
                time.sleep(0.05)
            yield port, f"http://127.0.0.1:{metrics_port}/metrics"
        finally:
            process.terminate()


def answers(url):
    try:
        with urlopen(url):
            return True
    except URLError:
        return False


def test_prometheus_reads_every_family_with_its_type_and_labels(router):
    port, url = router
    with psycopg.connect(host="127.0.0.1", port=port, user="postgres", password="secret", dbname=DATABASE) as client:
        client.autocommit = True
        client.execute("SELECT count(*) FROM flow.status WHERE shard_key = 'tenant-3'")
        client.execute("SELECT created_at FROM flow.status ORDER BY created_at LIMIT 5")
        with urlopen(url) as response:
            families = {family.name: family for family in text_string_to_metric_families(response.read().decode())}

    assert all(family.type in {"counter", "gauge", "histogram"} for family in families.values())
    assert all(family.documentation and family.samples for family in families.values())
    latencies = families["shardwire_request_duration_seconds"].samples
    counts = {sample.labels["kind"]: sample.value for sample in latencies if sample.name.endswith("_count")}
    assert counts == {"relay": 1, "merge": 1}
    up = [(sample.labels, sample.value) for sample in families["shardwire_shard_up"].samples]
    assert up == [({"database": DATABASE, "shard": str(shard)}, 1) for shard in range(3)]
