-- Several writes in one statement: they share a snapshot, and constraints wait for its end.

-- test: two writes to one table [writes]
WITH a AS (UPDATE tickets SET state = 'closed' WHERE state = 'open' RETURNING 1),
  b AS (DELETE FROM tickets WHERE state = 'closed' RETURNING id, title)
SELECT (SELECT count(*) FROM a), (SELECT sum(id) FROM b), (SELECT min(title) FROM b), (SELECT count(*) FROM tickets);

-- test: the write that is read first gets a row that two change [writes]
WITH a AS (UPDATE orders SET quantity = 70 WHERE id < 3 RETURNING 1), b AS (UPDATE orders SET total = 1 WHERE id > 1 RETURNING 1)
SELECT (SELECT count(*) FROM b), (SELECT count(*) FROM a);
WITH a AS (UPDATE shops SET name = 'a'), b AS (UPDATE shops SET name = 'b' WHERE id < 7) SELECT count(*) FROM shops;
WITH a AS (DELETE FROM comments WHERE n = 1) UPDATE comments SET votes = 9 WHERE ticket_id < 20 RETURNING n;

-- test: the main query goes before a write that nothing reads [writes]
WITH most AS (SELECT max(id) AS id FROM shops), a AS (UPDATE shops SET name = 'a' WHERE id < (SELECT id FROM most))
UPDATE shops SET name = 'main' WHERE id > (SELECT min(id) + 5 FROM shops) RETURNING id;

-- test: so it meets the rows that the other would delete [fails]
WITH gone AS (DELETE FROM shops WHERE id < 5) INSERT INTO shops VALUES (1, 'a'), (2, 'b'), (3, 'c');

-- test: keys come from the rows that an earlier write returns [writes]
WITH a AS (UPDATE shops SET name = 'a' WHERE id = 1 RETURNING ARRAY[1, 2, 3, 4, NULL]::bigint[] AS next),
  b AS (UPDATE shops SET name = 'b' WHERE id IN (SELECT unnest(next) FROM a) RETURNING 1)
SELECT count(*) FROM a;
WITH a AS (UPDATE shops SET name = 'c' WHERE id IN (5, $1) RETURNING id + 2 AS next)
UPDATE shops s SET name = 'd' FROM a WHERE s.id = a.next RETURNING s.id;
-- with: 6
WITH a AS (UPDATE tickets SET priority = 0 WHERE id IN (7, 22) RETURNING parent_key, parent_id)
DELETE FROM tickets WHERE (shard_key, id) IN (SELECT * FROM a) RETURNING id;
WITH a AS (UPDATE shops SET name = 'e' WHERE id = 9 RETURNING ARRAY[id, id + 1, id + 2] AS next)
DELETE FROM shops USING a WHERE id = ANY (next) RETURNING id;

-- test: a write that finds no keys stays on one shard [one-shard, writes]
WITH a AS (UPDATE tickets SET priority = 1, opened = now() - (now() - opened) WHERE shard_key = $1 RETURNING NULL::text[] AS waiters),
  b AS (INSERT INTO comments SELECT 1, $1, 77 WHERE EXISTS (SELECT 1 FROM a)
    ON CONFLICT (shard_key, ticket_id, n) DO UPDATE SET votes = 1 RETURNING 1),
  c AS (UPDATE tickets SET priority = 2 WHERE shard_key IN (SELECT unnest(a.waiters) FROM a) RETURNING 1)
SELECT count(*) FROM a;
-- with: k1

-- test: a later write does not see inserted rows [writes]
WITH a AS (INSERT INTO shops VALUES (31, 'a'), (32, 'b'), (33, 'c') RETURNING id)
UPDATE shops SET name = 'seen' WHERE id > (SELECT min(id) - 22 FROM a) RETURNING id;
WITH a AS (INSERT INTO shops SELECT n, 'x' FROM generate_series(41, 49) n RETURNING id), b AS (DELETE FROM shops WHERE id > 11 RETURNING id)
SELECT * FROM a UNION ALL SELECT -id FROM b;

-- test: an upsert cannot change a row that another part has stored [fails]
WITH a AS (UPDATE shops SET name = 'a' WHERE id < 5 RETURNING id)
INSERT INTO shops SELECT min(id) + 1, 'b' FROM a ON CONFLICT (id) DO UPDATE SET name = excluded.name;

-- test: but it can change the others [writes]
WITH a AS (UPDATE shops SET name = 'a' WHERE id < 5 RETURNING id)
INSERT INTO shops SELECT id + 10, 'b' FROM a ON CONFLICT (id) DO UPDATE SET name = excluded.name WHERE shops.id > 11 RETURNING id;

-- test: two writes to a reference table or an unsharded one [writes]
WITH a AS (UPDATE regions SET tax = 0.3 WHERE id < 3 RETURNING 1), b AS (DELETE FROM regions WHERE id > 1 RETURNING 1)
SELECT (SELECT count(*) FROM a), (SELECT count(*) FROM b);
WITH a AS (UPDATE notices SET body = 'a' WHERE id < 3 RETURNING id), b AS (UPDATE shops SET name = 'b' RETURNING 1)
DELETE FROM notices WHERE id < (SELECT count(*) FROM a) + (SELECT count(*) FROM b) - 9 RETURNING id;

-- test: a cascade to another table does not stand in the way [schema]
CREATE TABLE stalls (shop_id bigint REFERENCES shops ON UPDATE CASCADE ON DELETE CASCADE);
INSERT INTO stalls SELECT id FROM shops;
WITH a AS (UPDATE shops SET name = 'a' WHERE id = 1 RETURNING id + 1 AS next) DELETE FROM shops WHERE id IN (SELECT next FROM a);
WITH a AS (DELETE FROM shops WHERE id > 8 RETURNING 1), b AS (DELETE FROM stalls WHERE shop_id > 6 RETURNING 1)
SELECT (SELECT count(*) FROM a), (SELECT count(*) FROM b);

-- test: children may be written before their parents [schema]
CREATE TABLE stalls (shop_id bigint REFERENCES shops, made timestamptz DEFAULT now());
WITH kid AS (INSERT INTO stalls SELECT generate_series(21, 26) RETURNING shop_id) INSERT INTO shops SELECT shop_id, 'a' FROM kid;
WITH kid AS (INSERT INTO stalls VALUES (31), (32), (33)) INSERT INTO shops VALUES (33, 'c'), (1, 'z'), (32, 'b'), (31, $1)
ON CONFLICT DO NOTHING RETURNING id;
-- with: a
WITH wanted AS (SELECT id + 40 AS id FROM shops WHERE id < 6), kid AS (INSERT INTO stalls SELECT id FROM wanted RETURNING shop_id),
  parent AS (INSERT INTO shops SELECT id, 'd' FROM wanted RETURNING id)
SELECT (SELECT sum(shop_id) FROM kid), (SELECT sum(id) FROM parent);
SELECT count(DISTINCT made) FROM stalls WHERE shop_id > 40;
DROP TABLE stalls;

-- test: a child whose parent never comes is an error [fails, schema]
CREATE TABLE stalls (shop_id bigint REFERENCES shops);
WITH kid AS (INSERT INTO stalls SELECT generate_series(21, 26) RETURNING shop_id)
INSERT INTO shops SELECT shop_id, 'a' FROM kid WHERE shop_id < 26;

-- test: a constraint that cannot wait is not reported as broken [refused, schema]
CREATE TABLE stalls (shop_id bigint REFERENCES shops);
WITH kid AS (INSERT INTO stalls SELECT generate_series(21, 26) RETURNING shop_id)
INSERT INTO shops SELECT 47 - shop_id, 'a' FROM kid;

-- test: deferrable keys can be swapped [schema]
CREATE TABLE shelves (shop_id bigint, n int, place int, UNIQUE (shop_id, place) DEFERRABLE);
INSERT INTO shelves SELECT id, n, n FROM shops, generate_series(1, 2) n;
WITH a AS (UPDATE shelves SET place = 2 WHERE n = 1 RETURNING shop_id), b AS (UPDATE shelves SET place = 1 WHERE n = 2 RETURNING 1)
SELECT (SELECT count(*) FROM a), (SELECT count(*) FROM b);
WITH a AS (UPDATE shelves SET place = 1 WHERE n = 1 AND shop_id < 9 RETURNING shop_id)
UPDATE shelves SET place = 2 WHERE n = 2 AND shop_id IN (SELECT shop_id FROM a);

-- test: a later query's name does not hide a table from an earlier one [writes]
WITH a AS (UPDATE shops SET name = 'a' WHERE id IN (SELECT max(shop_id) - 2 FROM orders) RETURNING id), orders AS (SELECT 1 AS shop_id)
SELECT * FROM a, orders;

-- test: an upsert whose SET reads another upsert of the same row [refused]
WITH first AS (INSERT INTO shops VALUES (2, 'a'), (3, 'a') ON CONFLICT (id) DO UPDATE SET name = 'a' RETURNING id, name)
INSERT INTO shops VALUES (2, 'b') ON CONFLICT (id) DO UPDATE SET (id, name) = (SELECT id, name FROM first WHERE first.id = shops.id);

-- test: a recursive query finds the rows that writes change, in any order of the list [writes]
WITH RECURSIVE gone AS (DELETE FROM comments WHERE ticket_id IN (SELECT n FROM steps) RETURNING votes),
  steps (n) AS (SELECT min(id) FROM tickets UNION SELECT t.id FROM steps JOIN tickets t ON t.id = n + 2 WHERE n < 9)
SELECT count(*), sum(votes), (SELECT max(n) FROM steps) FROM gone;
WITH RECURSIVE renamed AS (UPDATE shops SET name = 'r' WHERE id < 4 RETURNING id),
  up (id) AS (SELECT id FROM renamed UNION ALL SELECT id * 3 FROM up WHERE id < 9)
UPDATE orders SET quantity = 7 WHERE id IN (SELECT id FROM up) RETURNING id;
