-- A statement that a key confines runs on that shard alone, and one that only mentions a key does not.

-- test: literals in every spelling [one-shard]
SELECT id FROM tickets WHERE shard_key = E'k\063' AND priority>-1;
SELECT id FROM tickets WHERE $tag$k3$tag$ = (tickets.shard_key)::text;
SELECT id FROM public.tickets WHERE public.tickets."shard_key" OPERATOR(pg_catalog.=) U&'k\0033';
SELECT name FROM shops WHERE id = ' 007 ';
SELECT name FROM shops WHERE id = int8 '7' AND -id < 0;
SELECT n FROM readings WHERE device_id = '{C4CA4238A0B923820DCC509A6F75849B}';

-- test: parameters, lists and arrays of one key [one-shard]
SELECT id FROM tickets WHERE shard_key IN ($1, $2);
-- with: k4 | NULL
SELECT id FROM tickets WHERE shard_key = ANY($1::text[]);
-- with: {"k4",NULL}
SELECT name FROM shops WHERE id = ANY($1);
-- with: {5,5}
SELECT id FROM tickets WHERE (id, shard_key) = ($1, $2);
-- with: 4 | k4
SELECT id FROM tickets WHERE shard_key = ANY('{}');

-- test: a key is carried through joins [one-shard]
SELECT t.id, c.n, r.name FROM tickets t
LEFT JOIN comments c ON (c.shard_key, c.ticket_id) = (t.shard_key, t.id)
LEFT JOIN regions r ON r.id = t.region WHERE t.shard_key = 'k2';
SELECT shard_key, id, n FROM tickets FULL JOIN comments USING (shard_key) WHERE shard_key = 'k2';
SELECT id FROM tickets JOIN (VALUES ('k2', 2), ('k2', 13)) wanted (shard_key, id) USING (shard_key, id);

-- test: a key is carried through subqueries and CTEs [one-shard]
SELECT id, (SELECT max(n) FROM comments WHERE shard_key = t.shard_key) FROM tickets t WHERE shard_key = 'k5';
SELECT * FROM (SELECT shard_key AS k, count(*) FROM comments GROUP BY 1) totals WHERE k = 'k5';
WITH everything AS (SELECT shard_key, id FROM tickets UNION SELECT shard_key, n FROM comments)
SELECT * FROM everything WHERE shard_key = 'k5';

-- test: row locks on one key [one-shard]
SELECT id FROM tickets WHERE shard_key = 'k1' ORDER BY id LIMIT 2 FOR NO KEY UPDATE SKIP LOCKED;
SELECT id FROM tickets t WHERE shard_key = 'k1' FOR KEY SHARE OF t NOWAIT;

-- test: a write under one key [one-shard, writes]
INSERT INTO comments (shard_key, ticket_id, n) SELECT shard_key, id, 9 FROM tickets WHERE shard_key = 'k1';
WITH gone AS (DELETE FROM comments WHERE shard_key = 'k2' RETURNING *)
UPDATE tickets t SET priority = 0 FROM gone WHERE t.shard_key = gone.shard_key AND t.id = gone.ticket_id;
MERGE INTO orders o USING (VALUES (3, 1), (3, 99)) given (shop, id) ON o.shop_id = given.shop AND o.id = given.id
WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (given.shop, given.id);

-- test: a condition that is not equality with the key confines nothing
SELECT id FROM tickets WHERE shard_key = 'k1' IS NOT TRUE;
SELECT id FROM tickets WHERE (shard_key = 'k1') = false;
SELECT id FROM tickets WHERE shard_key = ALL('{}');
SELECT id FROM tickets WHERE shard_key = 'k1 '::char(3);
SELECT id FROM tickets WHERE shard_key::varchar(1) = 'k';
SELECT id FROM tickets WHERE shard_key = ANY('{{k1,k2},{k3,k4}}');
SELECT name FROM shops WHERE id = 6.6::int;

-- test: a key on the kept side of an outer join confines nothing
SELECT t.id, c.n FROM comments c RIGHT JOIN tickets t ON c.shard_key = t.shard_key AND t.shard_key = 'k1' AND c.ticket_id = t.id;

-- test: a key outside a limit or a window confines nothing
SELECT * FROM (SELECT shard_key, id FROM tickets ORDER BY id LIMIT 20) newest WHERE shard_key = 'k1';
SELECT * FROM (SELECT shard_key, rank() OVER (ORDER BY id) FROM tickets) ranked WHERE shard_key = 'k1';
SELECT * FROM (SELECT DISTINCT ON (state) shard_key FROM tickets ORDER BY state, id) firsts WHERE shard_key = 'k2';

-- test: a name means what it does in Postgres
SELECT shard_key FROM tickets AS swapped (id, shard_key) WHERE shard_key = 7;
SELECT id FROM tickets WHERE EXISTS (SELECT FROM json_to_record('{"shard_key": "k1"}') AS r (shard_key text) WHERE shard_key = 'k1');
WITH tickets AS (SELECT parent_key AS shard_key, id FROM tickets) SELECT id FROM tickets WHERE shard_key = 'k1';

-- test: errors are Postgres's own [fails]
SELECT missing FROM tickets;
SELECT id FROM tickets ORDER BY;
SELECT name FROM shops WHERE id = 'x';

-- test: unknown syntax over a sharded table is refused [refused]
SELECT state::national character varying(3) FROM tickets;

-- test: a key under a cast with a length, a collation or a test for NULL [one-shard]
SELECT id FROM tickets WHERE shard_key = $1::varchar(50);
-- with: k3
SELECT id FROM tickets WHERE shard_key = 'k3' COLLATE "C" AND (shard_key = 'k3') IS TRUE;
SELECT id FROM tickets WHERE shard_key IS NOT DISTINCT FROM $1;
-- with: k3
SELECT id FROM tickets WHERE $1::text IS NULL OR shard_key = $1 OR false;
-- with: k3
SELECT name FROM shops WHERE id = +7;

-- test: a key that is cut short or left out confines nothing
SELECT id FROM tickets WHERE shard_key = 'k123'::varchar(9);
SELECT id FROM tickets WHERE shard_key = 'k123'::varchar(2);
SELECT id FROM tickets WHERE shard_key = 'k234'::varchar(2);
SELECT id FROM tickets WHERE $1::text IS NULL OR shard_key = $1;
-- with: NULL
SELECT s.id FROM shops s LEFT JOIN orders o ON o.shop_id = s.id AND quantity = 1 WHERE o.shop_id IS NOT DISTINCT FROM $1;
-- with: NULL
SELECT id FROM tickets WHERE shard_key NOT IN ('k3') IS TRUE;

-- test: keys from unnest, HAVING and the padded side of an outer join [one-shard]
SELECT id FROM tickets WHERE shard_key IN (SELECT unnest($1::text[]));
-- with: {k3}
SELECT id FROM tickets WHERE (shard_key, id) IN (SELECT * FROM unnest(ARRAY['k3', 'k3'], '{14,25}'::int[]));
SELECT count(*) FROM tickets GROUP BY shard_key HAVING shard_key = 'k3';
SELECT s.name, o.id FROM shops s LEFT JOIN orders o ON o.shop_id = s.id WHERE o.shop_id = 3;

-- test: a recursive query that stays within its key [one-shard]
WITH RECURSIVE family AS (
  SELECT shard_key, id FROM tickets WHERE shard_key = 'k0' AND id = 3
  UNION ALL SELECT t.shard_key, t.id FROM tickets t JOIN family f ON t.shard_key = f.shard_key AND t.parent_id = f.id
) SELECT * FROM family;

-- test: a table function with syntax of its own [one-shard]
SELECT x.* FROM tickets, XMLTABLE('/a' PASSING xmlelement(name a, id) COLUMNS n FOR ORDINALITY, v int PATH '.') x
WHERE shard_key = 'k3';

-- test: equality with NULL needs no second shard [one-shard]
SELECT id FROM tickets WHERE shard_key = NULL;

-- test: equality with NULL cannot be made a test for it [refused]
SET transform_null_equals = on;
