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
