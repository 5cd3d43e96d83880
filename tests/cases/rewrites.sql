-- Statements that are planned as another: system columns, views that are locked or written, rules, MERGE, and queries
-- inside utility statements.

-- test: system columns move with their rows
SELECT s.id, s.ctid IS NULL, s.xmin IS NULL, t.* FROM shops s FULL JOIN tickets t ON t.shop = s.id;
SELECT s.tableoid::regclass::text, t.id FROM shops s JOIN tickets t ON t.shop = s.id;

-- test: a table has one OID on all shards
BEGIN;
CREATE TABLE sales (shop_id int, day int) PARTITION BY RANGE (day);
CREATE TABLE early PARTITION OF sales FOR VALUES FROM (0) TO (8);
CREATE TABLE late PARTITION OF sales DEFAULT;
INSERT INTO sales SELECT n, n FROM generate_series(1, 20) n;
SELECT count(DISTINCT tableoid) FROM sales;
SELECT tableoid::regclass::text, count(*) FROM sales GROUP BY tableoid;
SELECT relname, sales.* FROM sales, pg_class WHERE sales.tableoid = pg_class.oid;
SELECT part::regclass::text, count(*) FROM (SELECT tableoid AS part FROM sales) s GROUP BY part;
SELECT day FROM sales JOIN shops s ON s.region = day WHERE sales.tableoid = 'early'::regclass;
DELETE FROM sales WHERE (tableoid, ctid) IN (SELECT tableoid, ctid FROM sales ORDER BY day LIMIT 5 OFFSET 5);
TABLE sales;
ROLLBACK;

-- test: an OID is not given to a function on a shard where it means another table [refused]
SELECT pg_get_expr(NULL, tableoid), count(*) FROM tickets GROUP BY tableoid;

-- test: rows of different shards have different ctids
SELECT count(DISTINCT ctid) FROM tickets;
SELECT id FROM tickets WHERE ctid IN (SELECT ctid FROM tickets ORDER BY id, shard_key LIMIT 3);
SELECT count(*) FROM tickets a JOIN tickets b ON a.id = b.id AND a.ctid < b.ctid;

-- test: batches are found by ctid [writes]
WITH first AS (SELECT ctid FROM tickets ORDER BY id, shard_key LIMIT 4 FOR UPDATE SKIP LOCKED)
DELETE FROM tickets t USING first WHERE t.ctid = first.ctid RETURNING t.id;
WITH first AS (SELECT ctid AS place FROM tickets ORDER BY id, shard_key LIMIT 4)
UPDATE tickets SET priority = 77 WHERE ctid IN (SELECT place FROM first);

-- test: duplicates are removed by ctid
BEGIN;
CREATE TABLE twins (shop_id int, name text);
INSERT INTO twins SELECT n, 'n' || n % 3 FROM generate_series(1, 12) n;
DELETE FROM twins WHERE ctid NOT IN (SELECT min(ctid) FROM twins GROUP BY name);
INSERT INTO twins SELECT n, 'n' || n % 4 FROM generate_series(1, 12) n;
DELETE FROM twins a USING twins b WHERE a.name = b.name AND a.ctid < b.ctid;
INSERT INTO twins SELECT NULL, 'n' || n % 5 FROM generate_series(1, 12) n;
DELETE FROM twins WHERE ctid IN (
    SELECT ctid FROM (SELECT ctid, row_number() OVER (PARTITION BY name ORDER BY ctid) AS n FROM twins) t WHERE n > 1);
SELECT name FROM twins;
ROLLBACK;

-- test: a ctid that comes from elsewhere names no row [refused]
DELETE FROM tickets WHERE ctid IN (SELECT '(0,1)'::tid AS ctid);

-- test: the rows behind a view or a subquery are locked and written
BEGIN;
CREATE VIEW served AS SELECT t.shard_key, t.id, upper(s.name) AS shop FROM tickets t JOIN shops s ON s.id = t.shop;
SELECT * FROM served FOR UPDATE;
SELECT shop FROM served v WHERE v.id > 1 ORDER BY id DESC, shard_key LIMIT 3 FOR SHARE OF v NOWAIT;
SELECT id FROM (SELECT t.* FROM tickets t JOIN shops s ON s.id = t.shop) t WHERE priority > 0 FOR UPDATE;
CREATE VIEW noticed AS SELECT id, name FROM shops WHERE region IN (SELECT id FROM notices);
UPDATE noticed SET name = name || '!' WHERE id > 1 RETURNING *;
INSERT INTO noticed VALUES (70, 'a'), (71, 'b') RETURNING name;
DELETE FROM noticed n WHERE n.id % 2 = 0 RETURNING n.id + 1;
TABLE shops;
ROLLBACK;

-- test: but not past its check [refused]
BEGIN;
CREATE VIEW noticed AS SELECT * FROM shops WHERE region IN (SELECT id FROM notices) WITH CHECK OPTION;
UPDATE noticed SET region = -1;

-- test: nor by a role that has rights on the tables alone [refused]
BEGIN;
CREATE VIEW served AS SELECT t.id FROM tickets t JOIN shops s ON s.id = t.shop;
GRANT ALL ON tickets, shops TO pg_monitor;
SET LOCAL ROLE pg_monitor;
SELECT * FROM served FOR UPDATE;

-- test: rules that keep to the row's key
BEGIN;
CREATE TABLE stock (shop_id int, item int, is_gone boolean DEFAULT false);
CREATE TABLE history (shop_id int, item int, what text);
CREATE RULE added AS ON INSERT TO stock DO ALSO INSERT INTO history VALUES (NEW.shop_id, NEW.item, 'added');
CREATE RULE kept AS ON DELETE TO stock DO INSTEAD (
    UPDATE stock SET is_gone = true WHERE shop_id = OLD.shop_id AND item = OLD.item; INSERT INTO history VALUES (OLD.shop_id, OLD.item, 'gone'));
CREATE RULE frozen AS ON UPDATE TO stock WHERE OLD.item = 3 DO INSTEAD NOTHING;
INSERT INTO stock SELECT n, n FROM generate_series(1, 6) n;
INSERT INTO stock VALUES (1, 7), (2, 8), (3, 9) RETURNING item;
INSERT INTO stock SELECT id, 50 FROM shops;
DELETE FROM stock WHERE item > 4;
DELETE FROM stock WHERE shop_id = 1;
UPDATE stock SET item = item + 100 WHERE item < 5;
TABLE stock;
TABLE history;
ROLLBACK;

-- test: a rule does not reach other keys [refused]
CREATE RULE wide AS ON DELETE TO shops DO ALSO DELETE FROM orders WHERE id = OLD.region;

-- test: nor combine the statement's rows [refused]
CREATE RULE once AS ON INSERT TO shops DO ALSO INSERT INTO orders SELECT NEW.id, 0 LIMIT 1;

-- test: nor see a key on its way to another shard [refused]
BEGIN;
CREATE RULE noted AS ON UPDATE TO shops DO ALSO INSERT INTO orders VALUES (NEW.id, 999);
UPDATE shops SET id = id + 100;

-- test: merge matches on other columns than the key [writes]
MERGE INTO shops s USING notices n ON s.region = n.id WHEN NOT MATCHED THEN INSERT VALUES (n.id + 50, 'a');
MERGE INTO orders o USING (VALUES (1, 1), (2, 2), (700, 3), (701, 4), (702, 5)) v (id, shop) ON o.id = v.id
WHEN MATCHED AND v.id = 1 THEN DELETE
WHEN MATCHED THEN UPDATE SET quantity = v.shop
WHEN NOT MATCHED AND v.id = 700 THEN DO NOTHING
WHEN NOT MATCHED AND v.id = 701 THEN INSERT VALUES ($1, v.id)
WHEN NOT MATCHED THEN INSERT (id, shop_id) VALUES (v.id, v.shop);
-- with: 9
MERGE INTO shops s USING notices n JOIN regions r ON r.id = n.id ON s.id = n.id * 3
WHEN MATCHED THEN UPDATE SET name = r.name WHEN NOT MATCHED THEN INSERT VALUES (n.id * 3, r.name);

-- test: and still notices a row that it would change twice [fails]
MERGE INTO orders o USING (VALUES (1), (1)) v (id) ON o.id = v.id
WHEN MATCHED THEN UPDATE SET quantity = 0 WHEN NOT MATCHED THEN INSERT VALUES (1, 900);

-- test: merge and OVERRIDING USER VALUE draw the key, and need no more rights than in Postgres
BEGIN;
CREATE TABLE bills (shop_id int GENERATED ALWAYS AS IDENTITY, name text, n int);
GRANT ALL ON bills TO pg_monitor;
GRANT SELECT (name) ON shops TO pg_monitor;
SET LOCAL ROLE pg_monitor;
INSERT INTO bills OVERRIDING USER VALUE VALUES (-1, 'a', 1), (-1, 'b', 2);
INSERT INTO bills OVERRIDING USER VALUE SELECT -1, name || '2', '3' FROM bills;
MERGE INTO bills b USING (VALUES ('a'), ('x'), ('y')) v (name) ON b.name = v.name
WHEN MATCHED THEN UPDATE SET n = 0 WHEN NOT MATCHED THEN INSERT (name) VALUES (v.name);
MERGE INTO bills b USING shops s ON b.name = s.name WHEN NOT MATCHED THEN INSERT DEFAULT VALUES;
SELECT name, n, shop_id > 0 FROM bills;
SELECT count(DISTINCT shop_id) FROM bills;
ROLLBACK;

-- test: subscripts of an assigned column are computed [writes]
UPDATE tickets SET tags[coalesce(array_length(tags, 1), 0) + 1] = 'last' WHERE shard_key = 'k1';
UPDATE tickets t SET tags[s.id] = s.name, tags[(SELECT count(*) FROM shops)] = '1' FROM shops s WHERE s.id = t.shop;

-- test: a table is made from a prepared query
BEGIN;
PREPARE large (int) AS SELECT shop_id, id FROM orders WHERE quantity > $1;
CREATE TABLE copied AS EXECUTE large (2) WITH DATA;
CREATE TABLE empty AS EXECUTE large (2) WITH NO DATA;
TABLE copied;
DEALLOCATE large;
ROLLBACK;

-- test: EXPLAIN ANALYZE makes the table, and EXPLAIN does not
BEGIN;
DO $$ BEGIN
    EXECUTE 'EXPLAIN CREATE TABLE copied AS SELECT 1 FROM orders WITH NO DATA';
    EXECUTE 'EXPLAIN DECLARE c CURSOR FOR SELECT count(*) FROM orders';
    EXECUTE 'EXPLAIN ANALYZE CREATE TABLE copied AS SELECT shop_id, id FROM orders';
END $$;
TABLE copied;
ROLLBACK;

-- test: EXPLAIN of a write has Postgres's errors [fails]
EXPLAIN INSERT INTO shops VALUES (1, 'a'), (2, 'b'), (3, 'c') ON CONFLICT (name) DO NOTHING;

-- test: a frame's offset is any expression
SELECT id, count(*) OVER (ORDER BY placed RANGE BETWEEN '9 days'::interval PRECEDING AND CURRENT ROW EXCLUDE TIES),
       rank() OVER (PARTITION BY id ORDER BY shop_id USING >) FROM orders;

-- test: lastval needs a right on its sequence [fails]
BEGIN;
CREATE SEQUENCE counter;
SELECT nextval('counter') > 0;
SELECT lastval() > 0;
GRANT UPDATE ON SEQUENCE counter TO pg_monitor;
SET LOCAL ROLE pg_monitor;
SELECT lastval();

-- test: a role that may not insert the key is told why its default needs that [refused]
BEGIN;
CREATE TABLE bills (shop_id int GENERATED ALWAYS AS IDENTITY, n int);
GRANT INSERT (n) ON bills TO pg_monitor;
SET LOCAL ROLE pg_monitor;
INSERT INTO bills (n) VALUES (1);
