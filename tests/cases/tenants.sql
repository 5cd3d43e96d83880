-- Routing by settings. Postgres's own roles stand in for an application's: pg_monitor has the privileges of
-- pg_read_all_stats, and pg_signal_backend has no other role's.
GRANT ALL ON ALL TABLES IN SCHEMA public TO PUBLIC;
ALTER TABLE orders ALTER shop_id SET DEFAULT current_setting('app.shop')::bigint;
ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON orders USING (shop_id = current_setting('app.shop')::int AND id > 0);
ALTER TABLE readings ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY, OWNER TO pg_signal_backend;
CREATE POLICY own ON readings USING (device_id = (SELECT NULLIF(current_setting('App.Device', true), '')::uuid));
ALTER TABLE tickets ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON tickets TO pg_read_all_stats USING (current_setting('app.key') = shard_key);
CREATE POLICY auditor ON tickets FOR SELECT TO pg_signal_backend USING (true);
CREATE POLICY purge ON tickets FOR DELETE USING (state = 'closed');
ALTER TABLE shops ENABLE ROW LEVEL SECURITY, OWNER TO pg_read_all_settings;
CREATE POLICY open ON shops USING (true);
CREATE POLICY own ON shops AS RESTRICTIVE TO pg_signal_backend, pg_monitor USING (id::text = current_setting('app.shop'));
CREATE VIEW my_comments AS SELECT * FROM comments WHERE shard_key = current_setting('app.key');
CREATE VIEW all_orders AS TABLE orders;
CREATE VIEW callers_orders WITH (security_invoker) AS TABLE orders;
CREATE VIEW nested_orders AS TABLE callers_orders;
CREATE VIEW monitors_orders AS TABLE orders;
ALTER VIEW monitors_orders OWNER TO pg_monitor;
GRANT ALL ON my_comments, all_orders, callers_orders, nested_orders, monitors_orders TO PUBLIC;
CREATE FUNCTION enter(text) RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.shop', $1, false) $$;

-- test: a setting in a condition picks one shard [one-shard]
SET app.shop = 3;
SET app.key = 'k4';
SELECT set_config('app.device', md5('1'), false);
SELECT * FROM orders WHERE shop_id = current_setting('app.shop')::bigint;
SELECT * FROM orders WHERE shop_id = (SELECT current_setting('APP.shop', true)::int);
SELECT * FROM orders WHERE shop_id::text = (SELECT pg_catalog.current_setting($1));
-- with: app.shop
SELECT * FROM readings WHERE device_id = NULLIF(current_setting('app.device', 't'), '')::uuid;
SELECT count(*) FROM shops s JOIN orders o ON o.shop_id = s.id WHERE s.id IN (3, current_setting('app.shop')::int8);
SELECT count(*) FROM my_comments;

-- test: the name of the setting is read from each statement [one-shard]
SELECT set_config('app.a', '1', false), set_config('app.b', '2', false), set_config('app.c', '3', false);
SELECT * FROM orders WHERE shop_id = current_setting('app.a')::int;
SELECT * FROM orders WHERE shop_id = current_setting('app.b')::int;
SELECT * FROM orders WHERE shop_id = current_setting('app.c')::int;

-- test: the shard follows the setting through savepoints and transactions
SET shardwire.multi_shard = refuse;
SET app.shop = 1;
SET ROLE pg_monitor;
BEGIN;
SELECT set_config('app.shop', $1, true);
-- with: 2
SAVEPOINT s;
SET LOCAL app.shop = 3;
TABLE orders;
ROLLBACK TO s;
TABLE orders;
COMMIT;
TABLE orders;
SELECT enter('4');
TABLE orders;
BEGIN ISOLATION LEVEL REPEATABLE READ;
SELECT enter('5');
TABLE orders;
ROLLBACK;
TABLE orders;

-- test: writes are confined by a condition, a value, a default or a policy [one-shard, writes]
SET app.shop = 3;
UPDATE orders SET quantity = 0 WHERE shop_id = current_setting('app.shop')::bigint;
INSERT INTO orders (shop_id, id) VALUES (current_setting('app.shop')::bigint, 100);
SET ROLE pg_monitor;
INSERT INTO orders (id) VALUES (101), (102) RETURNING shop_id;
INSERT INTO orders (shop_id, id) SELECT shop_id, id + 200 FROM orders;
UPDATE orders SET quantity = 7;
UPDATE callers_orders SET total = 1 WHERE id = 1;
DELETE FROM orders WHERE id = 2;

-- test: policies confine the roles that they apply to [one-shard]
SET app.shop = 3;
SET app.key = 'k4';
SELECT set_config('app.device', md5('1'), false);
SELECT count(*) FROM monitors_orders;
SET ROLE pg_monitor;
SELECT count(*) FROM tickets t JOIN comments c USING (shard_key);
SELECT count(*) FROM nested_orders;
SET ROLE pg_signal_backend;
SELECT count(*) FROM readings;
SELECT count(*) FROM shops;

-- test: policies do not confine the roles and commands that they spare [writes]
SET app.shop = 3;
SET app.key = 'k4';
SELECT count(*) FROM orders;
SELECT count(*) FROM nested_orders;
SET ROLE pg_signal_backend;
SELECT count(*) FROM tickets;
SELECT count(*) FROM all_orders;
SET ROLE pg_monitor;
SELECT count(*) FROM shops;
DELETE FROM tickets;
SET ROLE pg_read_all_data;
SELECT count(*) FROM shops;
SELECT count(*) FROM tickets;

-- test: a condition that other keys can meet does not confine
SET app.shop = 3;
SET app.padded = '03';
SELECT count(*) FROM orders WHERE shop_id = current_setting('app.shop')::int OR id = 1;
SELECT count(*) FROM orders WHERE shop_id = current_setting('app.shop')::int + 1;
SELECT count(*) FROM orders WHERE shop_id::text = current_setting('app.padded');
SELECT count(*) FROM shops s LEFT JOIN regions ON s.id = current_setting('app.shop')::int;
SELECT count(*) FROM orders WHERE shop_id = coalesce(NULLIF(current_setting('app.shop'), '3'), '4')::int;

-- test: a cursor reads the setting when it runs
BEGIN;
SET LOCAL app.shop = 3;
DECLARE c CURSOR FOR SELECT id FROM orders WHERE shop_id = current_setting('app.shop')::int ORDER BY id;
FETCH ALL c;
COMMIT;

-- test: a missing or invalid setting gets Postgres's answer [fails]
SELECT count(*) FROM orders WHERE shop_id = current_setting('app.never')::int;
SELECT count(*) FROM orders WHERE shop_id = current_setting('app.never', true)::int;
SET app.shop = 'three';
SELECT count(*) FROM orders WHERE shop_id = current_setting('app.shop')::int;
SET app.shop = 3;
SET ROLE pg_monitor;
INSERT INTO orders (shop_id, id) VALUES (4, 100);
SET row_security = off;
TABLE orders;
RESET row_security;
RESET app.shop;
TABLE orders;
SET app.device = '';
TABLE readings;

-- test: one step of a statement cannot set what another reads [refused]
SELECT count(*) FROM orders WHERE (SELECT set_config('app.shop', '3', true)) = '3' AND shop_id = (SELECT current_setting('app.shop')::int);
