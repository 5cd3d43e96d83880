-- Every statement must have the same outcome through the router as on one Postgres. One ends at a line that ends in `;`.
CREATE TABLE users (id int PRIMARY KEY, region int, UNIQUE (region, id));
CREATE TABLE boards (shard_key text NOT NULL, id int PRIMARY KEY, owner int REFERENCES users ON DELETE SET NULL);
CREATE TABLE cards (shard_key text NOT NULL, id int, board int, "Owner" int, region int,
    CONSTRAINT on_board FOREIGN KEY (board) REFERENCES boards ON UPDATE CASCADE DEFERRABLE INITIALLY DEFERRED,
    FOREIGN KEY ("Owner", region) REFERENCES users (id, region) MATCH SIMPLE ON DELETE SET NULL ("Owner"));
COMMENT ON CONSTRAINT on_board ON cards IS 'its place';
INSERT INTO users SELECT n, 1 FROM generate_series(1, 4) n;
INSERT INTO boards SELECT 'b' || n, n, n % 4 + 1 FROM generate_series(1, 9) n;
INSERT INTO cards SELECT 'c' || n, n, n, n % 4 + 1, 1 FROM generate_series(1, 9) n;
INSERT INTO cards VALUES ('c1', 10, 99);
INSERT INTO boards VALUES ('b1', 10, 99);
DELETE FROM users WHERE id = 4;
UPDATE boards SET id = id + 10 WHERE id > 6;
DELETE FROM boards WHERE id = 1;
BEGIN; DELETE FROM boards WHERE id = 1; SET CONSTRAINTS on_board IMMEDIATE;
ROLLBACK;
SELECT * FROM cards;

-- What tools read.
SELECT constraint_name, constraint_type, is_deferrable FROM information_schema.table_constraints
WHERE table_name = 'cards' AND constraint_type <> 'CHECK';
SELECT constraint_name, unique_constraint_name, update_rule, delete_rule FROM information_schema.referential_constraints;
SELECT constraint_name, column_name, ordinal_position, position_in_unique_constraint
FROM information_schema.key_column_usage WHERE table_name = 'cards';
SELECT u.table_name, column_name FROM information_schema.constraint_column_usage AS u WHERE constraint_name ~ '^(cards|on)_';
WITH listed AS (SELECT c.tableoid::regclass AS catalog, c.* FROM pg_catalog.pg_constraint c WHERE contype = 'f')
SELECT catalog, conname, conkey, confkey, confdelsetcols, conindid::regclass, conpfeqop, conislocal FROM listed;
SELECT count(*) FROM information_schema.triggers WHERE trigger_schema = 'public';

-- Postgres's own rules about what a key depends on.
DROP TABLE boards;
ALTER TABLE boards DROP CONSTRAINT boards_pkey;
ALTER TABLE boards DROP id;
TRUNCATE boards;
TRUNCATE users, boards;
BEGIN; TRUNCATE cards, boards; SELECT count(*) FROM cards;
ROLLBACK;
BEGIN; TRUNCATE users CASCADE; SELECT count(*) FROM cards;
ROLLBACK;
BEGIN; DROP TABLE boards CASCADE; INSERT INTO cards VALUES ('c1', 10, 99);
ROLLBACK;
BEGIN; DROP TABLE boards, cards; DELETE FROM users;
ROLLBACK;
BEGIN; ALTER TABLE cards DROP COLUMN board; DELETE FROM boards;
ROLLBACK;
ALTER TABLE cards ADD CONSTRAINT on_board CHECK (true);
ALTER TABLE cards RENAME CONSTRAINT on_board TO has_board;
ALTER TABLE cards ALTER CONSTRAINT has_board NOT DEFERRABLE;
ALTER TABLE boards RENAME id TO number;
ALTER TABLE boards ALTER number TYPE bigint USING number + 1;
ALTER TABLE boards ALTER number TYPE bigint;
ALTER TABLE cards ALTER board TYPE text;
INSERT INTO cards VALUES ('c1', 10, 99);
SELECT conname, pg_get_constraintdef(oid), obj_description(oid, 'pg_constraint') FROM pg_constraint WHERE contype = 'f';

-- Keys for rows that exist.
ALTER TABLE cards ADD reviewer int DEFAULT 99 REFERENCES users;
ALTER TABLE cards ADD COLUMN IF NOT EXISTS reviewer int DEFAULT 1 CONSTRAINT reviewed REFERENCES users (id)
    ON DELETE RESTRICT DEFERRABLE NOT NULL, ADD twin int DEFAULT 2 REFERENCES boards;
ALTER TABLE cards DROP CONSTRAINT reviewed, ADD CONSTRAINT reviewed FOREIGN KEY (id) REFERENCES users NOT VALID,
    ADD FOREIGN KEY (reviewer) REFERENCES users;
ALTER TABLE cards VALIDATE CONSTRAINT reviewed;
DO $$ BEGIN ALTER TABLE cards ADD CONSTRAINT wrong FOREIGN KEY (id) REFERENCES boards; END $$;
UPDATE cards SET id = id % 3 + 1;
BEGIN ISOLATION LEVEL SERIALIZABLE; ALTER TABLE cards VALIDATE CONSTRAINT reviewed;
ALTER TABLE cards ADD FOREIGN KEY (region) REFERENCES users; CREATE UNIQUE INDEX ON cards (board); COMMIT;
DO $$ BEGIN ALTER TABLE cards ADD CONSTRAINT late FOREIGN KEY (id) REFERENCES boards; -- as migration tools write it
    EXCEPTION WHEN duplicate_object THEN NULL; END $$;
DO $$ BEGIN IF NOT EXISTS (SELECT FROM information_schema.table_constraints WHERE constraint_name = 'late') THEN
    ALTER TABLE cards ADD CONSTRAINT late FOREIGN KEY (id) REFERENCES boards; END IF; END $$;
DELETE FROM users WHERE id = 1;
SELECT conname, pg_get_constraintdef(oid) FROM pg_constraint WHERE contype = 'f';

-- A new serial column, and a key of a table to itself.
CREATE TABLE tree (shard_key text NOT NULL, up int);
INSERT INTO tree SELECT 't' || n FROM generate_series(1, 9) n;
ALTER TABLE tree ADD id serial PRIMARY KEY, ADD FOREIGN KEY (up) REFERENCES tree;
UPDATE tree SET up = (SELECT min(id) FROM tree);
DELETE FROM tree WHERE id = up;
TRUNCATE tree;

-- Keys of a partition, and keys to a partitioned table.
CREATE TABLE payments (shard_key text NOT NULL, id int PRIMARY KEY, payer int) PARTITION BY RANGE (id);
CREATE TABLE early PARTITION OF payments FOR VALUES FROM (0) TO (10);
INSERT INTO payments SELECT 'p' || n, n, 2 FROM generate_series(1, 6) n;
ALTER TABLE ONLY early ADD FOREIGN KEY (payer) REFERENCES users;
INSERT INTO payments VALUES ('p1', 7, 99);
CREATE TABLE refunds (shard_key text NOT NULL, payment int REFERENCES payments ON UPDATE CASCADE ON DELETE CASCADE);
CREATE TABLE later PARTITION OF payments FOR VALUES FROM (10) TO (20);
INSERT INTO refunds SELECT 'r' || n, n FROM generate_series(1, 6) n;
INSERT INTO refunds VALUES ('r1', 15);
UPDATE payments SET id = id + 10 WHERE id < 4;
UPDATE payments SET id = 9 WHERE id = 4;
DELETE FROM later WHERE id = 11;
DELETE FROM payments WHERE id = 9;
SELECT * FROM refunds;
TRUNCATE later;
DROP TABLE later;
ALTER TABLE payments DETACH PARTITION later;
DELETE FROM refunds WHERE payment > 10;
ALTER TABLE payments DETACH PARTITION later;
INSERT INTO refunds VALUES ('r1', 12);
DELETE FROM later;
TRUNCATE later;
SELECT * FROM refunds;

-- A key of a partitioned table itself.
CREATE TABLE visits (shard_key text NOT NULL, day int, board int) PARTITION BY LIST (day);
CREATE TABLE monday PARTITION OF visits FOR VALUES IN (1);
INSERT INTO visits SELECT 'v' || n, 1, n FROM generate_series(4, 7) n;
ALTER TABLE visits ADD CONSTRAINT visited FOREIGN KEY (board) REFERENCES boards ON DELETE CASCADE;
DELETE FROM visits WHERE board = 7;
ALTER TABLE visits ADD CONSTRAINT visited FOREIGN KEY (board) REFERENCES boards ON DELETE CASCADE;
CREATE TABLE tuesday PARTITION OF visits FOR VALUES IN (2);
INSERT INTO tuesday SELECT 'v' || n, 2, 5 FROM generate_series(1, 6) n;
INSERT INTO tuesday VALUES ('v1', 2, 99);
UPDATE visits SET day = 2 WHERE board = 6;
DELETE FROM cards;
DELETE FROM boards WHERE number = 5;
SELECT * FROM visits;
ALTER TABLE visits DETACH PARTITION tuesday;
INSERT INTO tuesday VALUES ('v1', 2, 99);
SELECT conrelid::regclass, pg_get_constraintdef(oid) FROM pg_constraint WHERE conname = 'visited';
ALTER TABLE visits DROP CONSTRAINT visited;
INSERT INTO visits VALUES ('v1', 1, 99);
