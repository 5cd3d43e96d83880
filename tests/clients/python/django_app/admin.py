from django.contrib import admin

from .models import Org, Project, Task

admin.site.register([Org, Project, Task])
