-- Data changes over several shards. Reference tables are also tested shard by shard, in tests/integration/writes.

-- test: update and delete without a key [writes]
UPDATE tickets SET priority = priority + $1 WHERE state = 'open' RETURNING shard_key, id, priority, mood, tags;
-- with: 2
DELETE FROM comments c WHERE votes < 0 RETURNING c.*;
DELETE FROM orders WHERE shop_id IN (1, 2, 3, 4) AND id > 1;
UPDATE tickets SET state = 'none' WHERE false;

-- test: an error on one shard undoes the others [fails, writes]
UPDATE tickets SET priority = CASE shard_key WHEN 'k5' THEN -1 ELSE 9 END;
INSERT INTO shops (id, name) VALUES (31, 'a'), (32, 'b'), (33, 'c'), (34, 'd'), (1, 'taken');

-- test: rows under many keys come back in their order [writes, ordered]
INSERT INTO tickets (id, shard_key, mood, tags, price) VALUES
  (101, $1, 'calm', '{a}', 1.005), (102, 'k2', $2, NULL, DEFAULT), ($3, $1, NULL, $4, 3), (104, 'größe', 'busy', '{}', -1),
  (105, 'k4'::text, DEFAULT, ARRAY['x'], 2), (106, E'k\x35', NULL, NULL, NULL)
RETURNING id, shard_key, mood, tags, price, state;
-- with: k1 | angry | 103 | {b,c}

-- test: skipped rows do not disturb the order [writes, ordered]
INSERT INTO tickets (shard_key, id) VALUES ('k1', 1), ('k2', 200), ('k3', 201), ('k1', 202), ('k2', 2), ('k4', 203), ('k2', 204)
ON CONFLICT DO NOTHING RETURNING id;
INSERT INTO shops (id, name) SELECT n, 'new' FROM unnest('{40,1,39,2,38,37,3,36}'::int[]) n ON CONFLICT (id) DO NOTHING RETURNING id;
INSERT INTO shops AS s VALUES (5, 'x'), (50, 'y'), (6, 'z'), (7, 'w'), (51, 'v')
ON CONFLICT (id) DO UPDATE SET name = excluded.name || s.name WHERE s.id <> 6 RETURNING id, name;

-- test: an upsert cannot change a row twice [fails, writes]
INSERT INTO shops VALUES (1, 'a'), (2, 'b'), (3, 'c'), (1, 'd') ON CONFLICT (id) DO UPDATE SET name = excluded.name;
INSERT INTO shops SELECT n % 5, 'a' FROM generate_series(1, 6) n ON CONFLICT (id) DO UPDATE SET name = excluded.name;

-- test: keys are computed as their column would store them [writes, ordered]
INSERT INTO shops (id, name) VALUES (20 + 1, 'a'), (-22, 'b'), (22.5, 'c'), (' 024', 'd'), (length($1) + 30, $1) RETURNING id;
-- with: abc
INSERT INTO tickets (shard_key, id) VALUES (007, 1), ('k' || 2, 300), (upper('k3'), 1), (1.50, 1), ('pad '::char(6), 1), ('a ', 1) RETURNING shard_key;
INSERT INTO readings VALUES (md5('2')::uuid, 1), ('{A0EEBC999C0B4EF8BB6D6BB9BD380A11}', 2) RETURNING device_id;
INSERT INTO tickets (shard_key, id) VALUES ((SELECT name FROM regions WHERE id = 2), 1) RETURNING shard_key;

-- test: a bad key gets Postgres's own error [fails, writes]
INSERT INTO shops (id, name) VALUES (41, 'a'), (NULL, 'b');
INSERT INTO shops (id, name) VALUES (41, 'a'), (DEFAULT, 'b');
INSERT INTO shops (name) VALUES ('a');
INSERT INTO shops DEFAULT VALUES;
INSERT INTO shops (id, name) VALUES (41, 'a'), ('x', 'b');
INSERT INTO shops (id, name) VALUES (41, 'a'), (1 / 0, 'b');
INSERT INTO shops (id, name) SELECT nullif(n, 45), 'a' FROM generate_series(41, 49) n;

-- test: values may read other shards [writes, ordered]
INSERT INTO orders (shop_id, id, total, placed, quantity) VALUES
  (1, 50, (SELECT max(price) FROM tickets), '2024-03-01', DEFAULT), ((SELECT max(id) FROM shops), 50, '1.5', NULL, 2.6)
RETURNING *;
INSERT INTO orders (shop_id, id) VALUES (2, (SELECT count(*) FROM notices) + 60) RETURNING *;

-- test: insert from arrays [writes, ordered]
INSERT INTO tickets (shard_key, id, mood) SELECT * FROM unnest($1::text[], $2::int[], $3::mood[]) RETURNING shard_key, mood;
-- with: {k1,k2,k3,k4,k1} | {401,402,403,404,405} | {calm,NULL,busy,angry,calm}

-- test: insert from a query that keeps the key [writes]
INSERT INTO comments SELECT id, shard_key, 50, state FROM tickets WHERE urgent RETURNING *;
INSERT INTO comments (shard_key, ticket_id, n, votes) SELECT shard_key, 0, 0, count(*) FROM tickets GROUP BY shard_key;

-- test: insert from a query that changes the key carries every type [writes]
INSERT INTO tickets
SELECT 'x' || id, id, title, state, mood, priority, weight, price, opened, due, spent, urgent, token, extra, tags FROM tickets;
INSERT INTO tickets (shard_key, id, opened, mood, due, tags, extra, priority)
SELECT id, 500, '2024-01-01 10:00+02', 'busy', NULL, '{a}', $1, 2.5 FROM shops;
-- with: {"a": 1}
INSERT INTO orders (shop_id, id) SELECT price + 100, id FROM tickets WHERE price IS NOT NULL AND shard_key LIKE 'k%';
INSERT INTO shops (id, name) SELECT id + 100, body FROM notices WHERE body IS NOT NULL;
INSERT INTO shops (id, name) SELECT id + 200, name FROM regions;
INSERT INTO shops (id, name) SELECT id + 300, state FROM tickets WHERE false;

-- test: insert from any form of query [writes, ordered]
WITH top AS (SELECT id, state FROM tickets ORDER BY id DESC LIMIT 4)
INSERT INTO shops (SELECT id, state FROM top ORDER BY id) RETURNING id;
INSERT INTO comments SELECT id, shard_key, 80 FROM tickets WHERE id < 15 ORDER BY id RETURNING ticket_id;
INSERT INTO shops VALUES (71, 'a'), (70, 'b'), (72, 'c') ORDER BY 1 LIMIT 2 RETURNING id;
INSERT INTO shops WITH n AS (SELECT 80 AS id) SELECT id, 'a' FROM n UNION ALL SELECT id + 1, 'b' FROM n RETURNING id;
INSERT INTO tickets (shard_key, id, tags[1], tags[2]) SELECT 'k' || n, 600, 'a', n::text FROM generate_series(1, 4) n RETURNING tags;

-- test: a value that is too long is not cut short [fails, writes]
INSERT INTO comments (shard_key, ticket_id, n, author) SELECT 'k' || n, 0, 0, repeat('x', n * 7) FROM generate_series(1, 3) n;

-- test: a filter or a value that needs other shards [writes]
UPDATE tickets SET priority = (SELECT max(priority) + 1 FROM tickets) WHERE id < 30 RETURNING id, priority;
DELETE FROM comments WHERE (shard_key, ticket_id) IN (SELECT shard_key, id FROM tickets ORDER BY id DESC LIMIT 9);
UPDATE tickets t SET title = s.name FROM shops s WHERE s.id = t.shop AND s.region = $1 RETURNING t.id, s.name;
-- with: 2
UPDATE tickets c SET state = p.state || '!' FROM tickets p WHERE (p.shard_key, p.id) = (c.parent_key, c.parent_id);
DELETE FROM orders o USING notices n WHERE n.id = o.shop_id RETURNING o.*, n.body;
UPDATE shops s SET region = (SELECT count(*) FROM tickets t WHERE t.shard_key = s.owner_key);
DELETE FROM shops WHERE NOT EXISTS (SELECT FROM tickets WHERE shop = shops.id AND urgent);

-- test: a claim from a queue over every shard [writes]
WITH next AS (SELECT shard_key, id FROM tickets WHERE state = 'open' ORDER BY id LIMIT 5 FOR UPDATE SKIP LOCKED)
UPDATE tickets t SET state = 'taken' FROM next WHERE (t.shard_key, t.id) = (next.shard_key, next.id) RETURNING t.id;

-- test: an unsharded table is written from sharded ones [writes]
INSERT INTO notices SELECT 100 + id, shard_key, title FROM tickets WHERE id < 12 RETURNING *;
UPDATE notices n SET body = (SELECT count(*) FROM tickets t WHERE t.shard_key = n.about_key);
DELETE FROM notices WHERE about_key IN (SELECT owner_key FROM shops);

-- test: a key may be assigned if its row stays [writes]
UPDATE tickets SET shard_key = shard_key || '', state = 'same' WHERE id < 20;
UPDATE tickets SET shard_key = $1, state = 'saved' WHERE id = 4 RETURNING id;
-- with: k4
INSERT INTO shops VALUES (1, 'a'), (2, 'b'), (3, 'c') ON CONFLICT (id) DO UPDATE SET id = excluded.id + 0, name = excluded.name;

-- test: a row moves to the shard of its new key [writes]
UPDATE shops SET id = id + 100;

-- test: a row moves to its parent on another shard [schema]
CREATE TABLE stalls (shop_id bigint REFERENCES shops);
INSERT INTO stalls SELECT id FROM shops;
UPDATE stalls SET shop_id = 13 - shop_id;

-- test: a row is never stranded by an upsert [refused]
INSERT INTO shops SELECT n, 'a' FROM generate_series(1, 12) n ON CONFLICT (id) DO UPDATE SET id = shops.id + 100;

-- test: a row moves after a query of WITH [writes]
WITH moved AS (UPDATE shops SET id = id + 100 RETURNING 1) SELECT count(*) FROM moved;

-- test: merge from a source on the same shards [writes]
MERGE INTO comments c USING tickets t ON (c.shard_key, c.ticket_id, c.n) = (t.shard_key, t.id, 1)
WHEN MATCHED AND t.urgent THEN DELETE
WHEN MATCHED THEN UPDATE SET votes = t.priority
WHEN NOT MATCHED THEN INSERT VALUES (t.id, t.shard_key, 1);

-- test: merge from a source elsewhere [writes]
MERGE INTO shops s USING (VALUES (1, 'one'), (2, NULL), (60, 'sixty'), (61, $1)) AS v (id, name) ON s.id = v.id
WHEN MATCHED AND v.name IS NULL THEN DELETE
WHEN MATCHED THEN UPDATE SET name = v.name
WHEN NOT MATCHED THEN INSERT (name, id) VALUES (v.name, v.id);
-- with: more
MERGE INTO shops USING tickets t ON t.id + 5 = shops.id
WHEN MATCHED THEN UPDATE SET owner_key = t.shard_key WHEN NOT MATCHED AND t.id < 20 THEN INSERT VALUES (t.id + 5, t.state);
MERGE INTO tickets t USING shops s ON t.shop = s.id WHEN MATCHED THEN UPDATE SET title = s.name;
MERGE INTO notices n USING shops s ON n.id = s.id WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (s.id);

-- test: queries of WITH that write [writes]
WITH gone AS (DELETE FROM orders WHERE quantity = 1 RETURNING total) SELECT count(*), sum(total) FROM gone;
WITH gone AS (DELETE FROM tickets WHERE state = 'Held' RETURNING *)
INSERT INTO comments SELECT id, shard_key, 70, 'gone' FROM gone;
WITH shop (n) AS (INSERT INTO shops VALUES (91, 'a'), (92, $1), (93, 'c') RETURNING id),
  first AS (INSERT INTO orders SELECT n, 1 FROM shop RETURNING shop_id),
  noted AS (INSERT INTO notices SELECT n FROM shop),
  taxed AS (UPDATE regions SET tax = 0.5 RETURNING *)
SELECT shop_id FROM first ORDER BY 1 DESC;
-- with: b
WITH before AS (SELECT max(votes) AS most FROM comments), cleared AS (UPDATE comments SET votes = 0 RETURNING n)
SELECT most, count(*) FROM before, cleared GROUP BY most;
WITH known AS (UPDATE shops SET name = 'seen' WHERE id IN (1, 2, 95) RETURNING id)
INSERT INTO shops SELECT n, 'new' FROM unnest('{1,2,95}'::int[]) n WHERE n NOT IN (SELECT id FROM known);
WITH untold AS (DELETE FROM readings) SELECT 1;

-- test: a query never sees what another of its statement wrote [writes]
WITH changed AS (UPDATE tickets SET priority = 0 RETURNING 1) SELECT sum(priority) FROM tickets;
WITH gone AS (DELETE FROM orders WHERE quantity = 1 RETURNING 1) SELECT (SELECT count(*) FROM gone), count(*) FROM ONLY public.orders;
WITH made AS (INSERT INTO shops VALUES (1, 'a'), (71, 'b'), (72, 'c'), (73, 'd') ON CONFLICT DO NOTHING RETURNING *)
TABLE made UNION ALL SELECT * FROM shops s WHERE s.id IN (1, 71, 72, $1);
-- with: 73
WITH gone AS (DELETE FROM notices RETURNING id), cleared AS (UPDATE comments SET votes = 0) TABLE notices;

-- test: one statement writes a table under several keys [writes]
WITH a AS (UPDATE shops SET name = 'a' WHERE id = 1 RETURNING 1), b AS (DELETE FROM shops WHERE id IN (2, 3) RETURNING 1)
UPDATE shops SET name = (SELECT count(*) FROM a, b) WHERE id IN (4, $1);
-- with: 5

-- test: one statement never writes a row twice [writes]
WITH a AS (UPDATE shops SET name = 'a' WHERE id IN (1, 2, 3, 4) RETURNING 1)
UPDATE shops SET name = (SELECT count(*) FROM a) WHERE id IN (5, $1);
-- with: 3

-- test: returned rows are sorted over all shards [writes]
WITH seen AS (UPDATE tickets SET priority = 1 RETURNING shard_key, id) SELECT * FROM seen ORDER BY id DESC, shard_key;

-- test: returned columns keep their collation [writes]
WITH seen AS (UPDATE tickets SET priority = 1 RETURNING title AS label), again AS (SELECT label FROM seen)
SELECT label FROM again ORDER BY 1;

-- test: a collation that is not known is not guessed [refused]
WITH seen AS (UPDATE tickets SET priority = 1 RETURNING title || 'x' AS label) SELECT min(label) FROM seen;

-- test: a ctid stays with its shard [writes]
DELETE FROM tickets WHERE ctid IN (SELECT ctid FROM tickets WHERE id = 3);
DELETE FROM tickets t WHERE t.ctid = ANY (ARRAY(SELECT ctid FROM tickets ORDER BY id, shard_key LIMIT 4));
UPDATE shops SET name = 'one' WHERE ctid = (SELECT s.ctid FROM shops s WHERE id = 2);
WITH gone AS (DELETE FROM shops WHERE ctid IN (SELECT ctid FROM shops ORDER BY id LIMIT 2 FOR UPDATE) RETURNING id) TABLE gone;

-- test: a ctid alone names no row [refused]
DELETE FROM tickets WHERE ctid = '(0,1)';

-- test: one row of VALUES can be a set [writes]
INSERT INTO shops VALUES (generate_series(60, 69), 'many', DEFAULT) RETURNING id;

-- test: MERGE finds its key under any spelling [writes]
MERGE INTO orders o USING (VALUES (1, 50), (2, 50), (3, 50), (4, 50)) v (shop, n) ON (o.shop_id, o.id) = (v.shop, v.n)
WHEN NOT MATCHED THEN INSERT VALUES (shop, n);

-- test: rows are staged in a temporary table [schema]
CREATE TEMP TABLE staged AS SELECT n AS shop, 'staged' AS label FROM generate_series(1, 40) n;
UPDATE shops SET name = label FROM staged WHERE shop = id;
INSERT INTO shops SELECT * FROM staged ON CONFLICT DO NOTHING;
DELETE FROM orders WHERE shop_id IN (SELECT s.shop FROM staged s WHERE s.shop < 5);
MERGE INTO shops USING staged AS s ON id = shop + 30 WHEN NOT MATCHED THEN INSERT VALUES (shop + 30, label);
DROP TABLE staged;

-- test: a reference table takes the home shard's own values [writes]
BEGIN;
UPDATE regions SET name = txid_current() || current_database() || xmin;
SELECT count(DISTINCT r.name) FROM shops s JOIN regions r ON r.id = 1;
ROLLBACK;

-- test: a reference table is written in every way [writes]
INSERT INTO regions VALUES (10, 'a', 0.5), (11, $1, DEFAULT) RETURNING *;
-- with: b
UPDATE regions SET id = id + 20, tax = coalesce(tax, 0) + 0.01 WHERE id > 9 RETURNING id;
INSERT INTO regions SELECT id, name FROM shops WHERE id < 7 ON CONFLICT (id) DO UPDATE SET name = excluded.name RETURNING *;
UPDATE regions r SET name = (SELECT count(*) FROM tickets WHERE region = r.id);
DELETE FROM regions WHERE id IN (SELECT id FROM notices WHERE about_key = 'k3') RETURNING name;
MERGE INTO regions r USING (VALUES (1), (40)) v (id) ON r.id = v.id WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (v.id, 'm');
SELECT s.id, r.* FROM shops s, regions r;

-- test: a statement has one time [schema]
CREATE TABLE stamps (shard_key varchar, n int, made timestamptz DEFAULT now(), seen timestamptz);
INSERT INTO stamps (shard_key, seen) VALUES ('k1', now()), ('k2', current_timestamp), ('k3', now()), ('k4', now());
SELECT count(DISTINCT made), bool_and(made = seen) FROM stamps;
INSERT INTO stamps SELECT shard_key, 1 FROM tickets;
INSERT INTO stamps (shard_key, n) SELECT DISTINCT id, 2 FROM shops;
INSERT INTO stamps VALUES ('k1', 3, DEFAULT), ('k2', 3, DEFAULT), ('k3', 3, DEFAULT), ('k4', 3, DEFAULT);
COPY stamps (shard_key, n) FROM STDIN;
k1	4
k2	4
k3	4
k4	4
\.
SELECT n, count(DISTINCT made) FROM stamps GROUP BY n;
UPDATE stamps SET made = DEFAULT, seen = transaction_timestamp();
SELECT count(DISTINCT made), bool_and(made = seen) FROM stamps;
DROP TABLE stamps;

-- test: a key drops the spaces that do not fit [schema]
CREATE TABLE short (shard_key varchar(2), n int);
INSERT INTO short VALUES ('k1  ', 1), ('k2 ', 2), ('k3   ', 3), ('ö  ', 4);
INSERT INTO short SELECT 'k' || n || '  ', n FROM generate_series(4, 9) n;
COPY short FROM STDIN CSV;
k1 ,5
k2  ,5
"k3   ",5
\.
SELECT n FROM short WHERE shard_key = 'k1';

-- test: a key may be NULL [schema]
CREATE TABLE loose (shard_key varchar, n int);
INSERT INTO loose VALUES ('k1', 1), (NULL, 2);

-- test: a key is never taken from another client's sequence [fails, schema]
CREATE SEQUENCE numbers;
INSERT INTO shops VALUES (currval('numbers'), 'a');

-- test: writes through a view [schema]
CREATE VIEW stores AS SELECT name AS label, id AS number FROM shops;
INSERT INTO stores VALUES ('a', 61), ('b', 62), ('c', 63), ('d', 64) RETURNING *;
INSERT INTO stores (number, label) SELECT id + 100, state FROM tickets WHERE id < 9;
UPDATE stores SET label = upper(label);

-- test: a foreign key is checked after all the queries that share their keys [schema]
CREATE TABLE stalls (shop_id bigint REFERENCES shops);
INSERT INTO stalls SELECT id FROM shops;
WITH closed AS (DELETE FROM shops WHERE id < 6 RETURNING id),
  emptied AS (DELETE FROM stalls WHERE shop_id IN (SELECT id FROM closed) RETURNING 1)
SELECT count(*) FROM emptied;

-- test: a value that WITH draws is the same on every shard [writes]
BEGIN;
WITH batch AS (SELECT gen_random_uuid() AS id) UPDATE tickets SET token = batch.id FROM batch;
SELECT count(DISTINCT token) FROM tickets;
ROLLBACK;

-- test: no shard draws its own value in FROM [refused]
UPDATE tickets SET token = batch FROM gen_random_uuid() AS batch;

-- test: a key that is copied from a longer column drops the spaces that do not fit [schema]
CREATE TABLE long (shard_key varchar(9), n int);
CREATE TABLE short (shard_key varchar(2), n int);
INSERT INTO long SELECT 'k' || n || '  ', n FROM generate_series(1, 9) n;
INSERT INTO short SELECT * FROM long;
INSERT INTO short SELECT shard_key::text, n FROM long WHERE shard_key = 'k4  ';
MERGE INTO short USING long ON short.shard_key = long.shard_key WHEN NOT MATCHED THEN INSERT VALUES (long.shard_key, 0);
SELECT n FROM short WHERE shard_key = 'k1';

-- test: MERGE does not turn a function's value into a record [refused]
MERGE INTO shops USING generate_series(1, 9) AS wanted (number) ON id = number
WHEN MATCHED THEN UPDATE SET name = wanted::text
WHEN NOT MATCHED THEN INSERT VALUES (number, 'new');

-- test: MERGE takes a function's value by the name of its source [writes]
MERGE INTO shops USING generate_series(1, 60, 7) AS wanted ON id = wanted
WHEN MATCHED THEN UPDATE SET name = wanted::text
WHEN NOT MATCHED THEN INSERT VALUES (wanted, wanted.wanted::text);

-- test: a default cannot recall the key, which another connection drew [refused, schema]
CREATE TABLE bills (shop_id serial, label text DEFAULT 'B-' || currval('bills_shop_id_seq'), n int);
INSERT INTO bills (n) VALUES (1);

-- test: nor can a default of COPY [refused, schema]
CREATE TABLE bills (shop_id serial, label text DEFAULT 'B-' || lastval(), n int);
COPY bills (n) FROM STDIN;
1
\.

-- test: a default recalls what the same row drew on its shard [schema]
CREATE TABLE bills (shop_id bigint, id serial, label text DEFAULT 'B-' || currval('bills_id_seq'));
INSERT INTO bills (shop_id) VALUES (1), (2), (3), (4), (5), (6) RETURNING label = 'B-' || id;
DELETE FROM bills;

-- test: a system catalog is not written on one shard alone [refused]
UPDATE pg_enum SET enumlabel = 'quiet' WHERE enumlabel = 'calm';

-- test: checking the key does not bring in SELECT policies [schema]
CREATE TABLE cards (shard_key varchar, hidden boolean);
INSERT INTO cards VALUES ('k1', false), ('k1', true);
GRANT SELECT, UPDATE ON cards TO pg_monitor;
ALTER TABLE cards ENABLE ROW LEVEL SECURITY;
CREATE POLICY reading ON cards FOR SELECT USING (NOT hidden);
CREATE POLICY editing ON cards FOR UPDATE USING (true);
UPDATE cards SET shard_key = 'k1';
SET ROLE pg_monitor;
UPDATE cards SET shard_key = 'k1' WHERE hidden IS NOT NULL;
UPDATE cards SET shard_key = 'k1', hidden = false;

-- test: nor does comparing the copies of a reference table [schema]
CREATE TABLE labels (id int PRIMARY KEY, hidden boolean);
INSERT INTO labels VALUES (1, false), (2, true);
GRANT SELECT, DELETE ON labels TO pg_monitor;
ALTER TABLE labels ENABLE ROW LEVEL SECURITY;
CREATE POLICY reading ON labels FOR SELECT USING (NOT hidden);
CREATE POLICY deleting ON labels FOR DELETE USING (true);
SET ROLE pg_monitor;
DELETE FROM labels;

-- test: an identity key may be assigned its default [schema]
CREATE TABLE bills (shop_id int GENERATED ALWAYS AS IDENTITY, n int);
UPDATE bills SET shop_id = DEFAULT;

-- test: an insert trigger cannot recall the key [refused, schema]
CREATE TABLE bills (shop_id serial, n int);
CREATE FUNCTION numbered() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.n := lastval(); RETURN NEW; END';
CREATE TRIGGER numbered BEFORE INSERT ON bills FOR EACH ROW EXECUTE FUNCTION numbered();
INSERT INTO bills DEFAULT VALUES;

-- test: the VALUES of an insert hold subqueries over all shards [writes]
INSERT INTO notices VALUES ((SELECT count(*) + 900 FROM orders), (SELECT max(shard_key) FROM tickets), (SELECT sum(1) FROM shops));
INSERT INTO regions VALUES ((SELECT count(id) FROM orders), (SELECT min(name) FROM shops s WHERE EXISTS (SELECT FROM orders WHERE id = s.id)));
