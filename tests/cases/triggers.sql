-- Triggers that need more than their row's shard. A function's body is on one line, since a statement ends with its line.

-- test: an AFTER trigger writes an unsharded table, and one on that table writes a sharded one
BEGIN;
CREATE TABLE audit (what text, old jsonb, new jsonb, arguments text[]);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO audit VALUES (concat_ws(' ', TG_NAME, TG_WHEN, TG_LEVEL, TG_OP, TG_TABLE_NAME), to_jsonb(OLD), to_jsonb(NEW), TG_ARGV[:]); RETURN NULL; END $$;
CREATE TRIGGER "a /* b" AFTER INSERT OR UPDATE OF quantity OR DELETE ON orders FOR EACH ROW EXECUTE FUNCTION audit('x', '', 'p 0');
INSERT INTO orders VALUES (1, 901, 1.5, 2, '2024-01-02'), (2, 902, NULL, 3, NULL), (3, 903, 3, 4, NULL) RETURNING id;
UPDATE orders SET quantity = quantity + 1 WHERE id > 901;
UPDATE orders SET total = 0 WHERE id > 900;
SAVEPOINT s;
DELETE FROM orders WHERE id > 900;
ROLLBACK TO s;
DELETE FROM orders WHERE shop_id = $1 AND id = 902;
-- with: 2
SELECT what, old, new, array_to_string(arguments, '|') FROM audit;
CREATE FUNCTION remark() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO orders (shop_id, id) VALUES (NEW.id, 950); RETURN NEW; END $$;
CREATE TRIGGER remark AFTER INSERT ON notices FOR EACH ROW EXECUTE FUNCTION remark();
COPY notices (id) FROM STDIN;
11
12
\.
SELECT what, new FROM audit WHERE new ->> 'id' = '950';
SELECT prosrc FROM pg_proc WHERE proname IN ('audit', 'remark');
ALTER TABLE orders RENAME TO sales;
DELETE FROM sales WHERE id = 950;
SELECT what, count(*) FROM audit GROUP BY 1;
ROLLBACK;

-- test: a trigger that stays on its shard waits for the one that it fires [fails]
BEGIN;
CREATE FUNCTION count_shop() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN UPDATE notices SET body = (SELECT count(*) FROM shops WHERE name = 'sold') WHERE id = 1; RETURN NULL; END $$;
CREATE FUNCTION sell() RETURNS trigger LANGUAGE plpgsql AS $$ DECLARE n int; BEGIN UPDATE shops SET name = 'sold' WHERE id = NEW.shop_id; EXCEPTION WHEN raise_exception THEN RAISE check_violation; END $$;
CREATE TRIGGER sell AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION sell();
CREATE TRIGGER count_shop AFTER UPDATE ON shops FOR EACH ROW EXECUTE FUNCTION count_shop();
CREATE OR REPLACE FUNCTION sell() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN UPDATE shops SET name = 'sold' WHERE id = NEW.shop_id; RETURN NULL; EXCEPTION WHEN raise_exception THEN RAISE check_violation; END $$;
INSERT INTO orders (shop_id, id) VALUES (1, 901), (2, 902), (3, 903);
SELECT body FROM notices WHERE id = 1;
CREATE OR REPLACE FUNCTION count_shop() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN IF (SELECT count(*) FROM shops WHERE name = 'sold') > 3 THEN RAISE 'too many'; END IF; RETURN NULL; END $$;
INSERT INTO orders (shop_id, id) VALUES (4, 904);
ROLLBACK;

-- test: a statement's triggers fire once, with whole transition tables
BEGIN;
CREATE TABLE fired (n serial, what text, gone bigint, came bigint);
CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO fired (what, came) SELECT TG_WHEN || ' ' || TG_OP, count(*) FROM comments; RETURN NULL; END $$;
CREATE FUNCTION compare() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO fired (what, gone, came) SELECT 'changed', sum(o.votes), sum(n.votes) FROM o JOIN n USING (shard_key, ticket_id, n); RETURN NULL; END $$;
CREATE TRIGGER early BEFORE INSERT OR UPDATE OF votes OR DELETE OR TRUNCATE ON comments EXECUTE FUNCTION tell();
CREATE TRIGGER late AFTER INSERT OR DELETE OR TRUNCATE ON comments EXECUTE FUNCTION tell();
CREATE TRIGGER compare AFTER UPDATE ON comments REFERENCING OLD TABLE o NEW TABLE n EXECUTE FUNCTION compare();
UPDATE comments SET votes = votes + 1;
UPDATE comments SET author = 'x' WHERE false;
INSERT INTO comments SELECT id, shard_key, 99 FROM tickets ON CONFLICT (shard_key, ticket_id, n) DO UPDATE SET votes = 1;
DELETE FROM comments WHERE n = 99;
TRUNCATE comments;
SELECT what, gone, came FROM fired WHERE what <> 'changed' ORDER BY n;
SELECT gone, came FROM fired WHERE what = 'changed' ORDER BY n;
ROLLBACK;

-- test: a deferred trigger runs at the commit, or at SET CONSTRAINTS [fails, schema]
CREATE FUNCTION balance() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN IF (SELECT sum(quantity) FROM orders WHERE id = NEW.id) <> 0 THEN RAISE check_violation; END IF; RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER balance AFTER INSERT ON orders INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION balance();
BEGIN;
INSERT INTO orders (shop_id, id, quantity) VALUES (1, 901, 5);
INSERT INTO orders (shop_id, id, quantity) VALUES (2, 901, -2), (3, 901, -3);
COMMIT;
INSERT INTO orders (shop_id, id, quantity) VALUES (1, 902, 5);
BEGIN;
INSERT INTO orders (shop_id, id, quantity) VALUES (1, 903, 5), (2, 903, 5);
SET CONSTRAINTS balance IMMEDIATE;
ROLLBACK;

-- test: BEFORE triggers look a value up, skip rows and choose the key [fails]
BEGIN;
CREATE TABLE lines (shop_id bigint NOT NULL, id int PRIMARY KEY, notice int, body varchar(9) DEFAULT 'none', twice int GENERATED ALWAYS AS (id * 2) STORED);
CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN SELECT body INTO NEW.body FROM notices WHERE id = NEW.notice; IF NOT FOUND THEN RETURN NULL; END IF; NEW.shop_id := coalesce(NEW.shop_id, NEW.notice); RETURN NEW; END $$;
CREATE FUNCTION shift() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.notice := NEW.notice - 100; RETURN NEW; END $$;
CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.body := upper(NEW.body); RETURN NEW; END $$;
CREATE TRIGGER a BEFORE INSERT OR UPDATE ON lines FOR EACH ROW WHEN (NEW.notice > 100) EXECUTE FUNCTION shift();
CREATE TRIGGER b BEFORE INSERT OR UPDATE OF notice ON lines FOR EACH ROW EXECUTE FUNCTION fill();
CREATE TRIGGER c BEFORE INSERT OR UPDATE ON lines FOR EACH ROW EXECUTE FUNCTION shout();
INSERT INTO lines (id, notice) VALUES (1, 3), (2, 102), (3, 77), (4, $1), (5.4, '4') RETURNING *;
-- with: 1
INSERT INTO lines SELECT id, id + 10, id FROM shops ORDER BY id DESC RETURNING id, body;
INSERT INTO lines AS l (id, notice) VALUES (1, 3), (6, 77) ON CONFLICT DO NOTHING RETURNING l.id;
INSERT INTO lines (id, notice) VALUES (7, 77);
UPDATE lines SET notice = notice + 1 WHERE id < 20 RETURNING *;
UPDATE lines l SET notice = n.id + 100, body = DEFAULT FROM notices n WHERE l.id = 2 AND n.id = $1 RETURNING l.*;
-- with: 1
UPDATE lines SET body = 'plain' WHERE id = 4;
SELECT * FROM lines;
SET LOCAL ROLE pg_monitor;
INSERT INTO lines (id, notice) VALUES (7, 77);
ROLLBACK;

-- test: a BEFORE DELETE trigger spares rows, and one that only checks also suits COPY and cascades [fails]
BEGIN;
CREATE TABLE stalls (shop_id bigint PRIMARY KEY);
CREATE TABLE wares (shop_id bigint REFERENCES stalls ON DELETE CASCADE, notice int);
INSERT INTO stalls SELECT generate_series(1, 6);
CREATE FUNCTION watch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN UPDATE notices SET body = concat(body, left(TG_OP, 1)) WHERE id = coalesce(NEW.notice, OLD.notice); IF NOT FOUND THEN RAISE 'unknown'; END IF; RETURN coalesce(NEW, OLD); END $$;
CREATE TRIGGER watch BEFORE INSERT OR DELETE ON wares FOR EACH ROW EXECUTE FUNCTION watch();
CREATE FUNCTION spare() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN CASE WHEN OLD.shop_id + 2 IN (SELECT id FROM notices) THEN NULL ELSE OLD END; END $$;
CREATE TRIGGER spare BEFORE DELETE ON stalls FOR EACH ROW EXECUTE FUNCTION spare();
COPY wares FROM STDIN;
1	1
4	1
5	2
\.
DELETE FROM stalls RETURNING *;
SELECT * FROM wares;
SELECT * FROM notices;
INSERT INTO wares VALUES (1, 99);
ROLLBACK;

-- test: a trigger marks a row in place of deleting it
BEGIN;
CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN UPDATE shops SET name = 'closed' WHERE name = OLD.name; RETURN NULL; END $$;
CREATE TRIGGER mark BEFORE DELETE ON shops FOR EACH ROW EXECUTE FUNCTION mark();
DELETE FROM shops WHERE id = 2 RETURNING *;
SELECT * FROM shops;
ROLLBACK;

-- test: a BEFORE trigger cannot see the earlier rows of its statement [refused]
BEGIN;
CREATE FUNCTION number() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.id := (SELECT max(id) + 1 FROM orders); RETURN NEW; END $$;
CREATE TRIGGER number BEFORE INSERT ON orders FOR EACH ROW EXECUTE FUNCTION number();
INSERT INTO orders (shop_id) VALUES (1) RETURNING id;
INSERT INTO orders (shop_id) VALUES (1), (2);

-- test: nor change a row of a COPY or a MERGE [refused]
BEGIN;
CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.quantity := (SELECT count(*) FROM notices); RETURN NEW; END $$;
CREATE TRIGGER tally BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION tally();
MERGE INTO orders USING shops ON shops.id = shop_id WHEN MATCHED THEN UPDATE SET total = 1;

-- test: INSTEAD OF triggers on a view that joins shards
BEGIN;
CREATE VIEW board AS SELECT s.id, s.name, n.body FROM shops s JOIN notices n ON n.id = s.id;
ALTER VIEW board ALTER body SET DEFAULT 'new';
CREATE FUNCTION board() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN IF TG_OP <> 'INSERT' THEN IF OLD.id = 2 THEN RETURN NULL; END IF; DELETE FROM shops WHERE id = OLD.id; DELETE FROM notices WHERE id = OLD.id; END IF; IF TG_OP = 'DELETE' THEN RETURN OLD; END IF; NEW.name := upper(NEW.name); INSERT INTO shops VALUES (NEW.id, NEW.name); INSERT INTO notices VALUES (NEW.id, NULL, NEW.body); RETURN NEW; END $$;
CREATE TRIGGER board INSTEAD OF INSERT OR UPDATE OR DELETE ON board FOR EACH ROW EXECUTE FUNCTION board();
CREATE FUNCTION count_board() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN UPDATE regions SET tax = tax + 1 WHERE id = 9; RETURN NULL; END $$;
CREATE TRIGGER counted AFTER INSERT OR UPDATE ON board EXECUTE FUNCTION count_board();
INSERT INTO board VALUES (101, 'a'), (102, $1) RETURNING *;
-- with: b
INSERT INTO board (name, id) SELECT name, id + 200 FROM regions;
UPDATE board b SET (name, id) = (body, id + 1000) WHERE id IN (1, 2, 101) RETURNING b.id, name;
DELETE FROM board USING regions r WHERE board.id = r.id + 200 OR board.id = 2 AND r.id = 1;
DELETE FROM board WHERE false RETURNING *;
SELECT * FROM board;
SELECT * FROM regions;
ROLLBACK;

-- test: triggers on a reference table fire once, and its copies stay equal [schema]
ALTER TABLE regions ADD changed timestamptz, ADD token float8;
CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.name := NEW.name || (now() = CURRENT_TIMESTAMP); NEW.changed := pg_catalog.now(); RETURN NEW; END $$;
CREATE TRIGGER touch BEFORE INSERT OR UPDATE ON regions FOR EACH ROW EXECUTE FUNCTION touch();
CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO notices SELECT max(id) + 1, NULL, TG_OP FROM notices; RETURN NULL; END $$;
CREATE TRIGGER announce AFTER INSERT OR UPDATE ON regions FOR EACH ROW EXECUTE FUNCTION announce();
INSERT INTO regions VALUES (1, 'again'), (20, 'new') ON CONFLICT (id) DO UPDATE SET tax = 1 RETURNING name, changed = now();
DROP TRIGGER touch ON regions;
CREATE FUNCTION draw() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.token := random(); RETURN NEW; END $$;
CREATE TRIGGER draw BEFORE INSERT OR UPDATE ON regions FOR EACH ROW EXECUTE FUNCTION draw();
UPDATE regions SET tax = 2 WHERE id < 3 RETURNING token < 1;
INSERT INTO regions VALUES (21, 'drawn');
UPDATE regions SET tax = tax;
SELECT count(DISTINCT token) FROM regions;
ALTER TABLE regions DROP changed, DROP token;
UPDATE notices SET body = NULL;

-- test: what the router cannot run is refused when it is created [refused]
BEGIN;
CREATE FUNCTION once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN UPDATE orders SET total = 0; RETURN NULL; END $$;
CREATE TRIGGER once AFTER UPDATE ON orders FOR EACH ROW WHEN (pg_trigger_depth() = 0) EXECUTE FUNCTION once();

-- test: a trigger before TRUNCATE counts the rows of every shard [simple]
BEGIN;
CREATE TABLE emptied AS SELECT shard_key FROM tickets;
CREATE TABLE last_counts (n bigint);
CREATE FUNCTION count_emptied() RETURNS trigger LANGUAGE plpgsql AS
  $$ BEGIN INSERT INTO last_counts SELECT count(*) FROM emptied; RETURN NULL; END $$;
CREATE TRIGGER count_emptied BEFORE TRUNCATE ON emptied EXECUTE FUNCTION count_emptied();
TRUNCATE emptied;
SELECT n, (SELECT count(*) FROM emptied) FROM last_counts;
ROLLBACK;

-- test: AFTER triggers keep the order of an insert's rows, and of a statement and its cascade [ordered]
BEGIN;
CREATE TABLE fired (n serial, what text);
CREATE TABLE lines (shop_id bigint, id int, FOREIGN KEY (shop_id, id) REFERENCES orders ON DELETE CASCADE);
CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO fired (what) VALUES (concat_ws(' ', TG_NAME, TG_TABLE_NAME, OLD, NEW, (SELECT count(*) FROM orders))); RETURN NULL; END $$;
CREATE TRIGGER a AFTER INSERT OR DELETE ON orders FOR EACH ROW EXECUTE FUNCTION tell();
CREATE TRIGGER b AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION tell();
CREATE TRIGGER s AFTER INSERT OR DELETE ON orders EXECUTE FUNCTION tell();
CREATE TRIGGER a AFTER DELETE ON lines FOR EACH ROW EXECUTE FUNCTION tell();
INSERT INTO orders (shop_id, id) VALUES (1, 901), (2, 902), (3, 903), (1, 904), (4, 905);
INSERT INTO orders (shop_id, id) SELECT n, 910 FROM generate_series(1, 4) n;
INSERT INTO lines VALUES (2, 902);
DELETE FROM orders WHERE id = 902;
SELECT what FROM fired ORDER BY n;
ROLLBACK;

-- test: a trigger gets its table's rows, whatever else the statement calls by that name
BEGIN;
CREATE TABLE seen (what text);
CREATE VIEW named AS SELECT s.id, r.name FROM shops s JOIN regions r ON r.id = s.region;
CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO seen VALUES (OLD); RETURN coalesce(NEW, OLD); END $$;
CREATE TRIGGER see INSTEAD OF DELETE ON named FOR EACH ROW EXECUTE FUNCTION see();
CREATE TRIGGER see BEFORE INSERT OR UPDATE ON shops FOR EACH ROW EXECUTE FUNCTION see();
WITH named AS (SELECT 1::bigint AS id, 'forged' AS name) DELETE FROM named WHERE id < 4;
WITH shops AS (SELECT 1 AS id) UPDATE shops SET name = 'x' WHERE id = 2;
UPDATE public.shops SET name = public.shops.name || 'x' WHERE public.shops.id = 2;
INSERT INTO public.shops VALUES (99, 'new') RETURNING public.shops.name;
SELECT * FROM seen;
ROLLBACK;

-- test: a BEFORE trigger would round a float [refused]
BEGIN;
CREATE FUNCTION peek() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM FROM notices; RETURN NEW; END $$;
CREATE TRIGGER peek BEFORE INSERT ON readings FOR EACH ROW EXECUTE FUNCTION peek();
SET LOCAL extra_float_digits = -3;
INSERT INTO readings VALUES (md5('')::uuid, 1, 1.23456);

-- test: RETURNING would see what a BEFORE trigger has written [refused]
BEGIN;
CREATE FUNCTION post() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO notices VALUES (NEW.id); RETURN NEW; END $$;
CREATE TRIGGER post BEFORE INSERT ON orders FOR EACH ROW EXECUTE FUNCTION post();
INSERT INTO orders (shop_id, id) VALUES (1, 901) RETURNING (SELECT count(*) FROM notices);
