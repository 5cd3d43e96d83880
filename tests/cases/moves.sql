-- Rows whose shard keys change under foreign keys from shard key to shard key.

-- test: a row moves to a parent on another shard [simple, fails]
BEGIN;
CREATE TABLE clubs (shop_id bigint PRIMARY KEY, name text UNIQUE);
CREATE TABLE teams (shop_id bigint REFERENCES clubs, name text, PRIMARY KEY (shop_id, name));
CREATE TABLE players (id int PRIMARY KEY, shop_id bigint REFERENCES clubs, team text, FOREIGN KEY (shop_id, team) REFERENCES teams);
CREATE TABLE goals (shop_id bigint REFERENCES clubs ON UPDATE CASCADE, player int REFERENCES players);
INSERT INTO clubs SELECT n, 'club ' || n FROM generate_series(1, 6) n;
INSERT INTO teams SELECT n, 'first (a)' FROM generate_series(1, 5) n;
INSERT INTO players SELECT n, n, 'first (a)' FROM generate_series(1, 5) n;
INSERT INTO goals SELECT n, n FROM generate_series(1, 5) n;
UPDATE goals SET shop_id = 7 - shop_id RETURNING *;
UPDATE players SET shop_id = 2 WHERE id = 1;
UPDATE players SET shop_id = 3 WHERE shop_id = 2;
UPDATE players SET shop_id = 4 RETURNING *;
SAVEPOINT s;
UPDATE players SET shop_id = 6 WHERE id = 1;
ROLLBACK TO s;
UPDATE goals SET shop_id = 99 WHERE player = 1;
ROLLBACK TO s;
UPDATE clubs SET shop_id = 77 WHERE shop_id = 1;
ROLLBACK TO s;
SELECT * FROM clubs;
SELECT * FROM teams;
SELECT * FROM players WHERE shop_id = 4;
INSERT INTO clubs VALUES (8, 'club 4');
ROLLBACK;

-- test: an action that changes the shard key moves the row [simple]
BEGIN;
CREATE TABLE clubs (shop_id bigint PRIMARY KEY);
CREATE TABLE leagues (id bigint PRIMARY KEY);
CREATE TABLE fans (id int PRIMARY KEY, shop_id bigint REFERENCES clubs ON DELETE SET NULL ON UPDATE CASCADE);
CREATE TABLE games (id int PRIMARY KEY, shop_id bigint DEFAULT 1 REFERENCES leagues ON DELETE SET DEFAULT ON UPDATE CASCADE);
INSERT INTO clubs SELECT generate_series(1, 6);
INSERT INTO leagues TABLE clubs;
INSERT INTO fans SELECT n, n FROM generate_series(1, 6) n;
INSERT INTO games TABLE fans;
UPDATE clubs SET shop_id = shop_id + 10;
DELETE FROM clubs WHERE shop_id < 14;
UPDATE leagues SET id = id + 10 WHERE id > 1;
DELETE FROM leagues WHERE id > 14;
SELECT * FROM fans WHERE shop_id IS NULL;
SELECT * FROM fans WHERE shop_id = 15;
SELECT * FROM games WHERE shop_id = 1;
SELECT * FROM games WHERE shop_id = 13;
SELECT * FROM games WHERE id = 6;
ROLLBACK;

-- test: a parent cannot leave its key and its children to a row of another shard [simple, refused]
BEGIN;
CREATE TABLE clubs (shop_id bigint PRIMARY KEY);
CREATE TABLE fans (shop_id bigint REFERENCES clubs);
INSERT INTO clubs SELECT generate_series(6, 1, -1);
INSERT INTO fans SELECT generate_series(2, 6);
UPDATE clubs SET shop_id = shop_id + 1;
