-- One case of each kind, as a model for new ones. docs/testing.md describes the format.

-- test: a key picks one shard [one-shard]
SELECT * FROM tickets WHERE shard_key = $1 AND id > $2;
-- with: k3 | 10

-- test: a list merges in order
SELECT shard_key, id, opened FROM tickets
ORDER BY opened DESC, id LIMIT 20;

-- test: a limit without an order returns any rows [row-count]
SELECT * FROM comments LIMIT 7;

-- test: each row is stored on the shard of its key [writes]
INSERT INTO shops (id, name) VALUES (21, 'a'), (22, 'b'), (23, 'c');
COPY comments (shard_key, ticket_id, n) FROM STDIN;
k1	1	8
k2	2	8
\.

-- test: an error is Postgres's own [fails, writes]
BEGIN;
INSERT INTO tickets (shard_key, id) VALUES ('k1', 1);
COMMIT;

-- test: a new table follows the rules [schema]
CREATE TABLE visits (shard_key varchar, page text);
INSERT INTO visits VALUES ('k1', 'home');
INSERT INTO visits VALUES ('k2', 'about');

-- test: an insert needs a key [fails]
INSERT INTO readings (n) VALUES (1);
