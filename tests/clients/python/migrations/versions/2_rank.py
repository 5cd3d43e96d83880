import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade():
    op.add_column("authors", sa.Column("rank", sa.Integer))
    op.execute("UPDATE authors SET rank = 0")
    op.alter_column("authors", "rank", nullable=False)


def downgrade():
    op.drop_column("authors", "rank")
