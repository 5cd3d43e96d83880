"""Models as anyone would write them for one Postgres, migrated by Alembic. docs/sqlalchemy.md has the recipe."""

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from sqlalchemy import orm
from sqlalchemy.orm import Mapped, mapped_column, relationship

import tenant_site


class Base(orm.DeclarativeBase):
    pass


task_labels = sa.Table(
    "task_labels",
    Base.metadata,
    sa.Column("task_id", sa.ForeignKey("tasks.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("label_id", sa.ForeignKey("labels.id"), primary_key=True),
)


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str] = mapped_column(unique=True)


class Org(Base):
    __tablename__ = "orgs"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


class InOrg:
    id: Mapped[int] = mapped_column(primary_key=True)
    org_id: Mapped[int] = mapped_column(sa.ForeignKey("orgs.id"))


class Project(InOrg, Base):
    __tablename__ = "projects"
    slug: Mapped[str] = mapped_column(sa.String(40), unique=True)
    owner_id: Mapped[int | None] = mapped_column(sa.ForeignKey("users.id", ondelete="SET NULL"))
    owner: Mapped[User | None] = relationship()
    tasks: Mapped[list["Task"]] = relationship(cascade="all, delete", passive_deletes=True, order_by="Task.title")


class Label(InOrg, Base):
    __tablename__ = "labels"
    name: Mapped[str]


class Task(InOrg, Base):
    __tablename__ = "tasks"
    title: Mapped[str]
    project_id: Mapped[int] = mapped_column(sa.ForeignKey("projects.id", ondelete="CASCADE"))
    parent_id: Mapped[int | None] = mapped_column(sa.ForeignKey("tasks.id"))
    parent: Mapped["Task | None"] = relationship(remote_side="Task.id")
    labels: Mapped[list[Label]] = relationship(secondary=task_labels, order_by=Label.name)


ENVIRONMENT = """
from alembic import context

with context.config.attributes["engine"].connect() as connection:
    context.configure(connection=connection, target_metadata=context.config.attributes["metadata"])
    with context.begin_transaction():
        context.run_migrations()
"""


@pytest.fixture
def site(demo, tmp_path):
    with tenant_site.serve(demo, tmp_path, tenants="orgs") as (site, _):
        yield site


def fill(session):
    users = [User(email=f"{n}@example.com") for n in range(2)]
    orgs = [Org(name=f"org {n}") for n in range(30)]
    session.add_all(users + orgs)
    session.flush()
    for n, org in enumerate(orgs):
        labels = [Label(org_id=org.id, name=name) for name in ("bug", "easy")]
        epic = Task(org_id=org.id, title="epic", labels=labels)
        step = Task(org_id=org.id, title="step", parent=epic, labels=labels[:1])
        session.add(Project(org_id=org.id, slug=f"p{n}", owner=users[n % 2], tasks=[epic, step]))


def violation(session, row):
    with pytest.raises(sa.exc.IntegrityError) as raised, session.begin_nested():
        session.add(row)
    return raised.value.orig.diag.constraint_name


def test_stock_models_migrate_and_keep_their_keys(site, tmp_path):
    engine = sa.create_engine(site.url.replace("postgres://", "postgresql+psycopg://"))
    config = Config(tmp_path / "alembic.ini")
    command.init(config, str(tmp_path / "migrations"))
    (tmp_path / "migrations/env.py").write_text(ENVIRONMENT)
    config = Config(tmp_path / "alembic.ini", attributes={"engine": engine, "metadata": Base.metadata})
    command.revision(config, "tables", autogenerate=True)
    command.upgrade(config, "head")
    command.check(config)

    with orm.Session(engine) as session, session.begin():
        fill(session)
    site.assert_spread("tasks", 60)
    site.assert_unsharded("task_labels")
    with engine.connect() as connection:
        # A flush inserts many tenants' rows at once, and must give each object the id of its own row.
        strays = sa.select(sa.func.count()).select_from(sa.join(Task, Project)).where(Task.org_id != Project.org_id)
        assert connection.scalar(strays) == 0

    with orm.Session(engine) as session, session.begin():
        for org in session.scalars(sa.select(Org).limit(8)).all():
            assert violation(session, Project(org_id=org.id, slug="p3")) == "projects_slug_key"
            assert violation(session, Task(org_id=org.id, title="lost", project_id=0)) == "tasks_project_id_fkey"
        for load in orm.joinedload, orm.selectinload:
            session.expunge_all()
            query = sa.select(Project).filter_by(slug="p3").options(load(Project.tasks).options(load(Task.labels)))
            project = session.scalars(query).unique().one()
            assert [[label.name for label in task.labels] for task in project.tasks] == [["bug", "easy"], ["bug"]]
        assert project.tasks[1].parent.title == "epic"
        project.slug = "renamed"
        session.delete(project.owner)

    with orm.Session(engine) as session, session.begin():
        session.delete(session.scalars(sa.select(Project).filter_by(slug="renamed")).one())
        counts = [sa.func.count(Project.owner_id), sa.func.count(Task.id), sa.func.count(task_labels.c.task_id)]
        assert [session.scalar(sa.select(count)) for count in counts] == [15, 58, 87]

    # A later migration changes keys of tables that have rows.
    changed = config.attributes["metadata"] = sa.MetaData()
    for table in Base.metadata.sorted_tables:
        table.to_metadata(changed)
    reviewer = sa.ForeignKey("users.id", name="tasks_reviewer")
    with engine.connect() as connection:
        user = connection.scalar(sa.select(User.id))
    changed.tables["tasks"].append_column(sa.Column("reviewer_id", sa.Integer, reviewer, server_default=str(user)))
    changed.tables["projects"].c.id.type = sa.BigInteger()
    changed.tables["projects"].c.slug.type = sa.String(80)
    command.revision(config, "reviewers", autogenerate=True)
    command.upgrade(config, "head")
    command.check(config)
    with pytest.raises(sa.exc.IntegrityError, match="tasks_reviewer"), engine.begin() as connection:
        connection.execute(sa.delete(User))

    command.downgrade(config, "base")
    assert sa.inspect(engine).get_table_names() == ["alembic_version"]
    engine.dispose()
