"""Tenant models as anyone would write them for one Postgres. Nothing here knows of shards."""

from django.conf import settings
from django.db import models


class Org(models.Model):
    name = models.CharField(max_length=50, unique=True)
    members = models.ManyToManyField(settings.AUTH_USER_MODEL)


class Project(models.Model):
    org = models.ForeignKey(Org, models.CASCADE)
    slug = models.SlugField(unique=True)
    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, blank=True)
    budget = models.IntegerField(default=0)


class Label(models.Model):
    org = models.ForeignKey(Org, models.CASCADE)
    name = models.CharField(max_length=50)

    class Meta:
        constraints = (models.UniqueConstraint(fields=["org", "name"], name="one_label_name"),)


class Task(models.Model):
    org = models.ForeignKey(Org, models.CASCADE)
    project = models.ForeignKey(Project, models.CASCADE)
    parent = models.ForeignKey("self", models.CASCADE, null=True, blank=True)
    title = models.TextField()
    created = models.DateTimeField(auto_now_add=True)
    labels = models.ManyToManyField(Label, blank=True)
