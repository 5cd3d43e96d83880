-- Schema changes and utility statements give Postgres's own tags and errors, and routing follows them at once.

-- test: a table is usable in the transaction that made it, and gone after a rollback [schema, fails]
BEGIN;
CREATE TYPE size AS ENUM ('small', 'large');
CREATE TABLE parcels (size size, shard_key varchar, sizes size[]);
INSERT INTO parcels VALUES ('large', 'k1', '{small}');
INSERT INTO parcels VALUES ('small', 'k2', '{large,small}');
SAVEPOINT before;
ALTER TABLE parcels DROP COLUMN size;
INSERT INTO parcels VALUES ('k3');
ROLLBACK TO before;
INSERT INTO parcels VALUES ('small', 'k4');
SELECT * FROM parcels ORDER BY size, shard_key;
ROLLBACK;
SELECT * FROM parcels;

-- test: errors are Postgres's own [fails]
CREATE TABEL oops (n int);
CREATE DATABASE;
CREATE TABLE tickets (n int);
ALTER TABLE missing ADD COLUMN n int;
DROP TABLE IF EXISTS missing;
TRUNCATE missing;
VACUUM missing;
CREATE INDEX CONCURRENTLY ON missing (n);
DROP INDEX CONCURRENTLY missing;
CALL missing();
DO $$ BEGIN RAISE division_by_zero; END $$;
LOCK tickets;

-- test: some statements cannot run in a transaction [fails]
BEGIN;
VACUUM tickets;
ROLLBACK;
BEGIN;
CREATE INDEX CONCURRENTLY ON tickets (due);
ROLLBACK;
BEGIN READ ONLY;
CREATE TABLE visits (n int);
ROLLBACK;

-- test: maintenance
ANALYZE tickets (state), notices;
VACUUM (ANALYZE, SKIP_LOCKED) comments;
REINDEX TABLE CONCURRENTLY shops;
CLUSTER orders USING orders_pkey;
BEGIN;
LOCK TABLE tickets, regions IN SHARE MODE;
ANALYZE regions;
COMMIT;

-- test: truncate [writes]
TRUNCATE TABLE ONLY comments, regions, notices RESTART IDENTITY;

-- test: tables made from queries [schema]
CREATE TABLE by_state AS SELECT state, count(*) AS n FROM tickets GROUP BY state;
CREATE TABLE IF NOT EXISTS by_state AS SELECT 1;
CREATE UNLOGGED TABLE by_parent (shard_key, id) AS SELECT parent_key, id FROM tickets WHERE parent_key IS NOT NULL;
CREATE TABLE no_rows AS TABLE comments WITH NO DATA;
WITH recent AS (SELECT * FROM comments WHERE n > $1) SELECT shard_key, n INTO recent_comments FROM recent;
-- with: 1
SELECT * FROM by_state;

-- test: a materialized view of rows that the home shard has [schema]
CREATE MATERIALIZED VIEW ratio AS SELECT 100 / count(*) AS n FROM notices, regions;
CREATE UNIQUE INDEX ON ratio (n);
INSERT INTO notices VALUES (999);
REFRESH MATERIALIZED VIEW CONCURRENTLY ratio;
SELECT * FROM ratio;

-- test: temporary objects [schema]
CREATE TEMP TABLE scratch (shard_key varchar, n serial PRIMARY KEY);
CREATE INDEX scratch_key ON scratch (shard_key);
ALTER TABLE scratch ADD COLUMN note text;
COMMENT ON COLUMN scratch.note IS 'anything';
INSERT INTO scratch (shard_key) VALUES ('k1'), ('k2'), ('k3');
CREATE VIEW scratch_view AS SELECT * FROM scratch;
ANALYZE scratch;
SELECT * FROM scratch_view;
DROP INDEX scratch_key;
TRUNCATE scratch;
DROP TABLE scratch CASCADE;
CREATE TEMP TABLE notices AS SELECT state, count(*) FROM tickets GROUP BY state;
SELECT * FROM notices;
DROP TABLE notices;
SELECT * FROM notices;

-- test: a procedure returns its outputs [schema]
CREATE PROCEDURE add_notice(body text, INOUT id int) LANGUAGE plpgsql AS $$
BEGIN id := id + 1000; INSERT INTO notices VALUES (id, NULL, body); END $$;
CALL add_notice($1, 5);
-- with: hello

-- test: setval returns what it set [schema]
CREATE SEQUENCE numbers;
SELECT setval('numbers', $1) AS last;
-- with: 41
SELECT last_value, is_called FROM numbers;
SELECT setval('numbers', NULL);
SELECT setval('numbers', (SELECT max(id) FROM tickets));

-- test: an enum grows, and orders on every shard [schema]
ALTER TYPE mood ADD VALUE 'asleep' BEFORE 'calm';
UPDATE tickets SET mood = 'asleep' WHERE id % 5 = 0;
SELECT mood, count(*) FROM tickets GROUP BY mood ORDER BY mood;

-- test: a schema change leaves the client's settings alone [schema]
BEGIN;
CREATE SCHEMA "Other one";
SET LOCAL search_path = "Other one";
SET LOCAL DateStyle = 'German';
CREATE TABLE "Mixed ""Case" (shard_key varchar, day date DEFAULT '02.01.2020');
INSERT INTO "Mixed ""Case" VALUES ('k1');
SELECT *, current_setting('search_path') FROM "Mixed ""Case";
COMMIT;

-- test: a key changes its length as ORMs write it [schema]
ALTER TABLE tickets ALTER COLUMN "shard_key" TYPE varchar(255) USING "shard_key"::varchar(255);
ALTER TABLE tickets ALTER shard_key TYPE character varying(300) USING CAST(shard_key AS character varying);
ALTER TABLE tickets ALTER shard_key TYPE varchar(100);
ALTER TABLE shops ALTER id SET DATA TYPE bigint USING (id::bigint);

-- test: a shorter key column does not drop the spaces of stored keys [refused, schema]
CREATE TABLE padded (shard_key varchar);
INSERT INTO padded VALUES ('k1   ');
ALTER TABLE padded ALTER shard_key TYPE varchar(3);

-- test: every copy of a reference table gets the same values in a new column [schema]
ALTER TABLE regions ADD made timestamptz NOT NULL DEFAULT now(), ADD token uuid UNIQUE DEFAULT gen_random_uuid(), ADD n serial;
INSERT INTO regions VALUES (99, 'new') RETURNING n;
SELECT count(DISTINCT made), count(DISTINCT token), count(DISTINCT n) FROM shops, regions;
ALTER TABLE regions DROP made, DROP token, DROP n;

-- test: owners, comments and grants reach what they name [schema]
SELECT lo_from_bytea(424242, 'text');
ALTER LARGE OBJECT 424242 OWNER TO CURRENT_USER;
COMMENT ON LARGE OBJECT 424242 IS 'at home';
GRANT SELECT ON LARGE OBJECT 424242 TO PUBLIC;
CREATE TABLE pets (owner varchar);
ALTER TABLE pets OWNER TO CURRENT_USER;
ALTER TABLE pets RENAME owner TO shard_key;
INSERT INTO pets VALUES ('k1'), ('k2'), ('k3'), ('k4');

-- test: other shards cannot copy a temporary table's columns [refused, schema]
CREATE TEMP TABLE draft (n int);
CREATE TABLE fair (LIKE draft);

-- test: INTO makes its table on every shard, wherever Postgres takes it [schema]
(SELECT shard_key, id INTO first_copy FROM tickets WHERE id < 20);
WITH few AS (TABLE first_copy) SELECT shard_key, id AS insert INTO UNLOGGED U&"second\005fcopy" FROM few UNION SELECT 'k1', 0;
SELECT * FROM second_copy;

-- test: INTO elsewhere gets Postgres's error [fails]
DECLARE c CURSOR FOR SELECT id INTO nowhere FROM tickets;
SELECT * FROM (SELECT 1 INTO nowhere) s;
SELECT 1 UNION SELECT 2 INTO nowhere;

-- test: a keyword that names a table is not read as an option [schema]
CREATE TABLE index (shard_key varchar, n int);
CREATE TABLE cascade (n int);
INSERT INTO index SELECT shard_key, id FROM tickets;
TRUNCATE index CASCADE;
SELECT count(*) FROM index;

-- test: a view is temporary only if it reads a temporary table [schema]
CREATE TEMP TABLE few (n int);
CREATE VIEW shadowed AS WITH few AS (SELECT shard_key FROM tickets) TABLE few;
SELECT count(*) FROM shadowed;

-- test: making a table from a query needs no INSERT privilege [schema, fails]
GRANT CREATE ON SCHEMA public TO pg_monitor;
GRANT SELECT ON tickets TO pg_monitor;
ALTER DEFAULT PRIVILEGES FOR ROLE pg_monitor REVOKE INSERT ON TABLES FROM pg_monitor;
SET ROLE pg_monitor;
CREATE TABLE sealed AS SELECT shard_key, id FROM tickets;
INSERT INTO sealed VALUES ('k1', 0);

-- test: rare forms of schema changes reach every shard [schema]
ALTER TABLE tickets ADD COLUMN packed text COMPRESSION pglz;
CREATE TABLE rare (shard_key varchar, exclude int);
INSERT INTO rare SELECT shard_key, length(packed) FROM tickets;
DO LANGUAGE 'plpgsql' $$ BEGIN ALTER TABLE rare ADD n int; END $$;
SELECT * INTO temp FROM rare;
SELECT count(n) FROM temp;

-- test: a conversion behind a rare form is not missed [refused, schema]
ALTER TABLE shops ADD COLUMN packed text COMPRESSION pglz, ALTER id TYPE bigint USING id + 100;

-- test: the lists of tables have the user's own only
SELECT DISTINCT schemaname FROM pg_tables WHERE schemaname !~ '^(pg_|information)' ORDER BY 1;
SELECT count(DISTINCT t.table_schema) FROM information_schema.tables t WHERE table_schema LIKE 's%wire';

-- test: the router's tables cannot be emptied [refused]
TRUNCATE shardwire.identity;

-- test: a user's operator on arrays does not disturb the router's reading of the catalog [simple]
BEGIN;
CREATE DOMAIN numbers AS int[];
CREATE FUNCTION are_same(numbers, numbers) RETURNS boolean LANGUAGE sql AS 'SELECT array_eq($1, $2)';
CREATE OPERATOR = (function = are_same, leftarg = numbers, rightarg = numbers);
CREATE TABLE later (shard_key varchar);
ROLLBACK;
