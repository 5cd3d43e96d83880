-- The router enforces a key across shards when a statement ends. Nothing may show that.

-- test: a trigger sees the cascades of its row and of its own statements [simple]
BEGIN;
CREATE TABLE lists (id int PRIMARY KEY, shop_id bigint NOT NULL);
CREATE TABLE entries (shop_id bigint NOT NULL, p int REFERENCES lists ON DELETE CASCADE);
CREATE TABLE resets (shop_id bigint NOT NULL, seen bigint);
CREATE FUNCTION reset_list() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    DELETE FROM lists WHERE shop_id = NEW.shop_id; INSERT INTO lists VALUES (1, NEW.shop_id); INSERT INTO entries VALUES (NEW.shop_id, 1); RETURN NEW; END $$;
CREATE TRIGGER reset_list AFTER INSERT ON resets FOR EACH ROW EXECUTE FUNCTION reset_list();
CREATE FUNCTION count_entries() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    UPDATE resets SET seen = (SELECT count(*) FROM entries WHERE shop_id = OLD.shop_id) WHERE shop_id = OLD.shop_id; RETURN NULL; END $$;
CREATE TRIGGER count_entries AFTER DELETE ON lists FOR EACH ROW EXECUTE FUNCTION count_entries();
INSERT INTO resets VALUES (1);
INSERT INTO resets VALUES (1);
SELECT * FROM entries;
DELETE FROM lists WHERE shop_id = 1;
SELECT * FROM resets;
ROLLBACK;

-- test: a trigger meets the conflicts of other shards [simple]
BEGIN;
CREATE TABLE words (shop_id bigint NOT NULL, word text UNIQUE, uses int DEFAULT 1);
CREATE TABLE texts (shop_id bigint NOT NULL, word text);
CREATE TABLE titles (shop_id bigint NOT NULL, word text, is_new bool DEFAULT true);
CREATE FUNCTION count_word() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO words VALUES (NEW.shop_id, NEW.word) ON CONFLICT (word) DO UPDATE SET uses = words.uses + 1; RETURN NULL; END $$;
CREATE TRIGGER count_word AFTER INSERT ON texts FOR EACH ROW EXECUTE FUNCTION count_word();
CREATE FUNCTION try_word() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO words VALUES (NEW.shop_id, NEW.word); RETURN NEW; EXCEPTION WHEN unique_violation THEN NEW.is_new := false; RETURN NEW; END $$;
CREATE TRIGGER try_word BEFORE INSERT ON titles FOR EACH ROW EXECUTE FUNCTION try_word();
INSERT INTO texts VALUES (1, 'a');
INSERT INTO texts SELECT generate_series(2, 5), 'a';
INSERT INTO titles VALUES (2, 'b'), (2, 'a'), (3, 'a'), (4, 'a') RETURNING *;
SELECT * FROM words;
ROLLBACK;

-- test: all cascades of a row run before the children of what they delete are looked for [simple]
BEGIN;
CREATE TABLE clubs (id int PRIMARY KEY);
CREATE TABLE teams (shop_id bigint, n int, club int REFERENCES clubs ON DELETE CASCADE, PRIMARY KEY (shop_id, n));
CREATE TABLE squads (shop_id bigint, n int, club int REFERENCES clubs ON DELETE CASCADE, PRIMARY KEY (shop_id, n), FOREIGN KEY (shop_id, n) REFERENCES teams);
CREATE TABLE players (shop_id bigint, n int, club int REFERENCES clubs ON DELETE CASCADE, FOREIGN KEY (shop_id, n) REFERENCES squads);
INSERT INTO clubs VALUES (1);
INSERT INTO teams SELECT n, n, 1 FROM generate_series(1, 4) n;
INSERT INTO squads TABLE teams;
INSERT INTO players TABLE teams;
DELETE FROM clubs;
SELECT count(*) FROM teams;
ROLLBACK;

-- test: rows cannot exchange their unique values, but may pass them on [simple, fails]
BEGIN;
CREATE TABLE seats (shop_id bigint, n int UNIQUE);
INSERT INTO seats SELECT n, n FROM generate_series(1, 6) n;
UPDATE seats SET n = n - 1;
SAVEPOINT s;
UPDATE seats SET n = 1 - n WHERE n < 2;
ROLLBACK TO s;
UPDATE seats SET n = 3 - n WHERE n IN (1, 2);
ROLLBACK TO s;
UPDATE seats SET n = 5 - n WHERE n IN (2, 3);
ROLLBACK;

-- test: a cascade's triggers run as they would for the client [simple]
BEGIN;
CREATE TABLE lists (id int PRIMARY KEY, shop_id bigint NOT NULL);
CREATE TABLE entries (shop_id bigint NOT NULL, p int REFERENCES lists ON DELETE CASCADE);
CREATE TABLE removals (shop_id bigint NOT NULL, is_client bool);
CREATE FUNCTION note_removal() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO removals VALUES (OLD.shop_id, current_user = 'pg_monitor'); RETURN NULL; END $$;
CREATE TRIGGER note_removal AFTER DELETE ON entries FOR EACH ROW EXECUTE FUNCTION note_removal();
INSERT INTO lists VALUES (1, 1);
INSERT INTO entries SELECT generate_series(1, 4), 1;
GRANT ALL ON lists, entries, removals TO pg_monitor;
SET LOCAL ROLE pg_monitor;
DELETE FROM lists;
SELECT * FROM removals;
ROLLBACK;
