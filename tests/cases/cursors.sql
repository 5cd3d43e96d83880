-- When a cursor's query runs, and writes at its current row.

-- test: DECLARE does not run its query
BEGIN;
DECLARE plain CURSOR FOR SELECT 1 / (id - id) FROM tickets;
DECLARE sorted SCROLL CURSOR FOR SELECT 1 / (id - id) FROM tickets ORDER BY id;
DECLARE held CURSOR WITH HOLD FOR SELECT 1 / (id - id) FROM tickets;
DECLARE gathered CURSOR FOR SELECT sum(1 / (id - id)) FROM tickets;
CLOSE held;
SELECT count(*) FROM shops;
COMMIT;

-- test: its error comes with the first FETCH, and ends the cursor [fails]
BEGIN;
DECLARE plain CURSOR FOR SELECT id / 0 FROM tickets ORDER BY id;
DECLARE gathered CURSOR FOR SELECT sum(1 / (id - id)) FROM tickets;
SAVEPOINT s;
FETCH 10 FROM plain;
ROLLBACK TO s;
FETCH 10 FROM plain;
ROLLBACK TO s;
FETCH gathered;
ROLLBACK TO s;
CLOSE plain;
COMMIT;

-- test: or with the commit that must hold it [fails]
BEGIN;
DECLARE held CURSOR WITH HOLD FOR SELECT 1 / (id - id) FROM tickets;
COMMIT;
FETCH held;

-- test: a cursor keeps the snapshot of its DECLARE [writes, simple]
BEGIN;
DECLARE plain CURSOR FOR SELECT id FROM shops ORDER BY id;
DECLARE back SCROLL CURSOR FOR SELECT id FROM shops ORDER BY id;
DECLARE held CURSOR WITH HOLD FOR SELECT id FROM shops ORDER BY id;
DECLARE gathered CURSOR FOR SELECT count(*) FROM shops;
DELETE FROM shops WHERE id > 2;
FETCH ALL FROM plain;
FETCH LAST FROM back;
FETCH gathered;
COMMIT;
FETCH ALL FROM held;
CLOSE held;

-- test: a held cursor without SCROLL cannot go back [fails]
BEGIN;
DECLARE onward NO SCROLL CURSOR WITH HOLD FOR SELECT id FROM shops ORDER BY id;
FETCH 1 FROM onward;
COMMIT;
FETCH 2 FROM onward;
FETCH ABSOLUTE 2 FROM onward;
FETCH 1 FROM onward;
CLOSE onward;

-- test: a write at the row of a cursor on one shard [one-shard, writes]
BEGIN;
DECLARE c CURSOR FOR SELECT id FROM tickets WHERE shard_key = 'k2' ORDER BY id FOR UPDATE;
FETCH c;
UPDATE tickets SET priority = 70 WHERE CURRENT OF c RETURNING id;
FETCH c;
DELETE FROM tickets WHERE CURRENT OF c;
COMMIT;

-- test: a write at the row of a cursor over several shards [writes]
BEGIN;
DECLARE c CURSOR FOR SELECT name FROM shops ORDER BY id FOR UPDATE;
FETCH 2 FROM c;
UPDATE shops SET name = $1 WHERE CURRENT OF c RETURNING id;
-- with: once
UPDATE shops s SET name = s.name || ' more', id = id + 0 WHERE CURRENT OF c RETURNING name;
MOVE 3 FROM c;
UPDATE shops SET name = (SELECT max(state) FROM tickets) WHERE CURRENT OF c;
FETCH c;
WITH gone AS (DELETE FROM shops WHERE CURRENT OF c RETURNING id) INSERT INTO notices SELECT id + 50 FROM gone;
DELETE FROM shops WHERE CURRENT OF c;
COMMIT;

-- test: a cursor that only scans, or scrolls, or joins [writes]
BEGIN;
DECLARE scan SCROLL CURSOR FOR SELECT * FROM shops WHERE name = 'shop 7';
FETCH ALL FROM scan;
FETCH PRIOR FROM scan;
DELETE FROM shops WHERE CURRENT OF scan RETURNING id;
DECLARE pairs CURSOR FOR SELECT o.total FROM shops s JOIN orders o ON o.shop_id = s.id ORDER BY s.id, o.id FOR UPDATE;
MOVE 7 FROM pairs;
UPDATE orders SET quantity = 70 WHERE CURRENT OF pairs;
UPDATE shops SET name = 'joined' WHERE CURRENT OF pairs;
COMMIT;

-- test: cursors on a reference table and an unsharded one [writes]
BEGIN;
SELECT count(*) FROM tickets WHERE shard_key = 'k1';
DECLARE copies CURSOR FOR SELECT id FROM regions WHERE name = 'south';
DECLARE home CURSOR FOR SELECT id FROM notices ORDER BY id FOR UPDATE;
FETCH copies;
FETCH home;
UPDATE regions SET tax = 0.7 WHERE CURRENT OF copies;
DELETE FROM notices WHERE CURRENT OF home;
COMMIT;

-- test: a cursor on a partitioned table [schema]
CREATE TABLE visits (shop_id bigint, n int, note text) PARTITION BY LIST (n);
CREATE TABLE visits_1 PARTITION OF visits FOR VALUES IN (1);
CREATE TABLE visits_2 PARTITION OF visits FOR VALUES IN (2);
INSERT INTO visits SELECT id, n FROM shops, generate_series(1, 2) n;
BEGIN;
DECLARE c CURSOR FOR SELECT n FROM visits ORDER BY shop_id, n FOR UPDATE;
MOVE 4 FROM c;
UPDATE visits SET note = 'a' WHERE CURRENT OF c RETURNING *;
UPDATE visits SET note = note || 'b' WHERE CURRENT OF c RETURNING *;
COMMIT;

-- test: a cursor must stand on a row of the table [fails]
BEGIN;
DECLARE c CURSOR FOR SELECT * FROM shops FOR UPDATE;
DECLARE counted CURSOR FOR SELECT count(*) FROM shops;
FETCH counted;
SAVEPOINT s;
DELETE FROM shops WHERE CURRENT OF c;
ROLLBACK TO s;
DELETE FROM shops WHERE CURRENT OF counted;
ROLLBACK TO s;
DELETE FROM shops WHERE CURRENT OF absent;
ROLLBACK TO s;
MOVE 1 FROM c;
DELETE FROM orders WHERE CURRENT OF c;
ROLLBACK TO s;
MOVE ALL FROM c;
DELETE FROM shops WHERE CURRENT OF c;
ROLLBACK;
