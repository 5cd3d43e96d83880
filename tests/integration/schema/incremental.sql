CREATE TABLE @table (shard_key varchar PRIMARY KEY, x int, y int)
CREATE TABLE @table (x serial PRIMARY KEY, y int DEFAULT @function())
CREATE TABLE @table (shard_key varchar, x int GENERATED ALWAYS AS IDENTITY, y @domain, z @type DEFAULT '@label')
CREATE TABLE @table (shard_key varchar REFERENCES @table ON DELETE CASCADE, x int DEFAULT nextval('@sequence'))
CREATE TABLE @table (shard_key varchar, x int, y int) PARTITION BY RANGE (x)
CREATE TABLE @table PARTITION OF @table DEFAULT
CREATE TABLE @table (y int) INHERITS (@table)
CREATE TABLE @table AS SELECT 1 AS x, 2 AS y
CREATE TEMP TABLE scratch (x int) ON COMMIT DROP
DROP TABLE @table CASCADE
ALTER TABLE @table RENAME TO @table
ALTER TABLE @table RENAME @column TO @column
ALTER TABLE @table RENAME @column TO renamed
ALTER TABLE @table ADD @column varchar
ALTER TABLE @table ADD @column @domain
ALTER TABLE @table ADD moods @type[] DEFAULT '{@label}'
ALTER TABLE @table ADD serial bigserial
ALTER TABLE @table ADD computed int GENERATED ALWAYS AS (x + 1) STORED
ALTER TABLE @table DROP @column CASCADE
ALTER TABLE @table ALTER x TYPE bigint
ALTER TABLE @table ALTER @column SET NOT NULL
ALTER TABLE @table ALTER @column SET DEFAULT @function()
ALTER TABLE @table ALTER @column SET DEFAULT nextval('@sequence')
ALTER TABLE @table ALTER @column DROP DEFAULT
ALTER TABLE @table ALTER x DROP IDENTITY
ALTER TABLE @table ADD CHECK (@function() > 0)
ALTER TABLE @table ADD CONSTRAINT link FOREIGN KEY (@column) REFERENCES @table ON DELETE CASCADE
ALTER TABLE @table DROP CONSTRAINT link
ALTER TABLE @table INHERIT @table
ALTER TABLE @table NO INHERIT @table
ALTER TABLE @table ATTACH PARTITION @table FOR VALUES FROM (0) TO (10)
ALTER TABLE @table DETACH PARTITION @table
ALTER TABLE @schema.@table SET SCHEMA @schema
ALTER TABLE @table ENABLE ROW LEVEL SECURITY
ALTER TABLE @table DISABLE TRIGGER USER
ALTER TABLE @table OWNER TO CURRENT_USER
CREATE POLICY own ON @table USING (x = @function())
DROP POLICY own ON @table
CREATE RULE echo AS ON INSERT TO @table DO ALSO DELETE FROM @table
CREATE INDEX @index ON @table (@column)
CREATE UNIQUE INDEX @index ON @table (@column)
CREATE INDEX @index ON @table ((x + @function()))
CREATE INDEX CONCURRENTLY @index ON @table (x) WHERE x > @function()
ALTER INDEX @index RENAME TO @index
DROP INDEX @index
DROP INDEX CONCURRENTLY @index
CREATE OR REPLACE VIEW @view AS SELECT x FROM @table WHERE x > @function()
CREATE OR REPLACE VIEW @view AS SELECT x FROM @view
CREATE VIEW @view AS SELECT nextval('@sequence')::int AS x, '@label'::@type AS y, (NULL::pair).one
CREATE MATERIALIZED VIEW summary AS SELECT @function() AS x WITH NO DATA
ALTER VIEW @view SET (security_barrier)
ALTER VIEW @view RENAME TO @view
DROP VIEW @view CASCADE
CREATE OR REPLACE FUNCTION @function() RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT 1'
CREATE OR REPLACE FUNCTION @function() RETURNS int LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN count(*) FROM @table; END'
CREATE OR REPLACE FUNCTION @function() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN @function() + (1 ### 1); END'
CREATE OR REPLACE FUNCTION @function() RETURNS int LANGUAGE plpgsql AS $$BEGIN RETURN setval('@sequence', 1); END$$
CREATE OR REPLACE FUNCTION @function() RETURNS int LANGUAGE plpgsql AS 'BEGIN EXECUTE user; RETURN 1; END'
CREATE OR REPLACE FUNCTION @function() RETURNS int BEGIN ATOMIC SELECT x::int FROM @view; END
CREATE OR REPLACE FUNCTION @trigger() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM @function(); RETURN NEW; END'
CREATE OR REPLACE FUNCTION @trigger() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN DELETE FROM @table WHERE shard_key = NEW.shard_key; RETURN NEW; END'
CREATE OR REPLACE FUNCTION plus(int, int) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN @function(); END'; CREATE OPERATOR ### (FUNCTION = plus, LEFTARG = int, RIGHTARG = int)
DROP OPERATOR ### (int, int)
ALTER FUNCTION @function RENAME TO @function
ALTER FUNCTION @function STABLE
DROP FUNCTION @function CASCADE
DROP FUNCTION @trigger CASCADE
CREATE OR REPLACE TRIGGER react AFTER INSERT OR UPDATE ON @table FOR EACH ROW EXECUTE FUNCTION @trigger()
CREATE OR REPLACE TRIGGER react BEFORE DELETE ON @table FOR EACH ROW EXECUTE FUNCTION @trigger()
DROP TRIGGER react ON @table
CREATE TYPE @type AS ENUM ('low', 'high')
ALTER TYPE @type ADD VALUE '@label'
ALTER TYPE @type RENAME VALUE '@label' TO '@label'
ALTER TYPE @type RENAME TO @type
DROP TYPE @type CASCADE
CREATE TYPE pair AS (one int, two @type)
ALTER TYPE pair ADD ATTRIBUTE three @domain
ALTER TYPE pair RENAME ATTRIBUTE one TO first
DROP TYPE pair CASCADE
CREATE TYPE span AS RANGE (subtype = @type)
CREATE DOMAIN @domain AS int DEFAULT nextval('@sequence')
ALTER DOMAIN @domain SET DEFAULT @function()
ALTER DOMAIN @domain ADD CONSTRAINT valid CHECK (VALUE > @function())
ALTER DOMAIN @domain DROP CONSTRAINT valid
ALTER DOMAIN @domain RENAME TO @domain
DROP DOMAIN @domain CASCADE
CREATE SEQUENCE @sequence
ALTER SEQUENCE @sequence CYCLE CACHE 5
ALTER SEQUENCE @sequence OWNED BY @table.@column
ALTER SEQUENCE @sequence RENAME TO @sequence
ALTER SEQUENCE @table_x_seq RENAME TO @sequence
DROP SEQUENCE @sequence CASCADE
CREATE COLLATION bytes FROM "C"; ALTER TABLE @table ADD label text COLLATE bytes
ALTER COLLATION bytes RENAME TO plain
ALTER SCHEMA other RENAME TO another; CREATE SCHEMA other
DROP SCHEMA another CASCADE
GRANT SELECT ON ALL TABLES IN SCHEMA public TO PUBLIC
COMMENT ON TABLE @table IS 'a table'
DO $$ BEGIN ALTER TABLE @table ADD extra int; CREATE TYPE @type AS ENUM ('none'); EXCEPTION WHEN others THEN NULL; END $$
DO $$ BEGIN EXECUTE format('ALTER TABLE %I RENAME x TO y', '@table'); ALTER FUNCTION @function IMMUTABLE; END $$
DO $$ BEGIN UPDATE pg_catalog.pg_attribute SET attname = 'written' WHERE attrelid = '@table'::regclass AND attname = 'y'; END $$
