-- Where a statement may call a function that uses sharded tables.

CREATE FUNCTION votes_of(k varchar) RETURNS bigint LANGUAGE sql STABLE AS $$ SELECT sum(votes) FROM comments WHERE shard_key = k $$;
CREATE FUNCTION in_state(state text) RETURNS bigint LANGUAGE sql STRICT AS $$ SELECT count(*) FROM tickets WHERE state = in_state.state $$;
CREATE FUNCTION dearest(n int DEFAULT 2) RETURNS SETOF orders LANGUAGE sql STABLE AS $$
  SELECT * FROM orders ORDER BY total DESC NULLS LAST, shop_id, id LIMIT $1 $$;
CREATE FUNCTION sold(q int) RETURNS TABLE (shop bigint, total numeric) LANGUAGE sql STABLE
BEGIN ATOMIC SELECT shop_id, total FROM orders WHERE quantity = q; END;
CREATE FUNCTION of_priority(p int) RETURNS int LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF p = 99 THEN RAISE EXCEPTION 'no such priority' USING ERRCODE = '22003'; END IF;
  RETURN (SELECT count(*) FROM tickets WHERE priority = p);
END $$;
CREATE FUNCTION spread(p int, OUT low int, OUT high int) LANGUAGE plpgsql STABLE AS $$
BEGIN SELECT min(id), max(id) INTO low, high FROM tickets WHERE priority = p; END $$;
CREATE FUNCTION ids(p int) RETURNS SETOF int LANGUAGE plpgsql STABLE AS $$
BEGIN RETURN QUERY SELECT id FROM tickets WHERE priority = p ORDER BY id LIMIT 3; END $$;
CREATE FUNCTION pairs() RETURNS SETOF record LANGUAGE sql AS $$ SELECT id, name FROM shops ORDER BY id LIMIT 3 $$;
CREATE FUNCTION next_order() RETURNS int LANGUAGE sql AS $$ SELECT max(id) + 1 FROM orders $$;
CREATE FUNCTION post(body text) RETURNS int LANGUAGE plpgsql AS $$
DECLARE n int := (SELECT max(id) + 1 FROM notices);
BEGIN
  INSERT INTO notices VALUES (n, NULL, body);
  INSERT INTO readings VALUES (md5(n::text)::uuid, n);
  RETURN n;
END $$;
CREATE FUNCTION reorder(s bigint) RETURNS int LANGUAGE sql AS $$
  UPDATE regions SET tax = tax WHERE id = 1;
  INSERT INTO orders (shop_id, id) SELECT s, coalesce(max(id), 0) + 1 FROM orders WHERE shop_id = s RETURNING id $$;
CREATE FUNCTION add_comment(k varchar, note text DEFAULT 'none') RETURNS int LANGUAGE plpgsql AS $$
DECLARE number int;
BEGIN
  SELECT coalesce(max(n), 0) + 1 INTO number FROM comments WHERE shard_key = k;
  INSERT INTO comments VALUES (0, k, number, note);
  RETURN number;
END $$;
CREATE PROCEDURE vote(OUT total bigint, k varchar) LANGUAGE plpgsql AS $$
BEGIN UPDATE comments SET votes = 1 WHERE shard_key = k; total := votes_of(k); END $$;
CREATE FUNCTION elsewhere(k varchar) RETURNS int LANGUAGE plpgsql AS $$
BEGIN FOREACH k IN ARRAY ARRAY[k || 'x'] LOOP END LOOP; RETURN add_comment(k); END $$;
CREATE FUNCTION kind(x int) RETURNS text LANGUAGE sql AS $$ SELECT 'int ' || count(*) FROM shops $$;
CREATE FUNCTION kind(x float8) RETURNS text LANGUAGE sql AS $$ SELECT 'float ' || count(*) FROM shops $$;
CREATE FUNCTION kind(x text) RETURNS text LANGUAGE sql AS $$ SELECT 'text ' || count(*) FROM shops $$;
CREATE FUNCTION kind(x anyarray) RETURNS text LANGUAGE sql AS $$ SELECT 'array ' || count(*) FROM shops $$;
CREATE FUNCTION nth(VARIADIC a anyarray) RETURNS anyelement LANGUAGE sql AS $$ SELECT a[(SELECT min(id) + 1 FROM shops)] $$;

-- test: a call in a select list
SELECT votes_of('k1'), in_state($1), in_state(NULL), of_priority(p => 2) + 1;
-- with: open
SELECT id, votes_of(owner_key), in_state(name), of_priority(region) FROM shops ORDER BY id;
SELECT region, of_priority(count(*)::int), of_priority(region + 1) FROM shops GROUP BY region ORDER BY 1;
SELECT *, of_priority(region) AS n FROM shops ORDER BY n, id LIMIT 5;
SELECT DISTINCT of_priority(region) FROM shops;
SELECT spread(1), (spread(2)).high, (spread(3)).*, to_json(spread(4));
SELECT id, ids(region), spread(region) FROM shops;
SELECT of_priority(generate_series(1, 3));
SELECT (sold(2)).*;

-- test: a call in FROM
SELECT * FROM dearest(4) ORDER BY shop_id, id;
SELECT d, d.total FROM dearest() d;
SELECT * FROM ids(1) WITH ORDINALITY AS t (id, n), spread(2);
SELECT * FROM ROWS FROM (ids(1), dearest(1), pairs() AS (a bigint, b text));
SELECT * FROM ROWS FROM (generate_series(1, of_priority(1) - 8), dearest(1)) WITH ORDINALITY;
SELECT * FROM pairs() AS (id bigint, name text) JOIN shops USING (id);
SELECT s.name, x.total FROM sold(2) x JOIN shops s ON s.id = x.shop;
SELECT s.id, i, x.* FROM shops s LEFT JOIN ids(s.region) i ON true, LATERAL sold(s.region) x;
SELECT id, low FROM shops, spread(region);

-- test: a call in a condition, a group or a subquery
SELECT id FROM shops WHERE of_priority(region) > 12 AND votes_of(owner_key) IS NOT NULL;
SELECT id FROM tickets WHERE id = of_priority(1);
SELECT of_priority(region), sum(of_priority(id::int)) FROM shops GROUP BY of_priority(region);
SELECT s.id, t.id FROM shops s JOIN tickets t ON t.id = of_priority(s.region);
SELECT id, (SELECT max(of_priority(quantity + s.region)) FROM orders WHERE shop_id = s.id) FROM shops s;
WITH c AS (SELECT id, of_priority(of_priority(region) % 5) n FROM shops) SELECT * FROM c UNION ALL SELECT 0, of_priority(0);
SELECT EXISTS (SELECT FROM shops WHERE of_priority(region) = 13), ARRAY(SELECT ids(1));

-- test: a call that is not reached is not made
SELECT CASE WHEN of_priority(1) > 0 THEN 1 ELSE of_priority(99) END, coalesce(of_priority(1), of_priority(99));
SELECT id FROM shops WHERE CASE WHEN of_priority(region) >= 0 THEN true ELSE of_priority(99) > 0 END;
SELECT of_priority(98 + id::int - 1) FROM shops ORDER BY id LIMIT 1;

-- test: an error of a call that is reached [fails]
SELECT id FROM shops WHERE of_priority(id::int + 90) > 0;

-- test: overloads and polymorphic types
SELECT kind(1), kind(1.5), kind('x'), kind('x'::varchar), kind(ARRAY[1]), kind(1::int2), nth(1, 2), nth('a'::text, 'b');
SELECT kind(id), kind(name), kind(region) FROM shops;

-- test: a function that writes runs once for each row [writes]
SELECT post('first'), post('second');
SELECT id, post(name) FROM shops ORDER BY id DESC LIMIT 3;
SELECT shop_id, reorder(shop_id) FROM orders WHERE id = 3 ORDER BY 1;
SELECT count(post('same')) FROM generate_series(1, 4);
SELECT count(*) FROM shops WHERE post('filter') > 0;
SELECT * FROM post('from') p, regions WHERE id = 1;
WITH made AS (SELECT post('cte') n) SELECT * FROM made a, made b;

-- test: calls in writes [writes]
INSERT INTO notices VALUES (100 + of_priority(1), DEFAULT, kind(1)), (200, 'k1', NULL);
INSERT INTO comments SELECT of_priority(region), 'k' || id, 50, 'new' FROM shops RETURNING ticket_id, in_state(author);
UPDATE shops SET name = of_priority(region) WHERE in_state('open') > id RETURNING *;
UPDATE comments SET votes = post('vote') % 1 WHERE n = 3;
DELETE FROM orders WHERE of_priority(quantity) > 12;

-- test: a volatile function sees the rows that its INSERT has stored [writes]
INSERT INTO orders (shop_id, id) VALUES (1, next_order()), (2, next_order()), (3, next_order()) RETURNING id;
INSERT INTO orders (shop_id, id, placed) SELECT id, next_order(), '2024-01-01' FROM shops ORDER BY id;
UPDATE orders SET quantity = next_order() WHERE (shop_id, id) = (1, 1);

-- test: a cursor over a call [simple]
BEGIN;
DECLARE c SCROLL CURSOR FOR SELECT * FROM ids(2);
FETCH 2 FROM c;
FETCH PRIOR FROM c;
COMMIT;

-- test: a query would see what its function has written [refused]
SELECT * FROM post('joined') p JOIN notices ON id = p;

-- test: a volatile function would run between the rows of an UPDATE [refused]
UPDATE orders SET quantity = next_order();

-- test: a function that writes would run for rows beyond the limit [refused]
SELECT id FROM shops WHERE post(name) > 0 LIMIT 1;

-- test: a function that writes does not run for rows that Postgres leaves out [writes]
SELECT id FROM (SELECT id, post(name) FROM shops) AS posted WHERE id = 2;
SELECT EXISTS (SELECT post(name) FROM shops);

-- test: a routine under one key runs on its shard [one-shard, writes]
SELECT votes_of($1);
-- with: k2
SELECT add_comment(note => 'named', k => 'k1'), votes_of('k1');
SELECT * FROM add_comment($1);
-- with: k5
SELECT id, votes_of(shard_key), add_comment(shard_key) FROM tickets WHERE shard_key = 'k4' AND id < 9;
CALL vote(NULL, 'k8');

-- test: a routine under one key is called for several [writes]
SELECT add_comment('k1'), add_comment('k2'), add_comment('k3');
SELECT votes_of(NULL);
SELECT add_comment(owner_key) FROM shops WHERE id = 2;
SELECT count(add_comment('k' || n % 7)) FROM generate_series(1, 20) n;
SELECT elsewhere('k1'), elsewhere('k2'), elsewhere('k3');

-- test: a call in a view, and in CREATE TABLE AS [simple]
BEGIN;
CREATE VIEW busy AS SELECT id, of_priority(region) AS n FROM shops;
SELECT * FROM busy WHERE n > 12;
CREATE TABLE counted AS SELECT id AS shop_id, of_priority(region) FROM shops;
SELECT * FROM counted;
ROLLBACK;

-- test: a STABLE function does not see what it has a volatile one write
BEGIN;
CREATE FUNCTION posted() RETURNS bigint LANGUAGE plpgsql STABLE AS $$ BEGIN PERFORM post('x'); RETURN (SELECT count(*) FROM readings) + (SELECT count(*) FROM notices); END $$;
SELECT posted();
SELECT posted();
ROLLBACK;

-- test: nor under REPEATABLE READ
BEGIN ISOLATION LEVEL REPEATABLE READ;
CREATE FUNCTION posted() RETURNS bigint LANGUAGE plpgsql STABLE AS $$ BEGIN PERFORM post('x'); RETURN (SELECT count(*) FROM readings); END $$;
SELECT posted();
ROLLBACK;

-- test: STABLE functions in a block and in its writes [writes]
BEGIN;
UPDATE tickets SET priority = 2 WHERE id = 1;
SELECT id, of_priority(priority), votes_of(parent_key), (spread(priority)).low FROM tickets WHERE id < 4;
UPDATE orders SET quantity = of_priority(2) WHERE shop_id = 1;
UPDATE notices SET body = of_priority(id) RETURNING body;
UPDATE regions SET tax = of_priority(id) / 100.0;
DELETE FROM comments WHERE votes > of_priority(n);
COMMIT;

-- test: a function in FROM does not run if no row is read [writes]
SELECT * FROM post('never') LIMIT 0;
SELECT * FROM post('never') WHERE 1 = 0;
SELECT count(*) FROM (SELECT * FROM post('never')) p WHERE false;
SELECT * FROM post('once') WHERE 1 = 1 LIMIT 1;

-- test: a cursor calls a volatile function when it is fetched [simple, writes]
BEGIN;
DECLARE unread CURSOR FOR SELECT * FROM post('never');
DECLARE c CURSOR FOR SELECT * FROM next_order();
INSERT INTO orders (shop_id, id) VALUES (1, 5000);
FETCH c;
COMMIT;

-- test: a cursor would call a volatile function ahead of its rows [refused, simple]
BEGIN;
DECLARE c CURSOR FOR SELECT post(name) FROM shops;

-- test: and so would a loop [refused]
DO $$ DECLARE n int; BEGIN FOR n IN SELECT next_order() FROM shops LOOP INSERT INTO orders (shop_id, id) VALUES (1, n); END LOOP; END $$;

-- test: BETWEEN would call a function that writes twice [refused]
SELECT post('twice') BETWEEN 1 AND 1000;

-- test: a routine has the collation of its arguments
BEGIN;
CREATE FUNCTION early(t text) RETURNS text LANGUAGE plpgsql AS $$ DECLARE a text := 'a'; BEGIN PERFORM FROM shops; RETURN concat(t < 'a', a < 'B', least(t, 'b')); END $$;
CREATE FUNCTION early(k varchar, t text) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN PERFORM FROM comments WHERE shard_key = k; RETURN t < 'a'; END $$;
SELECT early('B'), early('B' COLLATE "en-US-x-icu");
SELECT id, early(title), early(parent_key, title) FROM tickets WHERE id < 3;
SELECT count(*) FROM tickets t WHERE id < 3 AND early(t.title) LIKE 'ft%';
ROLLBACK;

-- test: a polymorphic parameter would lose its domain [refused]
BEGIN;
CREATE DOMAIN small AS int;
CREATE FUNCTION type_of(x anyelement) RETURNS text LANGUAGE plpgsql AS $$ BEGIN PERFORM FROM shops; RETURN pg_typeof(x); END $$;
SELECT type_of(1::small);

-- test: a routine's statements have the time and the role setting of the client's
BEGIN;
CREATE FUNCTION times() RETURNS timestamptz[] LANGUAGE plpgsql AS $$ DECLARE t timestamptz := statement_timestamp(); BEGIN RETURN ARRAY[t, (SELECT max(statement_timestamp()) FROM shops), statement_timestamp()]; END $$;
SELECT statement_timestamp() = ALL (times());
CREATE FUNCTION caller() RETURNS text LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN PERFORM FROM shops; RETURN current_setting('role'); END $$;
SELECT caller();
SET LOCAL ROLE pg_monitor;
SELECT caller();
ROLLBACK;
