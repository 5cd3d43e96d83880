-- Reads whose shards' rows are concatenated, merged in order or sorted by one Postgres, and cut to a page.

-- test: pages
SELECT id FROM tickets ORDER BY id LIMIT $1 OFFSET $2;
-- with: 7 | 20
SELECT id FROM tickets ORDER BY id LIMIT $1 OFFSET $2;
-- with: NULL | 85
SELECT id FROM tickets ORDER BY id LIMIT $1 OFFSET $2;
-- with: 9223372036854775807 | 85
SELECT id FROM tickets ORDER BY id OFFSET 2 ROWS FETCH FIRST ROW ONLY;
SELECT id FROM tickets ORDER BY id LIMIT 2 + 1.6 OFFSET '3';
SELECT id FROM tickets ORDER BY id LIMIT (SELECT count(*) FROM shops);
SELECT id FROM tickets WHERE (opened, id) > ($1, $2) ORDER BY opened, id LIMIT 5;
-- with: 2024-02-28 00:00+00 | 3

-- test: a negative limit or offset is Postgres's error [fails]
SELECT id FROM tickets ORDER BY id LIMIT $1;
-- with: -1
SELECT id FROM tickets ORDER BY id LIMIT 1 OFFSET $1;
-- with: -1
SELECT id FROM tickets ORDER BY title LIMIT 1 OFFSET -1;
SELECT id FROM tickets ORDER BY title LIMIT -1 OFFSET 5;

-- test: each type that the router orders
SELECT id FROM tickets ORDER BY urgent DESC NULLS LAST, due, spent DESC, token NULLS FIRST, id;
SELECT id FROM tickets ORDER BY opened::time, opened::timestamp, priority::int2, weight::real, id;
SELECT id FROM tickets ORDER BY title COLLATE "C" DESC, id;
SELECT id FROM tickets ORDER BY decode(repeat('00', id % 3) || repeat('ff', id % 2), 'hex'), id;

-- test: the edges of floats, numerics, intervals and times
SELECT id FROM tickets ORDER BY ('{NaN,-0,0,Infinity,-Infinity,1e-310,-1e-310,1.5}'::float8[])[id % 9] DESC, id;
SELECT id FROM tickets
ORDER BY ('{NaN,0,0.00,Infinity,-Infinity,1,1.0001,-1,-1.0001,10000,9999.9,0.00001,-0.00001,1e20}'::numeric[])[id % 15], id;
SELECT id FROM tickets ORDER BY ('{1 mon,30 days,720:00,29 days 25:00,-1 mon 31 days,-00:01}'::interval[])[id % 7], id;
SELECT id FROM tickets ORDER BY ('{infinity,-infinity,1999-12-31,2000-01-01,0044-03-15 BC}'::date[])[id % 6], id;

-- test: orders that only Postgres knows
SELECT title, id FROM tickets ORDER BY title, id LIMIT 30 OFFSET 5;
SELECT id FROM tickets ORDER BY upper(title) DESC, mood, extra, tags, id LIMIT 40;
SELECT id FROM tickets ORDER BY state COLLATE "en-US-x-icu", id USING > LIMIT 40;
SELECT id FROM tickets ORDER BY state::char(8), (priority, id) LIMIT 9;
SELECT t FROM comments t ORDER BY t LIMIT 9;

-- test: ties [unordered]
SELECT priority FROM tickets ORDER BY priority OFFSET 3 FETCH FIRST 14 ROWS WITH TIES;

-- test: sorted by outputs, whatever their names
SELECT *, -id AS id FROM shops ORDER BY 5 LIMIT 4;
SELECT id AS _1, name AS _sort1 FROM shops ORDER BY _sort1 DESC, region, _1;
SELECT FROM shops ORDER BY id LIMIT 3;
SELECT s.*, g FROM shops s, generate_series(1, 2) g ORDER BY g, id;
TABLE shops ORDER BY -id LIMIT 3;
(SELECT name FROM shops LIMIT 3) ORDER BY id DESC;
(WITH near AS (SELECT * FROM shops) SELECT name FROM near) ORDER BY id LIMIT 3;

-- test: rows that a function multiplies
SELECT id, unnest(tags) FROM tickets ORDER BY id, 2 LIMIT 15;

-- test: set operations that shards compute alone
SELECT id, name FROM shops UNION ALL SELECT id, state FROM tickets ORDER BY 1, 2 LIMIT 20;
SELECT shard_key FROM tickets EXCEPT SELECT shard_key FROM comments ORDER BY shard_key;

-- test: the client's text survives
SELECT 'a''''b' AS "x""y", 'c\' -- comment
, $$ LIMIT 1$$, id /* ORDER BY */ FROM shops ORDER BY id -- last
LIMIT 2 OFFSET 1;

-- test: the date style does not disturb the order or the values
SET DateStyle = 'SQL, DMY';
SET TimeZone = 'Asia/Kolkata';
SELECT opened, due FROM tickets ORDER BY opened, id LIMIT 20;
SELECT opened, due FROM tickets ORDER BY mood, id LIMIT 20;

-- test: an array of timestamps is not moved as ambiguous text [refused]
SET DateStyle = 'SQL, DMY';
SELECT ARRAY[opened] FROM tickets ORDER BY mood, id LIMIT 20;

-- test: the clock is read once
SELECT count(DISTINCT now()), count(DISTINCT current_timestamp(5)), count(DISTINCT statement_timestamp()) FROM tickets;
SELECT count(*) FROM (SELECT DISTINCT now(), localtime FROM tickets) t, now() n WHERE t.now = n AND t.localtime IS NOT NULL;

-- test: rows are locked in order
BEGIN;
SELECT id FROM tickets WHERE state = 'open' ORDER BY id LIMIT 5 OFFSET 1 FOR UPDATE SKIP LOCKED;
SELECT id FROM tickets ORDER BY title, id LIMIT 5 FOR SHARE;
SELECT id FROM tickets WHERE id = (SELECT max(id) FROM tickets) FOR UPDATE;
WITH next AS (SELECT id FROM tickets ORDER BY id DESC LIMIT 3 FOR UPDATE SKIP LOCKED) SELECT sum(id) FROM next;
COMMIT;

-- test: a limit without an order locks that many rows [row-count]
SELECT id FROM tickets LIMIT 70 FOR UPDATE SKIP LOCKED;

-- test: rows are locked through a join that is not on the key
SELECT c.id, p.id FROM tickets c JOIN tickets p ON p.id = c.parent_id FOR UPDATE;
SELECT c.id, p.id FROM tickets c JOIN tickets p ON p.id = c.parent_id ORDER BY c.id LIMIT 3 OFFSET 2 FOR UPDATE;
SELECT c.id, p.id FROM tickets c LEFT JOIN tickets p ON p.id = c.parent_id ORDER BY c.id LIMIT 3 FOR UPDATE OF c SKIP LOCKED;
SELECT c.id, p FROM tickets c JOIN tickets p ON p.id = c.parent_id FOR SHARE OF p;

-- test: a page cannot skip the locked rows of two tables that lie apart [refused]
SELECT c.id FROM tickets c JOIN tickets p ON p.id = c.parent_id LIMIT 1 FOR UPDATE SKIP LOCKED;

-- test: a sorted subquery, CTE or arm keeps its order [ordered]
SELECT * FROM (SELECT id FROM tickets ORDER BY id DESC) t LIMIT 5 OFFSET 2;
WITH t AS (SELECT id FROM tickets ORDER BY id) SELECT * FROM (SELECT * FROM t) u WHERE id % 2 = 0;
SELECT json_agg(t), string_agg(id::text, ',') FROM (SELECT id FROM tickets ORDER BY id) t;
SELECT row_number() OVER (), id FROM (SELECT id FROM shops ORDER BY id DESC) s;
SELECT DISTINCT ON (state) state, id FROM (SELECT state, id FROM tickets ORDER BY state, id DESC) t;
(SELECT id FROM shops ORDER BY id) UNION ALL (SELECT id FROM tickets ORDER BY id DESC);

-- test: a sorted view keeps its order [ordered schema]
CREATE VIEW newest AS SELECT id FROM tickets ORDER BY id DESC;
SELECT * FROM newest LIMIT 3;
SELECT ARRAY(SELECT id FROM newest);

-- test: a collation that a cast or a function brings [schema]
CREATE DOMAIN word AS text COLLATE "en-US-x-icu";
CREATE FUNCTION as_word(text) RETURNS word IMMUTABLE LANGUAGE sql AS 'SELECT $1::word';
SELECT id FROM tickets ORDER BY word(state), id;
SELECT id FROM tickets ORDER BY word '' || state, id;
SELECT id FROM tickets ORDER BY as_word(state), id;

-- test: a limit that a subquery computes
SELECT id FROM tickets ORDER BY id LIMIT (SELECT count(*) FROM shops) OFFSET (SELECT NULL::int);
SELECT id FROM tickets ORDER BY title, id LIMIT (SELECT count(*) - $1 FROM notices) OFFSET 2 FOR UPDATE;
-- with: 2

-- test: locked rows in an order that only Postgres knows
BEGIN;
SELECT id, title FROM tickets ORDER BY mood DESC, title, tags, id LIMIT $1 OFFSET 1 FOR UPDATE SKIP LOCKED;
-- with: 7
SELECT id FROM tickets ORDER BY title, id LIMIT $1 FOR SHARE;
-- with: NULL
COMMIT;

-- test: labels like the router's own
SELECT id, priority AS _1 FROM tickets ORDER BY id;
