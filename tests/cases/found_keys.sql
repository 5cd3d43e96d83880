-- A write that takes its keys from an earlier one is first tried on that one's shard.

CREATE TABLE waits (shard_key text PRIMARY KEY, state text, name text UNIQUE, waiters text[]);
INSERT INTO waits SELECT 'w' || n, 'asleep', 'name' || n FROM generate_series(1, 9) n;
UPDATE waits SET waiters = '{w1,w3,w4,w5,w6}' WHERE shard_key = 'w2';

-- test: without keys the statement stays there [one-shard]
BEGIN;
WITH done AS (UPDATE waits SET state = 'done', name = NULL WHERE shard_key = $1 AND name IS NULL RETURNING waiters),
  woken AS (UPDATE waits SET state = 'awake' WHERE shard_key IN (SELECT unnest(waiters) FROM done) RETURNING 1)
SELECT count(*) FROM done;
-- with: w1
ROLLBACK;

-- test: with keys the attempt is undone, and earlier work is kept
BEGIN;
UPDATE waits SET state = 'first' WHERE shard_key = 'w2';
WITH done AS (UPDATE waits SET state = state || ' done', name = NULL WHERE shard_key = $1 RETURNING waiters),
  woken AS (UPDATE waits SET state = 'awake' WHERE shard_key IN (SELECT unnest(waiters) FROM done) RETURNING 1)
SELECT count(*) FROM done;
-- with: w2
SELECT * FROM waits;
ROLLBACK;

-- test: an error that is due to the missing rows is not raised
BEGIN;
WITH done AS (UPDATE waits SET name = 'other' WHERE shard_key = $1 RETURNING waiters),
  woken AS (DELETE FROM waits WHERE shard_key IN (SELECT unnest(waiters) FROM done) RETURNING 1)
SELECT 10 / count(*) FROM woken;
-- with: w2
ROLLBACK;

-- test: a large result of the attempt does not reach the client
BEGIN;
WITH done AS (UPDATE waits SET name = 'large' WHERE shard_key = $1 RETURNING waiters),
  woken AS (UPDATE waits SET state = 'awake' WHERE shard_key IN (SELECT unnest(waiters) FROM done) RETURNING 1)
SELECT repeat('x', 100000), (SELECT count(*) FROM woken) FROM generate_series(1, 30);
-- with: w2
ROLLBACK;

-- test: outside a block too
WITH done AS (UPDATE waits SET state = state || '+' WHERE shard_key = $1 RETURNING waiters)
UPDATE waits SET state = state || '+' WHERE shard_key IN (SELECT unnest(waiters) FROM done);
-- with: w2
SELECT * FROM waits;
