-- Statements that name their rows by a unique value, and not by the shard key.

CREATE TABLE teams (id bigint PRIMARY KEY, shop_id bigint NOT NULL, slug text UNIQUE, token uuid UNIQUE, n int DEFAULT 0);
CREATE TABLE players (id int PRIMARY KEY, shop_id bigint NOT NULL, team bigint REFERENCES teams, coach int, name text);
INSERT INTO teams SELECT n, n % 6 + 1, 's' || repeat('é-', n) || n, md5(n::text)::uuid FROM generate_series(1, 18) n;
INSERT INTO players SELECT n, n % 6 + 1, nullif(n, 7), nullif(n - 6, 1), 'p' || n FROM generate_series(1, 18) n;
INSERT INTO players SELECT 20 + n, 1, n, n, 'away' FROM generate_series(1, 5) n;

-- test: one value
SELECT * FROM teams WHERE id = $1;
-- with: 1
SELECT * FROM teams WHERE id = 2 LIMIT 21;
SELECT * FROM teams WHERE id = 3 AND n > 0;
SELECT * FROM teams WHERE id = $1;
-- with: 99
SELECT * FROM teams WHERE id = $1;
-- with: NULL
SELECT * FROM players WHERE id = 99999999999;
SELECT id FROM teams WHERE slug = $1;
-- with: sé-é-2
SELECT id FROM teams WHERE slug = 'none';
SELECT id FROM teams WHERE token = 'eccbc87e-4b5c-e2fe-2830-8fd9f2a7baf3';
SELECT count(*), max(n) FROM teams WHERE id = $1;
-- with: 4
SELECT 10 / count(*) FROM teams WHERE id = 5;
SELECT EXISTS (SELECT FROM teams WHERE id = 6), (SELECT name FROM players WHERE id = 6);
SELECT v, t.id FROM (VALUES (1)) v (v) LEFT JOIN teams t ON t.id = 7;
SELECT t.id, s.id FROM teams t JOIN shops s ON s.id = t.shop_id WHERE t.id = 8;
SELECT $1::text, slug FROM teams WHERE id = $1::text::int;
-- with: 009

-- test: lists of values
SELECT id, slug FROM teams WHERE id = ANY ($1) ORDER BY id DESC;
-- with: {1,7,13,7}
SELECT id FROM teams WHERE id IN (1, 2, 3, 99) ORDER BY slug LIMIT 2;
SELECT id, generate_series(1, 3) FROM teams WHERE id IN (1, 4);
SELECT sum(id) FROM teams WHERE id IN (2, 5, 8) OR id = 9;
SELECT id FROM teams WHERE id IN (98, 99);
SELECT id FROM teams WHERE id = ANY ('{}');
SELECT id FROM teams WHERE id IN (1, 2, 3) ORDER BY id FOR UPDATE;

-- test: joins to a unique column, whose rows are on the tenant's shard or not
SELECT p.name, t.slug FROM players p JOIN teams t ON t.id = p.team WHERE p.shop_id = $1 ORDER BY p.id DESC;
-- with: 2
SELECT p.name, t.slug FROM players p JOIN teams t ON t.id = p.team WHERE p.shop_id = $1 ORDER BY p.id DESC;
-- with: 1
SELECT 100 / count(t.id) FROM players LEFT JOIN teams t ON t.id = players.team WHERE players.shop_id = 1 AND name = 'away';
SELECT p.id, (SELECT slug FROM teams WHERE id = p.team) FROM players p WHERE p.shop_id = 1;
SELECT p.id FROM players p WHERE p.shop_id = 1 AND NOT EXISTS (SELECT FROM teams WHERE id = p.team AND n = 0);
SELECT p.id, c.id, t.id FROM players p LEFT JOIN players c ON c.id = p.coach LEFT JOIN teams t ON t.id = c.team WHERE p.id = 15;
SELECT p.id, c.id, t.id FROM players p LEFT JOIN players c ON c.id = p.coach LEFT JOIN teams t ON t.id = c.team WHERE p.id = 23;
SELECT p.id, t.id FROM players p RIGHT JOIN teams t ON t.id = p.team AND p.id = 24;

-- test: writes [fails]
BEGIN;
UPDATE teams SET shop_id = $1, slug = $2, n = n + 1 WHERE id = $3;
-- with: 2 | renamed | 1
UPDATE teams SET n = n + 1 WHERE slug = 'renamed' RETURNING *;
UPDATE teams SET n = n + 1 WHERE id IN (2, 3, 4, 99);
UPDATE teams SET n = n + 1 WHERE id IN (2, 8, 99) RETURNING id, n;
UPDATE teams SET n = n + 1 WHERE id = ANY ($1) AND n = 0;
-- with: {2,8,14}
UPDATE players SET shop_id = 3 WHERE id = 21;
UPDATE players SET shop_id = 4 WHERE id = 21;
SELECT * FROM players WHERE id = 21 FOR UPDATE;
SAVEPOINT before;
DELETE FROM teams WHERE id = 2;
ROLLBACK TO before;
DELETE FROM players WHERE id IN (9, 10, 99);
DELETE FROM players WHERE id = $1;
-- with: 11
INSERT INTO players VALUES (11, 5, 12, NULL, 'back');
SELECT name FROM players WHERE id = 11;
SELECT * FROM teams;
SELECT * FROM players;
INSERT INTO players VALUES (50, 5, 99);
ROLLBACK;

-- test: under one snapshot
BEGIN ISOLATION LEVEL REPEATABLE READ;
SELECT slug FROM teams WHERE id = 3;
SELECT count(*) FROM teams WHERE id IN (4, 5);
UPDATE teams SET n = 1 WHERE id = 6 RETURNING now() = transaction_timestamp();
ROLLBACK;
SET default_transaction_isolation = serializable;
SELECT slug FROM teams WHERE id = 10;
SELECT slug FROM teams WHERE id = 11;
SELECT count(*) FROM teams WHERE id IN (12, 13, 14);
UPDATE teams SET n = 0 WHERE token = 'c81e728d-9d4c-2f63-6f06-7f89cc14862c';
RESET default_transaction_isolation;

-- test: a trigger that skips its row runs once [simple]
BEGIN;
CREATE FUNCTION keep_player() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN UPDATE players SET name = name || '!' WHERE shop_id = OLD.shop_id AND id = OLD.id; RETURN NULL; END $$;
CREATE TRIGGER keep_player BEFORE DELETE ON players FOR EACH ROW EXECUTE FUNCTION keep_player();
DELETE FROM players WHERE id = 1;
DELETE FROM players WHERE id = 2;
DELETE FROM players WHERE id = 3;
DELETE FROM players WHERE id IN (4, 5, 6);
SELECT id, name FROM players;
ROLLBACK;
