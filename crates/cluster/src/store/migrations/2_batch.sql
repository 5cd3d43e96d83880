-- Returns the one row of a cursor that holds a batch of moved rows. A cursor over this function is itself such a
-- cursor, and the small work_mem makes Postgres keep its row in a temporary file.
CREATE OR REPLACE FUNCTION shardwire.batch(name text) RETURNS SETOF record
LANGUAGE plpgsql STABLE STRICT COST 1 ROWS 1 SET work_mem = '64kB' AS $$
DECLARE
    source pg_catalog.refcursor := name;
    batch record;
BEGIN
    FETCH FIRST FROM source INTO batch;
    -- The cursor would keep its current row in memory.
    MOVE NEXT FROM source;
    RETURN NEXT batch;
END $$;

GRANT EXECUTE ON FUNCTION shardwire.batch(text) TO PUBLIC;
