-- What it takes to move partitions between shards that stay in service.

-- The oldest revision of the map by which this shard may be used. It is raised before rows leave the shard.
CREATE TABLE IF NOT EXISTS shardwire.fence (revision bigint NOT NULL);
INSERT INTO shardwire.fence SELECT 0 WHERE NOT EXISTS (SELECT FROM shardwire.fence);

CREATE OR REPLACE FUNCTION shardwire.oldest_revision() RETURNS bigint
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS 'SELECT max(revision) FROM shardwire.fence';

-- Where rows have come or gone since the command that moves them last looked.
CREATE UNLOGGED TABLE IF NOT EXISTS shardwire.changed_rows (relation oid NOT NULL, place tid NOT NULL);

CREATE OR REPLACE FUNCTION shardwire.note_changed_row() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_OP = 'UPDATE' THEN
        INSERT INTO shardwire.changed_rows VALUES (TG_RELID, OLD.ctid), (TG_RELID, NEW.ctid);
    ELSIF TG_OP = 'INSERT' THEN
        INSERT INTO shardwire.changed_rows VALUES (TG_RELID, NEW.ctid);
    ELSE
        INSERT INTO shardwire.changed_rows VALUES (TG_RELID, OLD.ctid);
    END IF;
    RETURN NULL;
END $$;

SELECT shardwire.make_private('FUNCTION', 'shardwire.note_changed_row');
GRANT EXECUTE ON FUNCTION shardwire.oldest_revision TO PUBLIC;
