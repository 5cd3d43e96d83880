CREATE EXTENSION citext;
CREATE SCHEMA "Odd Schema";
CREATE TYPE mood AS ENUM ('calm', 'wild');
CREATE TYPE pair AS (a int, b mood);
CREATE DOMAIN positive AS int NOT NULL CHECK (VALUE > 0);
CREATE TABLE plans (plan int PRIMARY KEY, label text);
CREATE TABLE settings (id serial PRIMARY KEY, value text);
CREATE TABLE parents (
    shard_key varchar, id bigint GENERATED ALWAYS AS IDENTITY, plan int REFERENCES plans, big text, visits int DEFAULT 0,
    PRIMARY KEY (shard_key, id)
);
CREATE TABLE "Odd Schema"."child ""rows""" (
    n positive, parent bigint, shard_key varchar, name citext, pairs pair[], twice int GENERATED ALWAYS AS (n * 2) STORED,
    big text, PRIMARY KEY (shard_key, name), FOREIGN KEY (shard_key, parent) REFERENCES parents ON DELETE CASCADE
);
CREATE INDEX by_n ON "Odd Schema"."child ""rows""" (n) WHERE n > 1;
CREATE TABLE keyless (shard_key varchar NOT NULL, doc json, amount numeric, flag bool, spot point, at timestamptz, raw bytea);
CREATE TABLE events (shard_key varchar NOT NULL, day int, UNIQUE (shard_key, day)) PARTITION BY RANGE (day);
CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (50);
CREATE TABLE late PARTITION OF events DEFAULT;
CREATE TABLE scratch (shard_key varchar PRIMARY KEY);
CREATE FUNCTION count_visit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.visits := NEW.visits + 1; RETURN NEW; END $$;
CREATE TRIGGER visited BEFORE INSERT OR UPDATE ON parents FOR EACH ROW EXECUTE FUNCTION count_visit();
CREATE VIEW labels AS SELECT label FROM plans;

INSERT INTO plans VALUES (1, 'free'), (2, 'paid');
INSERT INTO settings (value) VALUES ('one'), ('two');
CREATE MATERIALIZED VIEW setting_count AS SELECT count(*) FROM settings;
INSERT INTO parents (shard_key, plan, big)
SELECT E'k\t\\\n''é' || n, 1, (SELECT string_agg(md5(n || ':' || i), '') FROM generate_series(1, 400) i) FROM generate_series(1, 40) n;
INSERT INTO "Odd Schema"."child ""rows""" (n, parent, shard_key, name, pairs, big)
SELECT id, id, shard_key, 'Name', ARRAY[(1, 'wild')::pair, NULL], big FROM parents;
INSERT INTO keyless
SELECT 'k' || n % 10, '{"a":  1}', CASE WHEN n > 30 THEN 1.0 ELSE 1.00 END, n > 5, point(0.1, 2), NULL, '\x00ff' FROM generate_series(1, 40) n;
INSERT INTO events SELECT 'k' || n, n * 2 FROM generate_series(1, 40) n;
INSERT INTO scratch SELECT 'k' || n FROM generate_series(1, 40) n;
-- Rows from before a constraint.
CREATE DOMAIN short AS text;
CREATE TABLE legacy (shard_key varchar, n int, word short);
INSERT INTO legacy VALUES ('k1', -1, 'far too long'), ('k2', 1, 'ok');
ALTER TABLE legacy ADD CHECK (n > 0) NOT VALID;
ALTER DOMAIN short ADD CHECK (length(VALUE) < 5) NOT VALID;
