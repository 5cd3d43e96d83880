-- PL/pgSQL that the router steps through. Every routine here uses rows of several shards.

CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE TYPE span AS (low int, tags text[]);
CREATE FUNCTION variables(n int, VARIADIC rest text[] DEFAULT '{}') RETURNS text LANGUAGE plpgsql AS $$
<<top>>
DECLARE
  total numeric(6, 1) := (SELECT avg(total) FROM orders);
  first ALIAS FOR $1;
  author comments.author%TYPE := n;
  shop shops%ROWTYPE;
  r record;
  s span;
  list int[] := ARRAY[1, 2];
  j jsonb := '{}';
BEGIN
  SELECT * INTO STRICT shop FROM shops WHERE id = first;
  SELECT state, count(*) AS rows INTO r FROM tickets GROUP BY 1 ORDER BY 2 DESC;
  s := (1, '{a}');
  shop.name := shop.name || ', "a\b"';
  r.rows := r.rows / 2.0;
  list[n] := 7;
  s.tags[2] := 'x';
  j['a'] := to_jsonb(r);
  DECLARE total text := 'inner';
  BEGIN
    RETURN concat_ws(' | ', total, top.total, author, shop, r, s, list, j, rest, to_json(shop.*), variables.n);
  END;
END $$;
CREATE FUNCTION flow(n int) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE k text; c bigint; a int[]; r record; rows int;
BEGIN
  <<keys>> FOR k, c IN SELECT shard_key, count(*) FROM tickets GROUP BY 1 ORDER BY 1 LOOP
    CONTINUE WHEN k = 'k1';
    FOR i IN REVERSE n..1 BY 2 LOOP
      EXIT keys WHEN k = 'k4';
      CASE i WHEN 1, 2 THEN RETURN NEXT k || c; ELSE CONTINUE; END CASE;
    END LOOP;
  END LOOP;
  FOR r IN SELECT * FROM tickets ORDER BY id LOOP c := c + r.id; END LOOP;
  WHILE c > 100 LOOP c := c / 3; END LOOP;
  FOREACH a SLICE 1 IN ARRAY ARRAY[[1, c], [3, 4]]::int[] LOOP RETURN NEXT a; END LOOP;
  FOREACH k IN ARRAY ARRAY['a', NULL] LOOP RETURN NEXT k; END LOOP;
  RETURN QUERY EXECUTE 'SELECT name FROM shops WHERE id < $1 ORDER BY id' USING n;
  GET DIAGNOSTICS rows = ROW_COUNT;
  PERFORM FROM orders WHERE total < 0;
  IF FOUND THEN RETURN; ELSIF rows > 0 THEN RETURN NEXT rows; END IF;
END $$;
CREATE FUNCTION attempt(sql text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE name text; detail text; n int := 0;
BEGIN
  UPDATE orders SET quantity = 100 WHERE id = 1;
  BEGIN
    n := 1;
    UPDATE orders SET quantity = 200 WHERE id = 2;
    EXECUTE sql;
    RETURN 'done';
  EXCEPTION
    WHEN integrity_constraint_violation THEN
      GET STACKED DIAGNOSTICS name = CONSTRAINT_NAME, detail = PG_EXCEPTION_DETAIL;
      RETURN concat_ws(' ', n, SQLSTATE, name, (SELECT max(quantity) FROM orders));
    WHEN division_by_zero OR SQLSTATE 'P0003' THEN RAISE;
    WHEN OTHERS THEN
      GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_CONTEXT;
      RETURN concat_ws(' ', SQLSTATE, SQLERRM, detail);
  END;
END $$;
CREATE FUNCTION mistake(which int) RETURNS int LANGUAGE plpgsql AS $$
DECLARE id int; short varchar(2); p positive; n int NOT NULL := 1; r record;
BEGIN
  CASE which
    WHEN 1 THEN SELECT shop_id INTO STRICT n FROM orders;
    WHEN 2 THEN SELECT shop_id INTO STRICT n FROM orders WHERE false;
    WHEN 3 THEN SELECT max(id) INTO n FROM orders;
    WHEN 4 THEN short := 'abc';
    WHEN 5 THEN p := 0;
    WHEN 6 THEN n := NULL;
    WHEN 7 THEN n := r.x;
    WHEN 8 THEN SELECT 1 FROM orders;
    WHEN 9 THEN RAISE unique_violation USING MESSAGE = 'own', HINT = 'hint';
    WHEN 10 THEN UPDATE orders SET total = 1 RETURNING quantity INTO n;
    WHEN 11 THEN ASSERT (SELECT count(*) FROM orders) = 0, 'some';
    WHEN 12 THEN COMMIT;
    WHEN 13 THEN NULL;
  END CASE;
END $$;
CREATE FUNCTION depth(k varchar, n int) RETURNS int LANGUAGE plpgsql STABLE AS $$
DECLARE parent record;
BEGIN
  SELECT parent_key, parent_id INTO parent FROM tickets WHERE shard_key = k AND id = n;
  RETURN CASE WHEN parent.parent_key IS NULL THEN 0 ELSE 1 + depth(parent.parent_key, parent.parent_id) END;
END $$;
CREATE FUNCTION cursors(result refcursor) RETURNS refcursor LANGUAGE plpgsql AS $$
DECLARE
  c SCROLL CURSOR (least int) FOR SELECT id FROM shops WHERE id >= least ORDER BY id;
  dear CURSOR FOR SELECT * FROM orders WHERE total > 20 FOR UPDATE;
  a int; b int;
BEGIN
  OPEN c(least := 3);
  FETCH LAST FROM c INTO a;
  MOVE BACKWARD 2 IN c;
  FETCH c INTO b;
  CLOSE c;
  FOR r IN dear LOOP UPDATE orders SET quantity = r.id + a WHERE CURRENT OF dear; END LOOP;
  OPEN result FOR SELECT b, shop_id, quantity FROM orders ORDER BY shop_id, id;
  RETURN result;
END $$;
CREATE PROCEDURE batches(INOUT done int, fails_at int DEFAULT 0) LANGUAGE plpgsql AS $$
DECLARE s record;
BEGIN
  FOR s IN SELECT id FROM shops ORDER BY id LOOP
    UPDATE orders SET quantity = 50 WHERE shop_id = s.id;
    done := done + 1 + 0 / (s.id - fails_at);
    IF s.id % 3 = 0 THEN ROLLBACK; ELSE COMMIT; END IF;
  END LOOP;
END $$;
CREATE FUNCTION who() RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET app.mode = 'inside' SET search_path = pg_catalog AS $$
BEGIN
  RETURN concat_ws(' ', current_user = session_user, current_setting('app.mode'), (SELECT 1 / (count(*) - 12 + current_setting('app.n')::int) FROM public.shops));
END $$;
CREATE FUNCTION escalate() RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN SET ROLE pg_read_all_data; RETURN (SELECT count(*) FROM shops); END $$;
CREATE FUNCTION stay_owner() RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN EXECUTE format('SET ROLE %I', current_user); RETURN (SELECT count(*) FROM shops); END $$;
CREATE FUNCTION next_of(c refcursor, OUT found_id bigint) LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN PERFORM FROM shops; FETCH c INTO found_id; END $$;
CREATE FUNCTION abroad(t regclass, moment timestamptz, OUT seen text, OUT later timestamptz, OUT own regclass)
LANGUAGE plpgsql SET search_path = pg_catalog SET timezone = 'Asia/Tokyo' AS $$
BEGIN
  seen := format('%s %s', t, moment);
  SELECT moment + count(*) * interval '1 hour', t INTO later, own FROM public.shops;
END $$;

-- test: variables, records and assignments
SELECT variables(4), variables(1, 'a', 'b c');

-- test: loops, conditions and set results [ordered]
SELECT * FROM flow(3);
SELECT depth(shard_key, id) FROM tickets WHERE id > 80 ORDER BY id;

-- test: a handler undoes its block on every shard [writes]
SELECT attempt('UPDATE tickets SET priority = priority - 3');
SELECT attempt('INSERT INTO shops VALUES (50, ''new''); INSERT INTO shops VALUES (1, ''twice'')');
SELECT attempt('SELECT mistake(2)'), attempt('SELECT 1');

-- test: errors have Postgres's codes [fails]
SELECT attempt('SELECT 1 / (id - 5) FROM shops');
SELECT mistake(1);
SELECT mistake(3);
SELECT mistake(4);
SELECT mistake(5);
SELECT mistake(6);
SELECT mistake(7);
SELECT mistake(8);
SELECT mistake(9);
SELECT mistake(10);
SELECT mistake(11);
SELECT mistake(12);
SELECT mistake(13);
SELECT mistake(14);
DO $$ BEGIN DELETE FROM orders; IF false THEN SELEC 1; END IF; END $$;

-- test: a handler does not catch a refusal [refused]
SELECT attempt('SELECT id FROM shops WHERE attempt(name) > '''' LIMIT 1');

-- test: cursors [writes, simple]
BEGIN;
SELECT cursors('rows');
FETCH 5 FROM rows;
COMMIT;

-- test: a procedure commits as it goes [writes, fails]
CALL batches(0, 5);
SELECT shop_id, max(quantity) FROM orders GROUP BY 1;
BEGIN;
CALL batches(0);
ROLLBACK;
DO $$ DECLARE n int := 1; BEGIN CALL batches(n); INSERT INTO notices VALUES (n); END $$;
CALL batches($1);
-- with: 3

-- test: a DO block changes the schema and the rows [simple]
BEGIN;
DO $$
DECLARE t text;
BEGIN
  FOREACH t IN ARRAY ARRAY['orders', 'comments'] LOOP
    EXECUTE format('ALTER TABLE %I ADD seen int', t);
    EXECUTE format('UPDATE %I SET seen = $1', t) USING length(t);
  END LOOP;
  CREATE TABLE totals (shop_id bigint, n int);
  INSERT INTO totals SELECT shop_id, sum(seen) FROM orders GROUP BY 1;
END $$;
SELECT * FROM totals;
ROLLBACK;

-- test: a definer's rights and settings end with its call [fails]
BEGIN;
SET LOCAL ROLE pg_monitor;
SET LOCAL app.n = 1;
SELECT who(), current_user;
SELECT current_user, current_setting('app.mode', true), current_setting('search_path');
SET LOCAL app.n = 0;
DO $$ BEGIN PERFORM who(); EXCEPTION WHEN division_by_zero THEN PERFORM FROM shops; END $$;
ROLLBACK;
SELECT escalate();
SELECT current_user = session_user;

-- test: a definer cannot leave its role to the caller [fails]
SELECT stay_owner();

-- test: a definer would read ahead in its caller's cursor [refused, simple]
BEGIN; DECLARE mine CURSOR FOR SELECT id FROM shops; SELECT next_of('mine');

-- test: values keep their meaning across SET clauses
SELECT seen, later, own::text FROM abroad('shops', '2020-03-04 00:00+00');

-- test: a call needs the right to execute [fails, simple]
BEGIN;
REVOKE EXECUTE ON FUNCTION who FROM PUBLIC;
SET LOCAL ROLE pg_monitor;
SELECT who() FROM regions WHERE false;
ROLLBACK;

-- test: a timeout stops a loop, and recursion has a limit [fails, simple]
BEGIN;
SET LOCAL statement_timeout = '100ms';
DO $$ BEGIN PERFORM FROM shops; LOOP BEGIN NULL; EXCEPTION WHEN OTHERS THEN END; END LOOP; END $$;
ROLLBACK;
BEGIN;
SET LOCAL statement_timeout = '100ms';
DO $$ BEGIN PERFORM FROM shops; LOOP END LOOP; END $$;
ROLLBACK;
BEGIN;
CREATE FUNCTION forever() RETURNS int LANGUAGE plpgsql AS $$ BEGIN RETURN forever(); PERFORM FROM shops; END $$;
SELECT forever();
ROLLBACK;
