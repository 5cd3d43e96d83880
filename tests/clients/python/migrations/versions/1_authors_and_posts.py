import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade():
    op.create_table("authors", sa.Column("shard_key", sa.String, primary_key=True))
    op.create_table(
        "posts",
        sa.Column("shard_key", sa.String, sa.ForeignKey("authors.shard_key"), primary_key=True),
        sa.Column("title", sa.String, primary_key=True),
        sa.Column("state", sa.Enum("draft", "live", name="post_state"), nullable=False, server_default="draft"),
    )


def downgrade():
    op.drop_table("posts")
    op.drop_table("authors")
    op.execute("DROP TYPE post_state")
