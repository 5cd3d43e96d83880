"""SQLAlchemy's ORM over a schema that Alembic makes and changes."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import orm


class Base(orm.DeclarativeBase):
    pass


class Author(Base):
    __tablename__ = "authors"
    shard_key: orm.Mapped[str] = orm.mapped_column(primary_key=True)
    rank: orm.Mapped[int]
    posts: orm.Mapped[list["Post"]] = orm.relationship(order_by="Post.title")


class Post(Base):
    __tablename__ = "posts"
    shard_key: orm.Mapped[str] = orm.mapped_column(sa.ForeignKey("authors.shard_key"), primary_key=True)
    title: orm.Mapped[str] = orm.mapped_column(primary_key=True)
    state: orm.Mapped[str] = orm.mapped_column(sa.Enum("draft", "live", name="post_state"), server_default="draft")


def test_migrates_writes_reads_by_key_and_lists(demo):
    url = demo.url.replace("postgres://", "postgresql+psycopg://")
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")))
    config.set_main_option("sqlalchemy.url", url)
    command.upgrade(config, "head")

    engine = sa.create_engine(url)
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []

    with orm.Session(engine) as session, session.begin():
        session.add_all(
            Author(shard_key=f"key{n}", rank=n, posts=[Post(title="a"), Post(title="b")]) for n in range(20)
        )
    demo.assert_spread("posts", 40)

    with orm.Session(engine) as session, session.begin():
        session.get(Author, "key7").posts[1].state = "live"
        for load in orm.joinedload, orm.selectinload:
            session.flush()
            session.expunge_all()
            page = sa.select(Author).options(load(Author.posts)).order_by(Author.rank).offset(6).limit(2)
            states = [(author.rank, [post.state for post in author.posts]) for author in session.scalars(page).unique()]
            assert states == [(6, ["draft", "draft"]), (7, ["draft", "live"])]
        counts = sa.select(Post.state, sa.func.count()).group_by(Post.state).order_by(Post.state)
        assert session.execute(counts).all() == [("draft", 39), ("live", 1)]

    command.downgrade(config, "base")
    assert sa.inspect(engine).get_table_names() == ["alembic_version"]
    engine.dispose()
