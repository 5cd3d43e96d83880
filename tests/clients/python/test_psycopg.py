"""psycopg 3, which prepares a statement once it has run five times."""

import psycopg
import pytest

ROWS = [(f"key{n}", n) for n in range(20)]


@pytest.fixture
def connection(demo):
    with psycopg.connect(demo.url, autocommit=True) as connection:
        connection.execute("DROP TABLE IF EXISTS notes")
        connection.execute("CREATE TABLE notes (shard_key varchar PRIMARY KEY, n int)")
        yield connection


@pytest.mark.parametrize("binary", [False, True])
def test_writes_reads_by_key_and_lists(demo, connection, binary):
    cursor = connection.cursor(binary=binary)
    for key, n in ROWS:
        cursor.execute("INSERT INTO notes VALUES (%s, %s)", (key, n))
        assert cursor.execute("SELECT n FROM notes WHERE shard_key = %s", (key,)).fetchall() == [(n,)]
    assert cursor.execute("SELECT * FROM notes ORDER BY n LIMIT %s OFFSET %s", (5, 3)).fetchall() == ROWS[3:8]
    demo.assert_spread("notes", len(ROWS))


def test_a_pipeline_spans_shards(demo, connection):
    with connection.pipeline():
        for row in ROWS:
            connection.execute("INSERT INTO notes VALUES (%s, %s)", row)
        reads = [connection.execute("SELECT * FROM notes WHERE shard_key = %s", (key,)) for key, _ in ROWS]
        listing = connection.execute("SELECT * FROM notes ORDER BY n")
        assert [read.fetchone() for read in reads] == listing.fetchall() == ROWS
    demo.assert_spread("notes", len(ROWS))


def test_an_error_undoes_the_pipeline_on_every_shard(demo, connection):
    with pytest.raises(psycopg.errors.UniqueViolation):
        connection.cursor().executemany("INSERT INTO notes VALUES (%s, %s)", [*ROWS, ROWS[0]])
    assert connection.execute("SELECT count(*) FROM notes").fetchone() == (0,)


def test_copy_and_a_server_side_cursor(demo, connection):
    with connection.cursor().copy("COPY notes FROM STDIN") as copy:
        for row in ROWS:
            copy.write_row(row)
    with connection.transaction(), connection.cursor("listing") as cursor:
        cursor.itersize = 3
        assert list(cursor.execute("SELECT * FROM notes WHERE n >= %s ORDER BY n", (4,))) == ROWS[4:]
    demo.assert_spread("notes", len(ROWS))


def test_protocol_3_2_may_be_asked_for(demo):
    with psycopg.connect(demo.url, max_protocol_version="3.2") as connection:
        assert connection.execute("SELECT 1").fetchone() == (1,)
