-- Joins, subqueries, set operations and views, within a colo and across colos.

-- test: an outer side that no shard owns appears once
SELECT r.name, s.id FROM regions r LEFT JOIN shops s ON s.region = r.id;
SELECT r.name, s.id FROM regions r FULL JOIN shops s ON s.region = r.id AND s.id > 4;
SELECT r.name FROM regions r WHERE NOT EXISTS (SELECT FROM shops WHERE region = r.id);
SELECT k, count(t.id) FROM unnest($1::text[]) k LEFT JOIN tickets t ON t.shard_key = k GROUP BY k;
-- with: {k1,k2,k3,none}

-- test: colo joins under outer joins
SELECT s.id, o.id FROM shops s FULL JOIN orders o ON o.shop_id = s.id AND o.quantity = 1;
SELECT shard_key, count(*) FROM (SELECT shard_key FROM tickets WHERE id < 6) t FULL JOIN comments USING (shard_key) GROUP BY 1;
SELECT t.id, c.n FROM tickets t LEFT JOIN comments c ON c.shard_key = t.shard_key AND c.ticket_id = t.id WHERE c.n IS NULL;

-- test: a NULL key is not in a list that another shard fills
SELECT t.id, c.shard_key IN (SELECT shard_key FROM tickets WHERE id = 1)
FROM tickets t LEFT JOIN comments c ON (c.shard_key, c.ticket_id, c.n) = (t.shard_key, t.id, 1);
SELECT id FROM shops WHERE owner_key NOT IN (SELECT parent_key FROM tickets WHERE id < 4);
SELECT id, (owner_key, region) NOT IN (SELECT parent_key, region FROM tickets WHERE id < 9) FROM shops;

-- test: joins off the key
SELECT c.id, p.title FROM tickets c JOIN tickets p ON (p.shard_key, p.id) = (c.parent_key, c.parent_id) WHERE c.shard_key = 'k3';
SELECT c.id, p.mood, p.tags FROM tickets c LEFT JOIN tickets p ON p.id = c.parent_id AND p.urgent WHERE c.id < $1;
-- with: 30
SELECT * FROM shops NATURAL JOIN (SELECT id, region FROM tickets) t;
SELECT j.region, j.name FROM (shops JOIN (SELECT region FROM tickets WHERE id < 9) t USING (region)) AS j WHERE j.id > 3;
SELECT public.shops.name, public.tickets.id FROM public.shops, public.tickets WHERE shop = shops.id AND public.shops.region = 2;
SELECT a, d, to_jsonb(n) FROM shops s (a, b, c, d) JOIN notices n ON about_key = d;
SELECT to_jsonb(s), ROW(s.*)::text, s.* FROM shops s JOIN tickets t ON t.shop = s.id AND t.id < 9;

-- test: a moved column keeps its collation and type
SELECT t.title, t.title < 'B', pg_typeof(t.price)::text, t.mood > 'calm' FROM tickets t JOIN shops s ON s.id = t.shop ORDER BY 1, t.id;
SELECT id FROM tickets WHERE state > (SELECT title FROM tickets WHERE id = 3);
SELECT id FROM tickets WHERE state > (SELECT min(title) FROM tickets WHERE title > 'b');

-- test: subqueries that are answered first
SELECT id FROM tickets WHERE shard_key = (SELECT about_key FROM notices WHERE id = 2) ORDER BY id;
SELECT (SELECT max(id) FROM tickets), ARRAY(SELECT id FROM shops ORDER BY id DESC), id FROM tickets WHERE shard_key = 'k1';
SELECT id FROM tickets WHERE price > ALL (SELECT total FROM orders WHERE total < 20) AND EXISTS (SELECT * FROM readings);
SELECT t.id, top.name FROM (SELECT * FROM shops ORDER BY id LIMIT 3) top LEFT JOIN tickets t ON t.shop = top.id;
WITH top AS (SELECT shard_key, id FROM tickets ORDER BY id DESC LIMIT 4)
SELECT top.id, c.n FROM top JOIN comments c ON c.shard_key = top.shard_key AND c.ticket_id = top.id;
SELECT id FROM tickets, (SELECT avg(price) AS usual FROM tickets) a WHERE price > usual;

-- test: a scalar subquery with several rows is Postgres's error [fails]
SELECT id FROM tickets WHERE shop = (SELECT id FROM shops);

-- test: a volatile subquery has one value for all shards
SELECT count(DISTINCT r) FROM tickets, random() r;
SELECT count(DISTINCT (SELECT random())) FROM tickets;
WITH drawn AS (SELECT id, random() AS r FROM shops) SELECT count(*) FROM drawn a JOIN drawn b USING (r);
WITH drawn AS (SELECT random() AS r) SELECT count(DISTINCT r) FROM (SELECT r FROM drawn, shops UNION ALL SELECT r FROM drawn, orders) t;

-- test: correlated subqueries off the key
SELECT id, (SELECT count(*) FROM tickets WHERE shop = s.id) FROM shops s;
SELECT s.id, t.id FROM shops s LEFT JOIN LATERAL (SELECT id FROM tickets WHERE shard_key = s.owner_key ORDER BY id LIMIT 2) t ON true;
SELECT id, (WITH own AS (SELECT * FROM orders WHERE quantity = s.region) SELECT count(*) FROM own) FROM shops s;

-- test: an untyped literal in an arm takes the other arm's type
SELECT NULL, '2024-01-01' FROM shops UNION SELECT id, placed FROM orders;
SELECT id FROM shops INTERSECT ALL SELECT shop FROM tickets EXCEPT ALL (SELECT id FROM orders ORDER BY id LIMIT 3);

-- test: a small side narrows the other, which keeps its unmatched rows
SELECT n.id, t.id FROM notices n LEFT JOIN tickets t ON t.shard_key = n.about_key AND t.id < 20 WHERE n.id > 1;
SELECT n.id, t.id FROM notices n RIGHT JOIN tickets t ON t.shard_key = n.about_key AND n.id = 2;
WITH priced AS (SELECT id, shop FROM tickets) SELECT a.id, b.id FROM shops s JOIN priced a ON a.shop = s.id, priced b WHERE s.id = 3 AND b.id < 3;
SELECT s.id FROM shops s JOIN (SELECT DISTINCT ON (state) shop FROM tickets ORDER BY state, id) t ON t.shop = s.id WHERE s.id > 6;

-- test: CTEs that refer to each other and shadow tables
WITH shops AS (SELECT * FROM shops WHERE id > 2), busy AS (SELECT s.* FROM shops s JOIN orders o ON o.shop_id = s.id)
SELECT name, count(*) FROM busy JOIN tickets ON tickets.shop = busy.id GROUP BY 1;
WITH unused AS (SELECT 1 / (id - id) FROM shops) SELECT count(*) FROM orders a JOIN orders b USING (quantity);

-- test: recursion
WITH RECURSIVE up AS (
    SELECT id, parent_id, price, title FROM tickets WHERE id = 47
    UNION SELECT t.id, t.parent_id, t.price, t.title FROM tickets t JOIN up ON t.id = up.parent_id
) CYCLE id SET seen USING path SELECT id, price, seen FROM up;
WITH RECURSIVE names AS (
    SELECT author, 0 AS depth FROM comments WHERE ticket_id = 1
    UNION SELECT c.author, depth + 1 FROM comments c JOIN names ON c.author > names.author
) SELECT * FROM names;

-- test: anonymous records are built where they are needed
SELECT r::text FROM (SELECT (id, name) AS r, id FROM shops ORDER BY name, id LIMIT 3) t;

-- test: views [schema]
CREATE VIEW by_state AS SELECT state, count(*) AS n, max(title) AS last FROM tickets GROUP BY state;
CREATE VIEW big_states (s, n) AS SELECT state, n FROM by_state WHERE n > 22;
CREATE VIEW late AS SELECT shard_key AS k, id, due FROM tickets WHERE due > '2024-02-10';
TABLE big_states;
SELECT public.by_state.state, last FROM public.by_state ORDER BY last, 1;
SELECT k, count(*) FROM late JOIN comments ON shard_key = k AND ticket_id = id GROUP BY k;
SELECT late.id FROM late JOIN shops USING (id);

-- test: a function that reads an unsharded table runs on the home shard [schema]
CREATE FUNCTION notices_about(text) RETURNS bigint STABLE LANGUAGE sql AS 'SELECT count(*) FROM notices WHERE about_key = $1';
SELECT id, notices_about(shard_key) FROM tickets WHERE shard_key = 'k3';
SELECT count(*), sum(notices_about(parent_key)) FROM tickets WHERE notices_about(shard_key) > 1;

-- test: a row that is moved keeps its table's type, and stays NULL
SELECT s.id, pg_typeof(c)::text, (c.*)::comments::text, c IS NULL FROM shops s LEFT JOIN comments c ON c.shard_key = s.owner_key;

-- test: a join's alias names columns by position
SELECT j.d FROM (shops s JOIN comments c ON c.shard_key = s.owner_key) j (a, b, c, d);

-- test: values that are equal among themselves may differ from the tested one [schema]
CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
CREATE TABLE labels (shard_key varchar NOT NULL, label text COLLATE caseless);
INSERT INTO labels VALUES ('k1', 'open'), ('k1', 'OPEN'), ('k2', 'HELD'), ('k2', 'Held');
SELECT count(*) FROM tickets WHERE state COLLATE "C" IN (SELECT label FROM labels);
SELECT count(*) FROM tickets WHERE box(point(0, 0), point(id, 1)) IN (SELECT box(point(0, 0), point(1, id)) FROM shops);

-- test: a page of rows with their parents
SELECT c.id, p.state FROM tickets c LEFT JOIN tickets p ON p.shard_key = c.parent_key AND p.id = c.parent_id
WHERE c.urgent ORDER BY c.title DESC, 1 LIMIT 6 OFFSET 3;
SELECT c.id FROM tickets c LEFT JOIN shops s ON s.id = c.shop WHERE s.region = 2 ORDER BY c.id LIMIT 4;
SELECT c.id, unnest(c.tags) FROM tickets c LEFT JOIN shops s ON s.id = c.shop ORDER BY 1, 2 LIMIT 30;

-- test: ctid together with the key
SELECT id FROM tickets WHERE (shard_key, ctid) IN (SELECT shard_key, ctid FROM tickets ORDER BY id LIMIT 3);
SELECT count(*) FROM tickets a JOIN tickets b ON a.shard_key = b.shard_key AND a.ctid < b.ctid;
SELECT tableoid::regclass::text, count(ctid) FROM tickets GROUP BY 1;

-- test: an OR over two tables filters each of them
SELECT t.id, s.id FROM tickets t, shops s
WHERE (s.id = t.shop AND t.urgent AND s.region = 1) OR (s.id = t.shop AND t.priority BETWEEN 1 AND 3 AND s.region IN (2, 3));
SELECT t.id, s.id FROM tickets t JOIN shops s ON s.id = t.shop WHERE (t.priority > $1 AND s.region = 1) OR s.region IS NULL;
-- with: 2
SELECT t.id, s.id FROM tickets t LEFT JOIN shops s ON s.id = t.shop
WHERE (t.urgent AND s.region IS NULL) OR (t.priority = 1 AND s.region = 2);
SELECT t.id, s.id FROM tickets t LEFT JOIN shops s
ON (s.id = t.shop AND t.urgent AND s.region = 1) OR (s.id = t.shop AND t.priority = 1 AND s.region = 2);
SELECT t.id, s.id FROM tickets t FULL JOIN shops s
ON s.id = t.shop AND ((t.urgent AND s.region = 1) OR (t.priority = 1 AND s.region = 2));

-- test: an alias's list of columns needs no right on those that are not used
BEGIN;
GRANT SELECT (id, state) ON tickets TO pg_monitor;
SET LOCAL ROLE pg_monitor;
SELECT count(*), min(b.state) FROM tickets a JOIN tickets b (k, number) ON a.id = b.number + 1;
ROLLBACK;
SELECT b.*, b FROM tickets a JOIN shops b (number, label) ON a.shop = b.number WHERE label > 's';

-- test: set operations of rows without columns
SELECT FROM tickets UNION SELECT FROM shops;
SELECT FROM tickets INTERSECT SELECT FROM shops;
SELECT FROM tickets EXCEPT ALL SELECT FROM shops;
