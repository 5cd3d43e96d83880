"""asyncpg, which uses binary values throughout, looks up user types by OID, and resets pooled connections."""

import asyncio

import asyncpg

ROWS = [(f"key{n}", n, ["calm", "busy"][: n % 3]) for n in range(20)]


async def write_read_and_list(url):
    async with asyncpg.create_pool(url, min_size=2, max_size=4) as pool:
        await pool.execute("CREATE TYPE mood AS ENUM ('calm', 'busy')")
        await pool.execute("CREATE TABLE notes (shard_key varchar PRIMARY KEY, n int, moods mood[])")
        await pool.executemany("INSERT INTO notes VALUES ($1, $2, $3)", ROWS[:10])
        await pool.copy_records_to_table("notes", records=ROWS[10:])

        reads = [pool.fetchrow("SELECT * FROM notes WHERE shard_key = $1", key) for key, *_ in ROWS]
        assert [tuple(row) for row in await asyncio.gather(*reads)] == ROWS
        some = await pool.fetch("SELECT n FROM notes WHERE shard_key = ANY ($1) ORDER BY n", ["key9", "key2", "key4"])
        assert [row["n"] for row in some] == [2, 4, 9]

        async with pool.acquire() as connection, connection.transaction():
            listing = connection.cursor("SELECT * FROM notes ORDER BY n", prefetch=3)
            assert [tuple(row) async for row in listing] == ROWS


def test_writes_reads_by_key_and_lists(demo):
    asyncio.run(write_read_and_list(demo.url))
    demo.assert_spread("notes", len(ROWS))
