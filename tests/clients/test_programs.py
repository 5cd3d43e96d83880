"""The clients that run as programs: psql, and the tests in Java and JavaScript."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def run(*command: str | Path, script: str = "", **environment: str) -> str:
    done = subprocess.run(
        command, input=script, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def psql(url: str, script: str) -> list[str]:
    program = Path(os.environ.get("PG_BIN", "")) / "psql"
    return run(program, "-XqAt", "--set=ON_ERROR_STOP=1", url, script=script).splitlines()


def test_psql_writes_reads_by_key_and_lists(demo):
    rows = "".join(f"key{n}\t{n}\n" for n in range(1, 20))
    script = f"""
        CREATE TABLE psql_notes (shard_key varchar PRIMARY KEY, n int);
        INSERT INTO psql_notes VALUES ('key0', 0);
        COPY psql_notes FROM STDIN;\n{rows}\\.
        SELECT n FROM psql_notes WHERE shard_key = 'key7';
        \\set FETCH_COUNT 2
        SELECT * FROM psql_notes ORDER BY n DESC LIMIT 3;
    """
    assert psql(demo.url, script) == ["7", "key19|19", "key18|18", "key17|17"]
    demo.assert_spread("psql_notes", 20)


def test_psql_describes_the_schema_as_postgres_does(demo):
    commands = [r"\d flow.status", r"\d+ flow.messages", r"\dt flow.*", r"\df flow.*", r"\di flow.*"]
    for command in commands:
        described = psql(demo.url, command)
        assert described and described == psql(demo.shard_urls[0], command), command
    # The shards have this function in a form that holds its notification until the commit.
    source = "\n".join(psql(demo.url, r"\sf flow.wake"))
    assert "PERFORM pg_notify('flow', NEW.shard_key" in source and "shardwire" not in source


def test_jdbc(demo):
    jar = os.environ.get("JDBC_JAR", "/usr/share/java/postgresql.jar")
    run("java", "-cp", jar, HERE / "java/Jdbc.java", demo.url)
    demo.assert_spread("jdbc_notes", 20)


def test_node_postgres(demo):
    run("node", "--test", HERE / "node/pg.test.js", DATABASE_URL=demo.url)
    demo.assert_spread("node_notes", 20)


def test_dbos_for_typescript(demo):
    run("node", "--test", HERE / "node/dbos.test.js", DATABASE_URL=demo.url)
    assert all(demo.rows_per_shard("dbos.workflow_status"))
