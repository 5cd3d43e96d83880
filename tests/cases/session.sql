-- State that follows a client from connection to connection.

-- test: a local setting reaches a shard that joins later
BEGIN;
SELECT id FROM tickets WHERE shard_key = 'k1';
SET LOCAL TIME ZONE 'Asia/Tokyo';
SELECT opened::text FROM tickets;
COMMIT;
SELECT opened::text FROM tickets;

-- test: rolling back to a savepoint restores a setting on every shard
BEGIN;
SET work_mem = '5MB';
SAVEPOINT s;
SET work_mem = '6MB';
SELECT current_setting('work_mem') FROM tickets;
ROLLBACK TO s;
SELECT current_setting('work_mem') FROM tickets;
COMMIT;
SHOW work_mem;

-- test: the isolation level can follow a local setting
BEGIN;
SET LOCAL lock_timeout = '9s';
SET TRANSACTION ISOLATION LEVEL SERIALIZABLE;
SELECT current_setting('transaction_isolation'), current_setting('lock_timeout') FROM tickets;
COMMIT;

-- test: a transaction that only set a tenant stays on one shard [one-shard]
BEGIN;
SELECT set_config('app.tenant', $1, true);
-- with: acme
SELECT current_setting('app.tenant') FROM tickets WHERE shard_key = 'k2';
COMMIT;

-- test: the role follows the client and can be left [fails]
SET ROLE pg_read_all_data;
SELECT current_user::text FROM tickets;
DELETE FROM tickets WHERE shard_key = 'k1';
RESET ALL;
SHOW is_superuser;
RESET ROLE;
SELECT current_user::text FROM tickets;

-- test: EXECUTE casts and checks its arguments as Postgres does [fails]
PREPARE page (int, mood) AS SELECT shard_key, id FROM tickets WHERE mood = $2 ORDER BY id, shard_key LIMIT $1;
EXECUTE page (1.5 + 1, 'calm');
EXECUTE page (1);
EXECUTE page (1, 'sad');
PREPARE page AS SELECT 1;
EXECUTE missing;

-- test: a schema change may follow a read in one transaction [schema]
BEGIN;
SELECT id FROM tickets WHERE shard_key = 'k1';
SELECT id FROM tickets WHERE shard_key = 'k2';
ALTER TABLE tickets ADD COLUMN added int;
SELECT added FROM tickets WHERE shard_key = 'k1';
ROLLBACK;

-- test: clients cannot prepare transactions [refused]
BEGIN;
PREPARE TRANSACTION 'mine';

-- test: a custom setting stays known after its value is gone
BEGIN;
SET LOCAL once.local = 'a';
ROLLBACK;
SET once.reset = 'b';
RESET ALL;
SELECT current_setting('once.local'), current_setting('once.reset') FROM tickets;

-- test: settings whose names come from a list follow the client
SELECT set_config(name, value, false) FROM (VALUES ('listed.a', '1'), ('listed.b', '2')) s (name, value);
SELECT current_setting('listed.a'), current_setting('listed.b') FROM tickets;

-- test: default modes hold from the next transaction on
BEGIN;
SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE, READ ONLY;
SELECT current_setting('transaction_isolation'), current_setting('transaction_read_only') FROM tickets;
COMMIT;
BEGIN;
RESET ALL;
SELECT current_setting('transaction_isolation'), current_setting('default_transaction_isolation') FROM tickets;
COMMIT;

-- test: set_config makes a transaction read-only on every shard [fails]
BEGIN;
SELECT set_config('transaction_read_only', 'on', false);
DELETE FROM tickets WHERE shard_key = 'k2';
ROLLBACK;
SELECT current_setting('transaction_read_only') FROM tickets;

-- test: a seed cannot follow the client [refused]
SET seed = 0.5;

-- test: the arguments of EXECUTE keep all their digits
PREPARE scaled (float8) AS SELECT ($1 * 1e13)::bigint;
SET extra_float_digits = -10;
EXECUTE scaled (0.1234567890123::float8);

-- test: a prepared statement can be explained
PREPARE constant (int) AS SELECT $1;
EXPLAIN (COSTS OFF) EXECUTE constant (1);

-- test: a cursor over several shards goes back without SCROLL [ordered]
BEGIN;
DECLARE early CURSOR FOR SELECT shard_key, id FROM tickets ORDER BY id, shard_key;
DECLARE late CURSOR FOR SELECT shard_key, id FROM tickets ORDER BY id, shard_key;
FETCH 4 FROM early;
FETCH 0 FROM early;
FETCH BACKWARD 2 FROM early;
FETCH LAST FROM early;
FETCH ALL FROM late;
FETCH PRIOR FROM late;
COMMIT;

-- test: a NO SCROLL cursor does not [fails]
BEGIN;
DECLARE c NO SCROLL CURSOR FOR SELECT id FROM tickets ORDER BY id;
MOVE 2 IN c;
MOVE PRIOR IN c;
ROLLBACK;

-- test: rows of a temporary table can be dealt to every shard [schema]
CREATE TABLE dealt (shard_key varchar);
CREATE TEMP TABLE staged AS SELECT 'k' || n AS key FROM generate_series(1, 9) n;
INSERT INTO dealt SELECT key FROM staged;
SELECT shard_key FROM dealt;

-- test: backward: not for a held NO SCROLL cursor [fails, simple]
DECLARE c NO SCROLL CURSOR WITH HOLD FOR SELECT id FROM tickets ORDER BY id;
FETCH ABSOLUTE 4 FROM c;
FETCH ABSOLUTE 4 FROM c;
CLOSE c;

-- test: backward: not for a cursor that locks rows [fails]
BEGIN;
DECLARE c CURSOR FOR SELECT id FROM tickets ORDER BY id FOR UPDATE;
FETCH c;
FETCH RELATIVE 0 FROM c;
ROLLBACK;

-- test: the catalog lists the client's own statements, cursors and channels [simple]
PREPARE listed (int, text) AS SELECT $1, $2;
SELECT name, statement, parameter_types, from_sql, prepare_time <= now() FROM pg_prepared_statements;
DEALLOCATE listed;
SELECT count(*) FROM pg_catalog.pg_prepared_statements;
LISTEN "Listed";
DO $$ BEGIN LISTEN in_code; END $$;
SELECT pg_listening_channels() ORDER BY 1;
UNLISTEN *;
SELECT count(*) FROM pg_listening_channels();
BEGIN;
DECLARE merged SCROLL CURSOR FOR SELECT * FROM tickets;
DECLARE first_key NO SCROLL CURSOR WITH HOLD FOR SELECT * FROM tickets WHERE shard_key = 'k1';
DECLARE second_key BINARY NO SCROLL CURSOR FOR SELECT * FROM tickets WHERE shard_key = 'k2';
DECLARE third_key SCROLL CURSOR FOR SELECT * FROM tickets WHERE shard_key = 'k3';
SELECT name, statement, is_holdable, is_binary, is_scrollable FROM pg_cursors c ORDER BY c.name;
CLOSE merged;
SELECT pg_catalog.pg_cursors.name FROM pg_catalog.pg_cursors ORDER BY 1;
ROLLBACK;

-- test: set_config is a query, after which the isolation level is fixed [fails]
BEGIN;
SELECT set_config('app.early', 'x', true);
SET TRANSACTION ISOLATION LEVEL SERIALIZABLE;
ROLLBACK;

-- test: a new column is filled with one time, and its default goes on reading the clock [schema]
BEGIN;
ALTER TABLE tickets ADD COLUMN seen timestamptz DEFAULT now() NOT NULL, ADD day date DEFAULT current_date + 1;
SELECT count(DISTINCT seen), bool_and(seen = now()), bool_and(day > current_date) FROM tickets;
SELECT column_default FROM information_schema.columns WHERE table_name = 'tickets' AND column_name IN ('seen', 'day') ORDER BY 1;
ROLLBACK;

-- test: a name that a function computes reaches the code that reads it [schema]
CREATE FUNCTION remember(what text) RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.' || what, 'kept', false) $$;
CREATE FUNCTION recall() RETURNS text LANGUAGE sql STABLE AS $$ SELECT current_setting('app.computed', true) $$;
SELECT remember('computed');
SELECT DISTINCT recall() FROM tickets;

-- test: a query that moves rows may change one setting and read another
SET app.read = 'r';
SELECT set_config('app.written', count(DISTINCT a.id)::text, false), current_setting('app.read')
FROM tickets a JOIN tickets b ON a.id = b.id + 1;
SELECT DISTINCT current_setting('app.written') FROM tickets;

-- test: a cursor on one shard does not change settings behind the router's back [refused]
BEGIN;
DECLARE setter CURSOR FOR SELECT set_config('app.fetched', 'x', false) FROM tickets WHERE shard_key = 'k1';

-- test: a volatile item is evaluated only up to the limit
BEGIN;
CREATE FUNCTION checked(n bigint) RETURNS bigint LANGUAGE plpgsql AS $$ BEGIN ASSERT n <= 3; RETURN n; END $$;
SELECT checked(id) FROM shops ORDER BY id LIMIT 2 OFFSET 1;
SELECT checked(shop_id), count(*) FROM orders GROUP BY shop_id ORDER BY shop_id LIMIT 2;
ROLLBACK;

-- test: a lock in a condition is taken only up to the limit
BEGIN;
SELECT id FROM (SELECT * FROM shops ORDER BY id OFFSET 0) sorted WHERE pg_try_advisory_xact_lock(7, id::int) ORDER BY id LIMIT 2;
SET LOCAL enable_sort = off;
SELECT id FROM shops WHERE pg_try_advisory_xact_lock(8, id::int) ORDER BY id DESC LIMIT 2;
SELECT classid, objid FROM pg_locks WHERE locktype = 'advisory' AND classid IN (7, 8) AND pid = pg_backend_pid();
ROLLBACK;

-- test: a read of several shards shows the client's isolation level, and one time
SELECT DISTINCT current_setting('transaction_isolation') FROM tickets;
BEGIN;
SELECT DISTINCT timestamptz('now') = now() FROM tickets;
COMMIT;
