-- Rows that move between shards. One table is large, so that the plans for large tables are chosen.
CREATE TABLE clicks (shard_key text, ticket int, n int, doc json);
INSERT INTO clicks SELECT 'k' || n % 50, nullif(n % 90, 7), n, json_build_object('n', n) FROM generate_series(1, 30000) n;
ANALYZE;

-- test: many groups and partitions are spread over the shards
SELECT count(*), sum(c) FROM (SELECT n, count(*) AS c FROM clicks GROUP BY n) counts;
SELECT nullif(n, 5) AS m, array_agg(ticket) FROM clicks GROUP BY 1 ORDER BY 1 NULLS FIRST LIMIT 6;
SELECT ticket, max(r) FROM (SELECT ticket, rank() OVER (PARTITION BY ticket ORDER BY n) AS r FROM clicks) ranked GROUP BY 1;

-- test: one side of a join is aggregated before it moves
SELECT t.id, count(c.n), sum(c.n), min(c.n) FROM tickets t LEFT JOIN clicks c ON c.ticket = t.id + 40 GROUP BY t.id;
SELECT t.state, count(c.n), avg(c.n) FROM tickets t FULL JOIN clicks c ON c.ticket = t.parent_id GROUP BY ROLLUP (t.state);
SELECT t.state, count(*) FROM tickets t FULL JOIN clicks c ON c.ticket = t.parent_id GROUP BY t.state;
SELECT a.ticket, count(*) FROM clicks a JOIN clicks b ON b.n = a.ticket GROUP BY 1;

-- test: correlated subqueries are looked up for NULL and repeated values
SELECT id, (SELECT count(*) FROM clicks WHERE ticket IS NOT DISTINCT FROM t.parent_id AND n < 200) FROM tickets t;
SELECT id, (SELECT max(id) FROM tickets WHERE price < t.price), (SELECT name FROM shops WHERE id = t.shop) FROM tickets t;
SELECT id FROM tickets t WHERE priority NOT IN (SELECT quantity FROM orders WHERE id = t.id);
SELECT id, ARRAY(SELECT tags::text FROM tickets WHERE parent_id = t.id ORDER BY id) FROM tickets t;
SELECT id, (SELECT jsonb_agg(o ORDER BY shop_id) FROM orders o WHERE o.id = t.id) FROM tickets t;
SELECT state, (SELECT count(*) FROM comments WHERE author < state) FROM tickets GROUP BY state;
SELECT r.id, t.id FROM regions r LEFT JOIN LATERAL (SELECT id FROM tickets WHERE region = r.id ORDER BY title, id LIMIT 2) t ON true;

-- test: a write searches moved rows for each of its own [writes]
UPDATE tickets t SET priority = (SELECT count(*) FROM clicks WHERE ticket = t.parent_id), title = (SELECT max(n) FROM clicks c WHERE c.shard_key = t.parent_key AND n % 7 = 0);
UPDATE tickets t SET region = (SELECT sum(b.n) FROM clicks a JOIN clicks b ON b.n = a.ticket WHERE a.n = t.id + 0 AND a.n = t.id);
UPDATE tickets t SET parent_id = (SELECT min(n) FROM clicks WHERE n > t.id AND ticket = 3), priority = (SELECT n FROM clicks WHERE t.id >= n AND n % 4 = 1 ORDER BY n DESC LIMIT 1);
UPDATE tickets t SET title = (SELECT min(title) FROM tickets WHERE title > t.title), due = (SELECT max(due) FROM tickets WHERE due < t.due);
DELETE FROM tickets t WHERE 2 > (SELECT count(*) FROM tickets u LEFT JOIN clicks c ON c.n = u.id WHERE u.price = t.price);
MERGE INTO shops s USING regions r ON r.id = s.region WHEN MATCHED THEN UPDATE SET name = (SELECT max(doc::text) FROM clicks WHERE n = s.id) || r.name;

-- test: a locking read and a recursion search moved rows
SELECT id, (SELECT array_agg(n ORDER BY n) FROM clicks WHERE ticket = t.id AND n < 900) FROM tickets t FOR UPDATE;
SELECT t.id, c.n FROM tickets t LEFT JOIN LATERAL (SELECT n FROM clicks WHERE ticket = t.parent_id ORDER BY n LIMIT 2) c ON true FOR UPDATE OF t;
WITH RECURSIVE walk AS (
    SELECT min(ticket) AS at FROM clicks UNION ALL SELECT (SELECT min(ticket) FROM clicks WHERE ticket > walk.at) FROM walk WHERE at IS NOT NULL
) SELECT at FROM walk;
BEGIN;
CREATE INDEX ON clicks (shard_key);
WITH RECURSIVE walk AS (
    SELECT max(shard_key) AS at FROM clicks UNION ALL SELECT (SELECT max(shard_key) FROM clicks WHERE n > 9 AND shard_key < walk.at) FROM walk WHERE at IS NOT NULL
) SELECT at, n FROM walk, LATERAL (SELECT n FROM clicks WHERE shard_key = at ORDER BY n LIMIT 1) head;
ROLLBACK;

-- test: a subquery that Postgres skips cannot fail
SELECT id, CASE WHEN priority > 0 THEN (SELECT count(*) FROM orders WHERE quantity = 6 / t.priority) END FROM tickets t;
SELECT id, CASE WHEN id < 0 THEN (SELECT id FROM orders WHERE shop_id = t.shop) END FROM tickets t;

-- test: a subquery that would fail does no harm if its rows are not needed
SELECT id, CASE WHEN id < 0 THEN (SELECT sum(1 / (id - id)) FROM orders) END FROM tickets;
SELECT id FROM tickets WHERE id >= 0 OR id IN (SELECT 1 / (id - id) FROM orders);
SELECT (SELECT max(name::int) FROM shops) FROM tickets WHERE id < 0;
SELECT coalesce(id, (SELECT n FROM clicks WHERE 1 / (n - 29000) > 5 ORDER BY n LIMIT 1)) FROM tickets;
WITH bad AS (SELECT max(1 / (id - id)) AS m FROM orders) SELECT coalesce(id, (TABLE bad), (TABLE bad)) FROM tickets;
SELECT CASE WHEN id < 0 THEN (SELECT (SELECT id FROM orders) + max(id) FROM shops) END FROM tickets;

-- test: a write goes on after a subquery that it does not need has failed [writes]
BEGIN;
UPDATE shops SET name = 'kept';
UPDATE tickets SET priority = CASE WHEN id < 0 THEN (SELECT max(1 / (id - id)) FROM orders) ELSE 3 END;
INSERT INTO shops VALUES (801, 'a'), (802, 'b'), (803, 'c')
ON CONFLICT (id) DO UPDATE SET region = (SELECT max(1 / (id - id)) FROM tickets);
COMMIT;

-- test: a subquery that fails and is needed gives its own error [fails]
SELECT id, CASE WHEN id = 5 THEN (SELECT sum(1 / (id - id)) FROM orders) END FROM tickets;
SELECT id FROM shops WHERE id IN (SELECT state::int FROM tickets);
SELECT (SELECT (SELECT id FROM orders) + max(id) FROM shops);
SELECT id FROM tickets LIMIT (SELECT max(1 / (id - id)) FROM orders);
DELETE FROM shops WHERE id IN (SELECT 1 / (id - id) FROM tickets);

-- test: an explicit collation outlasts grouping
SELECT state COLLATE "C" < title, count(*) FROM tickets GROUP BY state COLLATE "C", title;
SELECT max(state COLLATE "C") < min(title), max(lower(state COLLATE "C") || 'x') < min(title) FROM tickets;
SELECT title, max(state COLLATE "C") FROM tickets GROUP BY title HAVING max(state COLLATE "C") > title;

-- test: an outer value without a binary format is not looked up
SELECT id, (SELECT count(*) FROM orders WHERE id = length(t.item::text) - 10)
FROM (SELECT id, makeaclitem(0, 10, 'SELECT', false) AS item FROM tickets) t;

-- test: a scalar subquery with several matches fails [fails]
SELECT id, (SELECT id FROM orders WHERE shop_id = t.shop) FROM tickets t;

-- test: sorted rows keep their order through a look-up [ordered]
SELECT id, (SELECT count(*) FROM orders WHERE id = s.id) FROM (SELECT id FROM tickets ORDER BY title, id LIMIT 30) s;

-- test: a volatile CTE has one value in every step
WITH drawn AS (SELECT id, random() AS r FROM tickets) SELECT count(*) FROM drawn WHERE r = (SELECT max(r) FROM drawn);
WITH drawn AS (SELECT random() AS r) SELECT count(DISTINCT r), bool_and(r = (TABLE drawn)) FROM tickets, drawn;

-- test: a write reads a large table on other shards
BEGIN;
UPDATE tickets t SET priority = c.n FROM (SELECT ticket, max(n) AS n FROM clicks GROUP BY 1) c WHERE c.ticket = t.id;
DELETE FROM orders o USING clicks c WHERE c.n = o.id + 20000 AND c.doc->>'n' LIKE '%3';
SELECT id, priority FROM tickets;
SELECT shop_id, id FROM orders;
ROLLBACK;

-- test: a subquery keeps the rows in which a moved column is NULL
SELECT count(*), count(id) FROM (SELECT n.id FROM shops s LEFT JOIN notices n ON n.id = s.id AND n.id = 1) padded;
WITH s AS (SELECT c.n, t.parent_id FROM clicks c JOIN tickets t ON t.id = c.ticket AND t.id < 9)
SELECT count(*), count(parent_id), max(r) FROM (SELECT parent_id, rank() OVER (ORDER BY n) AS r FROM s) ranked;

-- test: a set is expanded after DISTINCT ON, however many rows there are
SELECT DISTINCT ON (ticket) n, generate_series(1, 2) FROM clicks ORDER BY ticket, n;

-- test: USING shows the side that Postgres shows
SELECT total FROM (SELECT id AS total FROM tickets) t JOIN (SELECT quantity::numeric(4, 1) AS total FROM orders) o USING (total);

-- test: a grouping set turns a literal to NULL
SELECT ARRAY(SELECT 'x' FROM shops WHERE id < 3 GROUP BY id, ROLLUP (1) ORDER BY 1);

-- test: an outer join in a subquery may use the outer row
SELECT id, (SELECT count(n.id) FROM orders o LEFT JOIN notices n ON n.id = t.priority WHERE o.id = t.id) FROM tickets t;
SELECT id, (SELECT count(r.id) FROM orders o LEFT JOIN regions r ON r.id = t.region WHERE o.id = t.id) FROM tickets t;

-- test: an aggregate of a subquery that aggregates
SELECT sum((SELECT count(*) FROM notices WHERE id = t.priority)) FROM tickets t;

-- test: EXISTS takes the right to read its select list [fails]
BEGIN;
GRANT SELECT (id) ON orders, tickets TO pg_monitor;
SET LOCAL ROLE pg_monitor;
SELECT count(*) FROM tickets t WHERE EXISTS (SELECT id FROM orders WHERE id = t.id);
SELECT count(*) FROM tickets t WHERE EXISTS (SELECT * FROM orders WHERE id = t.id);
ROLLBACK;

-- test: a security barrier hides rows from the client's conditions
BEGIN;
CREATE VIEW stocked WITH (security_barrier) AS
SELECT priority FROM tickets WHERE priority IN (SELECT quantity FROM orders WHERE quantity > 0);
SELECT count(*) FROM stocked WHERE 6 / priority > 0;
ROLLBACK;

-- test: a view is read with its owner's rights
BEGIN;
CREATE SCHEMA hidden;
CREATE TABLE hidden.pay AS SELECT shard_key, state, id FROM tickets;
CREATE VIEW pay_totals AS SELECT p.state, sum(o.total) FROM hidden.pay p JOIN orders o ON o.id = p.id GROUP BY 1;
GRANT SELECT ON pay_totals, shops TO pg_monitor;
SET LOCAL ROLE pg_monitor;
SELECT state, sum, current_user, count(*) FROM pay_totals, shops WHERE sum > id GROUP BY 1, 2;
ROLLBACK;

-- test: the whole row of a temporary view
CREATE TEMP VIEW some_shops AS SELECT id FROM shops;
SELECT s, (SELECT s.*::text) FROM some_shops s;

-- test: a write for which rows are moved is also given the rows that it joins on the key [writes]
UPDATE tickets t SET priority = c.votes FROM comments c, notices n
WHERE t.shard_key IN ('k1', $1) AND c.shard_key = t.shard_key AND c.ticket_id = t.id AND c.n = 1 AND c.votes >= 0 AND n.id = t.id;
-- with: k2
UPDATE shops s SET name = (SELECT count(*) FROM orders WHERE shop_id = s.id) || (SELECT name FROM regions WHERE id = s.id % 3 + 1)
WHERE s.id = ANY ($1) AND owner_key IN (SELECT shard_key FROM tickets);
-- with: {1,2,3,4,5}
DELETE FROM orders o USING shops s WHERE s.id = o.shop_id AND o.shop_id = 3 AND s.owner_key IN (SELECT shard_key FROM tickets);
