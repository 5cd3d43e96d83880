-- Row security policies that use tables, and materialized views over sharded tables.

-- test: a policy that keeps to its row's key runs on the row's shard [fails]
BEGIN;
CREATE TABLE members (shop_id bigint, who text);
INSERT INTO members VALUES (1, 'me'), (2, 'me'), (3, 'other'), (NULL, 'me');
CREATE FUNCTION is_member(shop bigint) RETURNS boolean LANGUAGE sql STABLE SECURITY DEFINER AS $$ SELECT EXISTS (SELECT FROM members WHERE shop_id = shop AND who = 'other') $$;
GRANT ALL ON members, orders, shops TO pg_monitor;
ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
ALTER TABLE shops ENABLE ROW LEVEL SECURITY;
CREATE POLICY mine ON orders USING (shop_id IN (SELECT shop_id FROM members WHERE who = current_setting('app.who')));
CREATE POLICY called ON shops USING (is_member(id) OR EXISTS (SELECT FROM members m WHERE m.shop_id = shops.id AND m.who = 'me'));
SET LOCAL ROLE pg_monitor;
SET LOCAL app.who = 'me';
SELECT shop_id, id FROM orders;
SELECT id FROM shops;
UPDATE orders SET total = 1;
INSERT INTO orders (shop_id, id) VALUES (2, 900);
INSERT INTO orders (shop_id, id) VALUES (3, 900);
ROLLBACK;

-- test: a policy looks rows up on other shards [fails]
BEGIN;
CREATE TABLE users (name text, is_admin boolean, secret text, shops bigint[]);
INSERT INTO users VALUES ('me', false, 'x', '{4,5}'), ('boss', true, 'y', NULL);
CREATE FUNCTION my_shops() RETURNS bigint[] LANGUAGE sql STABLE SECURITY DEFINER AS $$ SELECT shops FROM users WHERE name = current_setting('app.who') $$;
GRANT ALL ON orders, tickets, notices TO pg_monitor;
GRANT SELECT (name, is_admin) ON users TO pg_monitor;
ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
ALTER TABLE notices ENABLE ROW LEVEL SECURITY;
CREATE POLICY admin ON orders USING (EXISTS (SELECT FROM users WHERE name = current_setting('app.who') AND is_admin));
CREATE POLICY listed ON orders USING (shop_id = ANY (my_shops())) WITH CHECK (shop_id = (my_shops())[1]);
CREATE POLICY busy ON orders AS RESTRICTIVE FOR SELECT USING (NOT EXISTS (SELECT FROM tickets t WHERE t.shop = orders.shop_id AND t.id = orders.id AND t.urgent));
CREATE POLICY about ON notices USING (about_key IN (SELECT shard_key FROM tickets WHERE state = 'open'));
CREATE VIEW own_orders WITH (security_invoker) AS SELECT shop_id, id FROM orders;
GRANT SELECT ON own_orders TO pg_monitor;
SELECT count(*) FROM orders;
ALTER TABLE users RENAME is_admin TO is_boss;
SELECT policyname, qual, with_check FROM pg_policies;
SELECT polname, pg_get_expr(polqual, polrelid, true) FROM pg_policy;
SET LOCAL ROLE pg_monitor;
SET LOCAL app.who = 'me';
SELECT shop_id, id FROM orders;
SELECT id FROM own_orders WHERE shop_id = $1;
-- with: 4
SELECT n.id, count(o.id) FROM notices n LEFT JOIN orders o ON o.id = n.id GROUP BY 1;
COPY (SELECT count(*) FROM orders) TO STDOUT;
COPY notices TO STDOUT;
UPDATE orders SET total = 1 WHERE shop_id < 5 RETURNING shop_id, id;
INSERT INTO orders (shop_id, id) VALUES (4, 900);
SET LOCAL app.who = 'boss';
SELECT count(*) FROM orders;
SET LOCAL app.who = 'me';
INSERT INTO orders (shop_id, id) VALUES (5, 900);
ROLLBACK;

-- test: a function of the row that needs other shards stops only the roles that its policy applies to [refused]
BEGIN;
CREATE FUNCTION is_noticed(n int) RETURNS boolean LANGUAGE sql STABLE AS $$ SELECT n IN (SELECT id FROM notices) $$;
GRANT SELECT ON orders, notices TO pg_monitor;
ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
CREATE POLICY noticed ON orders USING (is_noticed(id));
SELECT count(*) FROM orders;
SET LOCAL ROLE pg_monitor;
SELECT count(*) FROM orders;

-- test: a materialized view holds the rows of all shards [fails]
BEGIN;
CREATE MATERIALIZED VIEW totals (shop, total) AS SELECT s.name, sum(total), max(placed), array_agg(o.id ORDER BY o.id) FROM orders o JOIN shops s ON s.id = shop_id GROUP BY 1 ORDER BY 1;
CREATE MATERIALIZED VIEW copied AS SELECT * FROM tickets WITH NO DATA;
CREATE MATERIALIZED VIEW best AS SELECT max(total) FROM totals;
CREATE UNIQUE INDEX ON copied (shard_key, id);
UPDATE orders SET total = 1;
SELECT * FROM totals;
REFRESH MATERIALIZED VIEW totals;
REFRESH MATERIALIZED VIEW best;
SELECT * FROM totals, best;
SAVEPOINT s;
REFRESH MATERIALIZED VIEW CONCURRENTLY copied;
ROLLBACK TO s;
REFRESH MATERIALIZED VIEW copied;
UPDATE tickets SET title = 'x' WHERE id < 3;
DELETE FROM tickets WHERE id = 3;
REFRESH MATERIALIZED VIEW CONCURRENTLY copied;
SELECT * FROM copied;
SELECT pg_get_viewdef('totals');
SET LOCAL ROLE pg_monitor;
REFRESH MATERIALIZED VIEW totals;
ROLLBACK;

-- test: its query runs as its owner
BEGIN;
GRANT SELECT ON orders TO pg_monitor;
ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
CREATE POLICY few ON orders USING (shop_id < 4);
CREATE MATERIALIZED VIEW seen AS SELECT count(*), current_user::text AS who FROM orders;
ALTER MATERIALIZED VIEW seen OWNER TO pg_monitor;
REFRESH MATERIALIZED VIEW seen;
SELECT *, current_user FROM seen;
ROLLBACK;

-- test: a temporary view over sharded tables
BEGIN;
CREATE TEMP TABLE wanted AS SELECT 1 AS id UNION SELECT 4;
CREATE TEMP VIEW sums AS SELECT shop_id, sum(total) FROM orders GROUP BY 1;
CREATE VIEW picked AS SELECT * FROM sums JOIN wanted ON id = shop_id;
SELECT * FROM sums WHERE shop_id = 2;
SELECT * FROM picked;
ROLLBACK;
