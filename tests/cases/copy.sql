-- COPY in and out. Line numbers, binary data and chunks are tested in tests/integration/writes.

-- test: text with escapes [writes]
COPY tickets (title, shard_key, id, tags) FROM STDIN;
a\tb	k1	101	{x,y}
\N	k\062	101	\N
back\\slash	\x6b3	101	{}
two\
lines	new\nline	101	\N
größe	größe	101	\N
empty		101	\N
\.

-- test: every column, as pgbench sends it [writes]
BEGIN;
TRUNCATE orders;
COPY orders FROM STDIN WITH (FREEZE ON);
1	1	1.5	2	2024-01-01
 02	1	\N	\N	\N
+3	1	0	0	2024-02-29
-4	1	0	0	2024-02-29
\.
COMMIT;

-- test: csv with every option [writes]
COPY tickets (id, title, shard_key, parent_key) FROM STDIN
  (FORMAT csv, HEADER match, DELIMITER ';', QUOTE '''', ESCAPE '\', NULL 'NA', FORCE_NOT_NULL (shard_key), FORCE_NULL (parent_key));
id;title;shard_key;parent_key
101;'a;b';k1;'NA'
101;'two
lines';'k'2;NA
101;'it\'s';NA;x
101;;'a\\b\'';
\.

-- test: the old syntax [writes]
COPY comments (shard_key, ticket_id, n) FROM STDIN WITH DELIMITER AS '|' NULL AS '' CSV HEADER FORCE NOT NULL shard_key;
any header
k1|0|0
|0|0
"k|3"|0|0
\.

-- test: a condition picks rows [writes]
COPY comments (shard_key, ticket_id, n) FROM STDIN WHERE n > 0 AND shard_key IS NOT NULL;
k1	0	0
k2	0	1
\N	0	2
k3	0	3
\.

-- test: reference and unsharded tables [writes]
COPY regions (name, id) FROM STDIN (FORMAT csv, HEADER);
name,id
"a,b",20
c,21
\.
COPY notices FROM STDIN;
20	k1	a
\.
SELECT s.id, r.name FROM shops s, regions r;

-- test: no rows [writes]
COPY shops FROM STDIN CSV HEADER;
id,name,region,owner_key
\.

-- test: bad data gets Postgres's own error and stores nothing [fails, writes]
COPY shops (name, id) FROM STDIN;
a	41
b	x
\.
COPY shops (name, id) FROM STDIN;
a	41
b	\N
\.
COPY shops (name, id) FROM STDIN;
a	41
b
\.
COPY shops (name, id) FROM STDIN;
a	41
b	42
c	1
\.
COPY shops (name, id) FROM STDIN CSV;
a,41
"b,42
\.
COPY shops (name, id) FROM STDIN (FORMAT csv, HEADER match);
id,name
\.
COPY shops (name) FROM STDIN;
a
\.

-- test: a bad statement gets Postgres's own error [fails, simple]
COPY nowhere TO STDOUT;
COPY shops (nothing) TO STDOUT;
COPY shops TO STDOUT (FORMAT xml);
COPY shops TO STDOUT (turbo);
COPY shops TO STDOUT (FORMAT binary, NULL 'x');
COPY (SELECT id FROM shops) TO STDOUT (FORMAT csv, FORCE_QUOTE (name));
COPY (SELECT 1 / (id - 5) FROM shops WHERE id IN (4, 5, 6, 7) AND id * 0 + id = 5) TO STDOUT;
COPY shops TO;

-- test: a file on the server is one shard's [refused]
COPY shops TO '/dev/null';

-- test: tables are copied out with one header [simple]
COPY tickets TO STDOUT;
COPY tickets (title, tags, shard_key) TO STDOUT (FORMAT csv, HEADER, FORCE_QUOTE *);
COPY readings TO STDOUT WITH CSV HEADER;
COPY regions TO STDOUT;
COPY notices TO STDOUT (HEADER);

-- test: queries are copied out in their order [simple, ordered]
COPY (SELECT * FROM tickets ORDER BY id) TO STDOUT (DELIMITER '|', NULL 'nil', HEADER);
COPY (SELECT * FROM tickets ORDER BY title, id) TO STDOUT (FORMAT csv, HEADER, QUOTE '''', ESCAPE '\', FORCE_QUOTE (state));
COPY (SELECT state, count(*), max(opened) FROM tickets GROUP BY 1 ORDER BY 2, 3, 1) TO STDOUT CSV;
COPY (SELECT id FROM tickets WHERE shard_key = 'k2' ORDER BY id) TO STDOUT;
COPY (SELECT id FROM tickets WHERE false) TO STDOUT CSV HEADER;
COPY (VALUES (1), (2)) TO STDOUT;

-- test: what a write returns is copied out [simple, writes]
COPY (DELETE FROM orders WHERE id > 2 RETURNING *) TO STDOUT CSV;
COPY (UPDATE shops SET name = 'one' WHERE id = 3 RETURNING name) TO STDOUT;
COPY (UPDATE regions SET tax = 0 RETURNING id) TO STDOUT;
