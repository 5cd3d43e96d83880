"""Run by `manage.py test`. They pass on one Postgres too."""

from django.contrib.auth.models import User
from django.db import IntegrityError, connection, transaction
from django.db.models import Count, F, Sum
from django.test import TestCase, TransactionTestCase

from .models import Label, Org, Project, Task


def fill() -> User:
    user = User.objects.create_superuser("ann")
    for n in range(6):
        org = Org.objects.create(name=f"org{n}")
        org.members.add(user)
        project = Project.objects.create(org=org, slug=f"p{n}", owner=user, budget=n)
        root = Task.objects.create(org=org, project=project, title="root")
        root.labels.add(Label.objects.create(org=org, name="urgent"))
        Task.objects.bulk_create(Task(org=org, project=project, parent=root, title=f"t{m}") for m in range(n))
    return user


class Queries(TestCase):
    @classmethod
    def setUpTestData(cls):
        cls.user = fill()

    def test_reads(self):
        project = Project.objects.get(slug="p3")
        self.assertEqual(Project.objects.select_related("org", "owner").get(pk=project.pk).org.name, "org3")
        counted = Project.objects.annotate(tasks=Count("task")).order_by("-tasks")[:2]
        self.assertEqual([(it.slug, it.tasks) for it in counted], [("p5", 6), ("p4", 5)])
        self.assertEqual(Task.objects.filter(labels__name="urgent", org__members=self.user).count(), 6)
        self.assertEqual(Task.objects.filter(parent__labels__name="urgent").distinct().count(), 15)
        roots = Task.objects.filter(parent=None).prefetch_related("labels", "task_set").order_by("project__slug")
        self.assertEqual([len(root.task_set.all()) for root in roots], list(range(6)))
        self.assertEqual(Project.objects.aggregate(Sum("budget")), {"budget__sum": 15})

    def test_writes(self):
        project = Project.objects.select_for_update().get(slug="p1")
        project.slug, project.budget = "renamed", F("budget") + 10
        project.save()
        project.refresh_from_db()
        self.assertEqual(project.budget, 11)
        other = Org.objects.get(name="org2")
        self.assertTrue(Project.objects.get_or_create(slug="p1", defaults={"org": other})[1])
        self.assertFalse(Project.objects.update_or_create(slug="p4", defaults={"budget": 40})[1])
        proposed = [Project(org=other, slug=f"p{n}", budget=100) for n in range(3, 8)]
        Project.objects.bulk_create(proposed, update_conflicts=True, unique_fields=["slug"], update_fields=["budget"])
        self.assertEqual([it.pk for it in proposed], [Project.objects.get(slug=it.slug).pk for it in proposed])
        Project.objects.bulk_create([Project(org=other, slug=f"p{n}") for n in range(9)], ignore_conflicts=True)
        self.assertEqual((Project.objects.count(), Project.objects.filter(budget=100).count()), (10, 5))

    def test_a_slug_is_unique_among_all_tenants(self):
        for org in Org.objects.all():
            with self.assertRaisesRegex(IntegrityError, "project_slug_key"), transaction.atomic():
                Project.objects.create(org=org, slug="p0")

    def test_a_project_changes_its_tenant(self):
        project = Project.objects.get(slug="p2")
        for org in Org.objects.all():
            project.org = org
            project.save()
            self.assertIn(project, org.project_set.all())
            self.assertEqual(project.task_set.count(), 3)

    def test_deletes(self):
        Org.objects.get(name="org5").delete()
        self.user.delete()
        self.assertEqual((Task.objects.count(), Project.objects.filter(owner=None).count()), (15, 5))

    def test_admin(self):
        self.client.force_login(self.user)
        self.assertContains(self.client.get("/admin/tenants/task/"), "21 tasks")
        form = {"org": Org.objects.get(name="org1").pk, "slug": "p2", "budget": 1}
        self.assertContains(self.client.post("/admin/tenants/project/add/", form), "already exists")
        self.assertEqual(self.client.post("/admin/tenants/project/add/", {**form, "slug": "new"}).status_code, 302)


class Commits(TransactionTestCase):
    def test_foreign_keys_are_checked_at_commit(self):
        fill()
        org = Org.objects.get(name="org1")
        with self.assertRaisesRegex(IntegrityError, "is not present"), transaction.atomic():
            Task.objects.create(org=org, project_id=9999, title="orphan")
        with transaction.atomic():
            Task.objects.create(org=org, project_id=9999, title="early")
            Project.objects.create(pk=9999, org=Org.objects.get(name="org2"), slug="late")
        with self.assertRaisesRegex(IntegrityError, "still referenced"), connection.cursor() as cursor:
            cursor.execute("DELETE FROM tenants_project WHERE id = 9999")
