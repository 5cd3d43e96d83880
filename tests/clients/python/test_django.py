"""A project as `startproject` and `makemigrations` write it. docs/django.md has the recipe."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tenant_site

SETTINGS = """
INSTALLED_APPS += ["tenants"]
DATABASES["default"] = {{
    "ENGINE": "django.db.backends.postgresql", "HOST": "127.0.0.1", "PORT": {port},
    "NAME": "site", "USER": "site", "PASSWORD": "secret", "TEST": {{"NAME": "site"}},
}}
"""


@pytest.fixture
def site(demo, tmp_path):
    with tenant_site.serve(demo, tmp_path, tenants="tenants_org") as site:
        yield site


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
    manage("shell", "-c", "from tenants.models import Org; Org.objects.bulk_create(Org(name=n) for n in range(44))")
    site.assert_spread("tenants_org", 50)
    assert sum(site.rows_per_shard("tenants_task")) == 21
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
