"""A project as `startproject` and `makemigrations` write it, with only its database changed. docs/django.md has the recipe."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psycopg
import pytest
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
name = "tenants_org"
column = "id"

[[sharded_tables]]
database = "site"
colo = "orgs"
column = "org_id"
"""

SETTINGS = """
INSTALLED_APPS += ["tenants"]
DATABASES["default"] = {{
    "ENGINE": "django.db.backends.postgresql", "HOST": "127.0.0.1", "PORT": {port},
    "NAME": "site", "USER": "site", "PASSWORD": "secret", "TEST": {{"NAME": "site"}},
}}
"""


@pytest.fixture
def site(demo, tmp_path):
    """A router with the project's rules, over new databases beside the demo's."""
    port, shards = free_port(), []
    for number, url in enumerate(demo.shard_urls):
        with psycopg.connect(url, autocommit=True) as server:
            server.execute(f"CREATE DATABASE site_{number}")
        shards.append(f"{url.rsplit('/', 1)[0]}/site_{number}")
    config = tmp_path / "shardwire.toml"
    config.write_text(CONFIG.format(port=port, shards=shards))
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


def test_a_stock_project_migrates_and_passes_its_tests(site, tmp_path):
    site, port = site
    subprocess.run([sys.executable, "-m", "django", "startproject", "project", tmp_path], check=True)
    shutil.copytree(Path(__file__).with_name("django_app"), tmp_path / "tenants")
    with (tmp_path / "project/settings.py").open("a") as settings:
        settings.write(SETTINGS.format(port=port))

    def manage(*arguments):
        subprocess.run([sys.executable, "manage.py", *arguments], check=True, cwd=tmp_path)

    manage("makemigrations", "tenants")
    manage("migrate")
    manage("test", "--keepdb", "tenants")
    manage("shell", "-c", "from tenants.tests import fill; fill()")
    site.assert_spread("tenants_task", 21)
    site.assert_unsharded("auth_user")

    # A later migration changes keys of tables that have rows.
    models = tmp_path / "tenants/models.py"
    changed = models.read_text().replace("SlugField(", "SlugField(max_length=80, ")
    models.write_text(
        changed + "    reviewer = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, null=True)\n"
    )
    manage("makemigrations", "tenants")
    manage("migrate")
    manage("migrate", "tenants", "0001")
