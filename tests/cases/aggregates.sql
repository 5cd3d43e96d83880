-- Aggregates, DISTINCT and windows over several shards.

-- test: each aggregate that splits keeps its type and digits
SELECT count(*), count(price), sum(priority), sum(shop), sum(price), sum(weight), sum(weight::real), sum(spent) FROM tickets;
SELECT avg(priority), avg(shop), avg(price), avg(weight), avg(weight::real), avg(spent), sum(price::money) FROM tickets;
SELECT min(title), max(mood), min(tags), max(due), bit_or(id), bit_xor(id), every(urgent), bool_or(urgent) FROM tickets;
SELECT state, variance(priority), var_pop(price), stddev(shop * 1000003), stddev_pop(price / 7) FROM tickets GROUP BY 1;
SELECT id % 50, var_samp(price), stddev_samp(priority), stddev_pop(1) FROM tickets GROUP BY 1;

-- test: a float's variance does not cancel out
SELECT round(var_samp(weight + 1e9)::numeric, 4), round(stddev_pop(weight)::numeric, 9) FROM tickets;
SELECT id % 60, round(stddev(weight)::numeric, 9) FROM tickets GROUP BY 1;

-- test: no rows
SELECT count(*), count(DISTINCT state), avg(price), stddev(price), var_pop(weight) FROM tickets WHERE id < 0;
SELECT state, count(*) FROM tickets WHERE id < 0 GROUP BY ROLLUP (state);
SELECT 1 FROM tickets WHERE id < 0 GROUP BY ();
SELECT 1 FROM tickets HAVING count(*) > 80;

-- test: groups by expressions, positions and names
SELECT (T.priority + 1) * 2, count(*) FROM tickets t GROUP BY priority + 1;
SELECT date_trunc('day', opened) AS day, 'x', $1::int, count(*) FROM tickets GROUP BY day, 2, 3 ORDER BY day;
-- with: 4
SELECT upper(state) AS state, count(*) FROM tickets GROUP BY state;
SELECT priority + 1, count(*) FROM tickets GROUP BY (priority) + (1);
SELECT id % $1, count(*) FROM tickets GROUP BY 1;
-- with: 3
SELECT *, count(*) FROM (SELECT state FROM tickets) t GROUP BY 1;
SELECT unnest(tags), count(*) FROM tickets GROUP BY 1;
SELECT (max(tags))[1], (r).name FROM tickets, (SELECT r FROM regions r) r GROUP BY r;

-- test: grouping sets
SELECT state, urgent, grouping(state, urgent), count(DISTINCT shard_key), avg(price) FROM tickets GROUP BY CUBE (state, urgent);
SELECT shard_key, state, count(*) FROM tickets GROUP BY GROUPING SETS ((shard_key), (state), ());
SELECT shard_key, state, count(*) FROM tickets GROUP BY shard_key, ROLLUP (state);

-- test: distinct values and filters
SELECT state, count(DISTINCT shard_key), sum(price) FILTER (WHERE urgent) FROM tickets GROUP BY 1;
SELECT count(DISTINCT shard_key), count(DISTINCT title) FILTER (WHERE urgent), count(*), avg(DISTINCT priority) FROM tickets;
SELECT string_agg(DISTINCT title, ',' ORDER BY title), array_agg(DISTINCT mood), count(DISTINCT (state, urgent)) FROM tickets;

-- test: aggregates that only Postgres can finish
SELECT state, string_agg(title, '/' ORDER BY id), jsonb_agg(extra ORDER BY id), mode() WITHIN GROUP (ORDER BY mood) FROM tickets GROUP BY 1;
SELECT percentile_disc(ARRAY[0.1, 0.9]) WITHIN GROUP (ORDER BY opened), rank(3) WITHIN GROUP (ORDER BY priority) FROM tickets;
SELECT json_agg(s ORDER BY id)::text, json_agg(s.* ORDER BY id)::text FROM shops s;

-- test: a NULL key from an outer join is one group
SELECT c.shard_key, count(*) FROM tickets t LEFT JOIN comments c ON (c.shard_key, c.ticket_id) = (t.shard_key, t.id) GROUP BY 1;

-- test: columns that depend on a grouped primary key
SELECT r.id, r.name, sum(price) FROM tickets JOIN regions r ON r.id = region GROUP BY r.id;
SELECT r.*, array_agg(t.id ORDER BY t.id) FROM tickets t JOIN regions r ON r.id = region GROUP BY r.id;
SELECT s.*, count(*) FROM shops s JOIN tickets t ON t.shop = s.id GROUP BY s.id ORDER BY s.name, s.id;

-- test: aggregates in and around subqueries
SELECT region, (SELECT name FROM regions WHERE id = region), count(*) FROM tickets GROUP BY region;
SELECT (SELECT max(t.id)), (SELECT count(t.price) + count(*) FROM regions) FROM tickets t;
SELECT state, sum((SELECT count(*) FROM comments c WHERE c.shard_key = t.shard_key AND ticket_id = t.id)) FROM tickets t GROUP BY 1;
SELECT state FROM tickets GROUP BY 1 HAVING count(*) > (SELECT count(*) * 2 FROM shops);
SELECT id > (SELECT avg(id) FROM tickets), count(*) FROM tickets GROUP BY id > (SELECT avg(id) FROM tickets);

-- test: DISTINCT
SELECT DISTINCT upper(state) FROM tickets t ORDER BY upper(t.state) DESC LIMIT 2;
SELECT DISTINCT ON (t.region, 2) region, urgent, id FROM tickets t ORDER BY urgent DESC, region, price DESC, id LIMIT 9 OFFSET 2;
SELECT DISTINCT count(*) FROM comments GROUP BY author ORDER BY count(*);

-- test: windows
SELECT state, sum(count(*)) OVER (ORDER BY state) FROM tickets GROUP BY state;
SELECT *, lag(name) OVER w, count(*) OVER (w ROWS 2 PRECEDING EXCLUDE CURRENT ROW) FROM shops WINDOW w AS (ORDER BY id);
SELECT id, rank() OVER (w ORDER BY id) FROM tickets WINDOW w AS (PARTITION BY shard_key) ORDER BY 2, 1 LIMIT 15;

-- test: distinct constants of no rows
SELECT count(DISTINCT 1), array_agg(DISTINCT 1) FROM tickets WHERE id < 0;

-- test: a grouping set holds a column, and another an expression over it
SELECT region::text, region, count(*) FROM tickets GROUP BY GROUPING SETS ((CAST(region AS text)), (region));

-- test: a set is expanded after DISTINCT ON
SELECT DISTINCT ON (state) state, id, generate_series(1, 2) FROM tickets ORDER BY state, id;

-- test: a grouped primary key makes a whole row legal
SELECT to_json(r), count(*) FROM regions r JOIN shops s ON s.region = r.id GROUP BY r.id;
SELECT to_json(s), count(*) FROM shops s JOIN tickets t ON t.shop = s.id GROUP BY s.id;

-- test: a grouped primary key makes legal a column that cannot be grouped [schema]
CREATE TABLE pages (shard_key varchar, id int, body json, PRIMARY KEY (shard_key, id));
INSERT INTO pages SELECT 'k' || n, n, json_build_object('n', n) FROM generate_series(1, 6) n;
SELECT p.*, body ->> 'n', count(s.id) FROM pages p LEFT JOIN shops s ON s.region = p.id GROUP BY p.shard_key, p.id;
SELECT body, sum(count(*)) OVER () FROM pages p JOIN tickets USING (shard_key) GROUP BY p.shard_key, p.id;

-- test: a primary key in every grouping set makes its other columns legal
SELECT id, name, grouping(region, owner_key), count(*) FROM shops GROUP BY GROUPING SETS ((id, region), (id, owner_key));
SELECT s.id, s.name, t.state, sum(t.priority) FROM shops s JOIN tickets t ON t.shop = s.id
GROUP BY GROUPING SETS ((s.id, t.state), s.id);
