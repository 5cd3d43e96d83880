-- Unique indexes and foreign keys that compare rows of different shards. Each case makes its own tables.

-- test: a primary key without the shard key, with foreign keys to it [schema, fails]
CREATE TABLE people (id int PRIMARY KEY, name text);
CREATE TABLE boards (id bigint PRIMARY KEY, shop_id bigint NOT NULL REFERENCES shops, slug text UNIQUE, n int DEFAULT 0);
CREATE TABLE cards (
    id int PRIMARY KEY, shard_key varchar NOT NULL, board bigint REFERENCES boards ON DELETE CASCADE ON UPDATE CASCADE,
    parent int REFERENCES cards ON DELETE CASCADE, owner int DEFAULT 1 REFERENCES people ON DELETE SET DEFAULT);
INSERT INTO people VALUES (1, 'a'), (2, 'b');
INSERT INTO boards SELECT n, n, 's' || n FROM generate_series(1, 6) n;
INSERT INTO cards SELECT n, 'k' || n, n % 6 + 1, nullif(n - 1, 0), 2 FROM generate_series(1, 12) n;
INSERT INTO boards VALUES ($1, $2, $3) RETURNING id, slug;
-- with: 7 | 2 | s7
INSERT INTO boards VALUES ($1, $2, $3) RETURNING id;
-- with: 1 | 2 | other
INSERT INTO boards VALUES (8, 1, 's2');
INSERT INTO boards VALUES (8, 1, 's3');
INSERT INTO cards VALUES (20, 'k1', 99);
UPDATE boards SET n = n + 1 WHERE shop_id = 2;
UPDATE boards SET id = id + 100 WHERE id > 3;
DELETE FROM people WHERE id = 2;
DELETE FROM people WHERE id = 1;
DELETE FROM boards WHERE id = 105 AND shop_id = 5 RETURNING slug;
SELECT * FROM cards;
BEGIN;
SAVEPOINT before;
INSERT INTO boards VALUES (9, 3, 'undone');
ROLLBACK TO before;
INSERT INTO boards VALUES (9, 4, 'undone');
SAVEPOINT again;
INSERT INTO boards VALUES (10, 5, 'undone');
ROLLBACK TO again;
COMMIT;
WITH gone AS (DELETE FROM boards WHERE id = 9 RETURNING *) INSERT INTO boards SELECT id, 1, slug FROM gone;
MERGE INTO boards b USING (VALUES (1, 11, 's1'), (2, 12, 'new')) v (shop, id, slug) ON b.shop_id = v.shop AND b.id = v.id
WHEN NOT MATCHED THEN INSERT VALUES (v.id, v.shop, v.slug);
TRUNCATE people CASCADE;
INSERT INTO cards VALUES (1, 'k9', 1, NULL, NULL);
SELECT * FROM boards;

-- test: equality is that of the index [schema, fails, simple]
CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
CREATE TABLE odd (shop_id bigint NOT NULL, name text COLLATE any_case UNIQUE, feeling mood, at timestamptz, level float8,
    UNIQUE NULLS NOT DISTINCT (feeling, at));
CREATE UNIQUE INDEX ON odd ((level * 2)) WHERE name LIKE 'a%' COLLATE "C";
SET DateStyle = 'SQL, DMY';
SET extra_float_digits = -5;
INSERT INTO odd VALUES (1, 'ann', 'calm', '2020-01-02 03:04+00', 0.1234567890123), (2, 'bob', NULL, NULL, 0.1234567890123);
INSERT INTO odd SELECT n, 'ANN', 'busy' FROM generate_series(2, 2) n;
INSERT INTO odd VALUES (3, 'ANN', 'busy');
INSERT INTO odd VALUES (4, 'Ann', 'busy');
INSERT INTO odd VALUES (1, 'cy');
INSERT INTO odd VALUES (3, 'cy');
SET TimeZone = 'Asia/Tokyo';
INSERT INTO odd VALUES (2, 'cy', 'calm', '2020-01-02 04:04+01');
INSERT INTO odd VALUES (3, 'cy', 'calm', '2020-01-02 04:04+01');
INSERT INTO odd VALUES (2, 'al', 'busy', NULL, 0.1234567890123);
INSERT INTO odd VALUES (3, 'al', 'busy', NULL, 0.1234567890124);
DELETE FROM odd WHERE name = 'ANN';
INSERT INTO odd VALUES (4, 'aNN', 'calm', '2020-01-02 03:04+00', 0.1234567890123);
RESET ALL;

-- test: deferred keys are checked when their time comes [schema, fails]
CREATE TABLE seats (shop_id bigint NOT NULL, id int PRIMARY KEY, rank int CONSTRAINT one_rank UNIQUE DEFERRABLE,
    next int CONSTRAINT has_next REFERENCES seats DEFERRABLE INITIALLY DEFERRED);
INSERT INTO seats SELECT n, n, n, n % 6 + 1 FROM generate_series(1, 6) n;
UPDATE seats SET rank = 7 - rank;
INSERT INTO seats VALUES (1, 7, 7, 8);
BEGIN;
INSERT INTO seats VALUES (1, 7, 7, 8);
INSERT INTO seats VALUES (2, 8, 8, 9);
DELETE FROM seats WHERE id = 8;
DELETE FROM seats WHERE id = 1;
INSERT INTO seats VALUES (3, 8, 8), (4, 1, 6);
SET CONSTRAINTS one_rank DEFERRED;
UPDATE seats SET rank = 1 WHERE id = 5;
UPDATE seats SET rank = 2 WHERE id = 6;
SET CONSTRAINTS ALL IMMEDIATE;
SAVEPOINT immediate;
INSERT INTO seats VALUES (1, 9, 9, 10);
ROLLBACK TO immediate;
COMMIT;
BEGIN;
DELETE FROM seats WHERE id = 3;
SET CONSTRAINTS has_next IMMEDIATE;
ROLLBACK;
BEGIN ISOLATION LEVEL REPEATABLE READ;
DELETE FROM seats WHERE id = 7;
DELETE FROM seats WHERE id = 8;
COMMIT;

-- test: an upsert finds the row on its own shard [schema, fails]
CREATE TABLE handles (handle text PRIMARY KEY, shop_id bigint NOT NULL, code int UNIQUE, uses int NOT NULL DEFAULT 1);
INSERT INTO handles SELECT 'h' || n, n, n FROM generate_series(1, 6) n;
INSERT INTO handles VALUES ($1, $2, 50) ON CONFLICT (handle) DO UPDATE SET uses = handles.uses + $3 RETURNING *;
-- with: h1 | 2 | 10
INSERT INTO handles AS h SELECT 'h' || n, 3, 60 + n FROM generate_series(8, 1, -1) n
ON CONFLICT ON CONSTRAINT handles_pkey DO UPDATE SET code = excluded.code + h.shop_id * 100 RETURNING *;
INSERT INTO handles SELECT 'h' || n, n + 1, n FROM generate_series(5, 12) n ON CONFLICT DO NOTHING RETURNING handle;
INSERT INTO handles SELECT 'x' || n, n, 8 + n FROM generate_series(1, 4) n ON CONFLICT (handle) DO NOTHING;
INSERT INTO handles SELECT 'twin', n FROM generate_series(1, 6) n ON CONFLICT (handle) DO UPDATE SET uses = 0;
INSERT INTO handles SELECT 'h1', n FROM generate_series(1, 6) n ON CONFLICT (handle) DO UPDATE SET uses = 0;
BEGIN;
INSERT INTO handles SELECT 'h' || n, 1 FROM generate_series(1, 6) n ON CONFLICT (handle) DO UPDATE SET uses = 0 WHERE handles.shop_id > 3;
COMMIT;

-- test: upserts as applications write them [fails]
BEGIN;
CREATE TABLE handles (handle text PRIMARY KEY, shop_id bigint NOT NULL, code int, note text, UNIQUE (shop_id, code));
INSERT INTO handles SELECT 'twin', n FROM generate_series(6, 1, -1) n ON CONFLICT (handle) DO NOTHING RETURNING *;
INSERT INTO handles VALUES ('a', 1), ('b', 2), ('a', 2), ('b', 3), ('a', 3), ('twin', 1), ('b', 1) ON CONFLICT DO NOTHING RETURNING *;
INSERT INTO handles SELECT 'h' || n, n, n FROM generate_series(1, 6) n;
INSERT INTO handles SELECT 'h' || n, 10 - n, 20 + n FROM generate_series(9, 3, -1) n
ON CONFLICT (handle) DO UPDATE SET note = excluded.code RETURNING *;
INSERT INTO handles VALUES ($1, $2, 30) ON CONFLICT (handle) DO UPDATE SET shop_id = excluded.shop_id, code = excluded.code RETURNING note;
-- with: h1 | 2
INSERT INTO handles SELECT 'h' || n, n + 1, 40 FROM generate_series(2, 5) n ON CONFLICT (handle) DO UPDATE SET shop_id = excluded.shop_id;
INSERT INTO handles SELECT 'h' || n, 6, 6 FROM generate_series(1, 4) n ON CONFLICT (handle) DO UPDATE SET note = 'taken code';
WITH new AS (INSERT INTO handles VALUES ('a', 2), ('a', 3), ('c', 3) ON CONFLICT (handle) DO NOTHING RETURNING *)
SELECT * FROM new UNION ALL SELECT * FROM handles WHERE handle = 'a';
WITH saved AS (INSERT INTO handles VALUES ('a', 2) ON CONFLICT (handle) DO UPDATE SET note = 'two' RETURNING *) SELECT count(*), max(note) FROM saved;
WITH saved AS (INSERT INTO handles VALUES ('a', 3) ON CONFLICT (handle) DO UPDATE SET note = 'three' RETURNING *) SELECT * FROM saved;
CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.note := NEW.note || '!'; RETURN NEW; END $$;
CREATE TRIGGER mark BEFORE INSERT ON handles FOR EACH ROW EXECUTE FUNCTION mark();
INSERT INTO handles SELECT 'h' || n, 1, NULL, n FROM generate_series(1, 7) n ON CONFLICT (handle) DO UPDATE SET note = excluded.note;
SELECT * FROM handles;
SELECT * FROM handles WHERE shop_id = 2;
INSERT INTO handles VALUES ('new', 6, 6) ON CONFLICT (handle) DO NOTHING;
ROLLBACK;

-- test: keys follow the schema of tables that have rows [schema, fails, simple]
CREATE TABLE parts (shop_id bigint NOT NULL, id int, whole int, kind int);
INSERT INTO parts SELECT n, n, n / 2, n % 3 FROM generate_series(1, 9) n;
ALTER TABLE parts ADD UNIQUE (kind);
CREATE UNIQUE INDEX CONCURRENTLY by_whole ON parts (whole) WHERE id > 7;
DROP INDEX IF EXISTS by_whole;
ALTER TABLE parts ADD PRIMARY KEY (id);
ALTER TABLE parts ADD CONSTRAINT in_whole FOREIGN KEY (whole) REFERENCES parts;
ALTER TABLE parts ADD CONSTRAINT in_whole FOREIGN KEY (whole) REFERENCES parts NOT VALID;
ALTER TABLE parts VALIDATE CONSTRAINT in_whole;
UPDATE parts SET whole = NULL WHERE id = 1;
ALTER TABLE parts VALIDATE CONSTRAINT in_whole;
ALTER TABLE parts DROP CONSTRAINT in_whole;
ALTER TABLE parts ADD CONSTRAINT in_whole FOREIGN KEY (whole) REFERENCES parts MATCH FULL ON DELETE SET NULL;
ALTER TABLE parts ALTER id TYPE bigint USING id + 1;
ALTER TABLE parts ALTER id TYPE bigint USING id + 10, ALTER whole TYPE bigint USING whole + 10;
ALTER TABLE parts RENAME id TO number;
ALTER TABLE parts RENAME TO pieces;
ALTER TABLE pieces DISABLE TRIGGER USER;
INSERT INTO pieces VALUES (2, 11), (3, 1);
INSERT INTO pieces VALUES (3, 1);
DELETE FROM pieces WHERE number = 12;
SELECT conname, convalidated, pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = 'pieces'::regclass AND contype <> 'n';
SELECT count(*) FROM pg_trigger WHERE tgrelid = 'pieces'::regclass AND (NOT tgisinternal OR tgenabled = 'D');
SELECT count(*) FROM information_schema.triggers WHERE event_object_table = 'pieces';
ALTER TABLE pieces DROP number CASCADE;
INSERT INTO pieces VALUES (4, 99);

-- test: a trigger's rows keep the keys true [schema, fails, simple]
CREATE TABLE receipts (shop_id bigint NOT NULL, number int UNIQUE);
CREATE FUNCTION give_receipt() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN INSERT INTO receipts VALUES (NEW.shop_id, NEW.id); RETURN NULL; END $$;
CREATE TRIGGER give_receipt AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION give_receipt();
INSERT INTO orders VALUES (1, 9000);
INSERT INTO orders VALUES (2, 9000);
INSERT INTO orders VALUES (3, 9000);
COPY orders (shop_id, id) FROM STDIN CSV;
2,9001
3,9001
4,9001
\.

-- test: a new key moves the row, with its claims and its children [schema, fails]
CREATE TABLE folders (shop_id bigint, id int UNIQUE, name text, size int GENERATED ALWAYS AS (length(name)) STORED,
    PRIMARY KEY (shop_id, id));
CREATE TABLE files (shop_id bigint, folder int, FOREIGN KEY (shop_id, folder) REFERENCES folders ON UPDATE CASCADE);
CREATE TABLE stars (folder int REFERENCES folders (id) ON DELETE CASCADE);
INSERT INTO folders SELECT n, n, 'a "quoted", \ name' FROM generate_series(1, 6) n;
INSERT INTO files SELECT n, n FROM generate_series(1, 6) n;
INSERT INTO stars SELECT generate_series(1, 6);
UPDATE folders SET shop_id = 7 - shop_id RETURNING *;
UPDATE folders SET shop_id = $1 WHERE id = $2;
-- with: 2 | 3
INSERT INTO folders VALUES (9, 3);
DELETE FROM files WHERE folder = 3;
DELETE FROM folders WHERE id = 3;
INSERT INTO folders VALUES (9, 3);

-- test: and fires no insert or delete trigger [simple]
BEGIN;
CREATE TABLE folders (shop_id bigint, id int PRIMARY KEY, parent int REFERENCES folders ON DELETE CASCADE, edits int DEFAULT 0,
    UNIQUE (shop_id, id));
CREATE TABLE files (shop_id bigint, folder int, FOREIGN KEY (shop_id, folder) REFERENCES folders (shop_id, id) ON UPDATE CASCADE);
INSERT INTO folders SELECT n, n, nullif(n - 1, 0) FROM generate_series(1, 6) n;
INSERT INTO files SELECT n, n FROM generate_series(1, 6) n;
CREATE FUNCTION forbid() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''fired''; END';
CREATE FUNCTION count_edit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.edits := OLD.edits + 1; RETURN NEW; END';
CREATE TRIGGER forbid BEFORE INSERT OR DELETE ON folders FOR EACH ROW EXECUTE FUNCTION forbid();
CREATE TRIGGER forbid AFTER INSERT OR DELETE ON files EXECUTE FUNCTION forbid();
CREATE TRIGGER count_edit BEFORE UPDATE ON folders FOR EACH ROW EXECUTE FUNCTION count_edit();
UPDATE folders SET shop_id = 7 - shop_id;
UPDATE folders SET shop_id = 2 WHERE id = 3 RETURNING *;
SELECT *, current_setting('session_replication_role') FROM folders;
SELECT * FROM files WHERE shop_id = 2;
ROLLBACK;

-- test: unless it is enabled always [refused, simple]
BEGIN;
CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
CREATE TABLE folders (shop_id bigint);
INSERT INTO folders SELECT generate_series(1, 6);
CREATE TRIGGER nothing AFTER INSERT ON folders FOR EACH ROW EXECUTE FUNCTION nothing();
ALTER TABLE folders ENABLE ALWAYS TRIGGER nothing;
UPDATE folders SET shop_id = shop_id + 100;

-- test: NULL keys are stored, and found [schema, simple]
CREATE TABLE loose (shop_id bigint, n int);
INSERT INTO loose VALUES (1, 1), (NULL, 2);
INSERT INTO loose (n) VALUES (3);
INSERT INTO loose SELECT nullif(n, 5), n FROM generate_series(4, 9) n;
COPY loose FROM STDIN;
\N	10
\.
SELECT shop_id, count(*) FROM loose GROUP BY 1;
SELECT id, id IN (SELECT shop_id FROM loose) FROM shops;
SELECT id FROM shops WHERE id NOT IN (SELECT shop_id FROM loose);
SELECT n, shop_id IN (SELECT id FROM shops WHERE id = 1) FROM loose;
SELECT n FROM loose WHERE shop_id IS NOT DISTINCT FROM NULL;
SELECT shop_id FROM loose INTERSECT SELECT region FROM shops;
UPDATE loose SET shop_id = nullif(n, 4) WHERE n < 6;

-- test: a partitioned table's key that stays within each shard is checked against its rows [simple, fails]
BEGIN;
CREATE TABLE parted (shard_key varchar, ticket int) PARTITION BY RANGE (ticket);
CREATE TABLE parted_rest PARTITION OF parted DEFAULT;
INSERT INTO parted VALUES ('k1', -5);
ALTER TABLE parted ADD FOREIGN KEY (shard_key, ticket) REFERENCES tickets;
ROLLBACK;
