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

-- The rows that a cursor lists as two arrays, and the latest version of each.
CREATE OR REPLACE FUNCTION shardwire.versions(name text) RETURNS TABLE (relation oid, place tid)
LANGUAGE sql STABLE ROWS 100 SET search_path = pg_catalog, pg_temp AS $$
    SELECT relation, unnest(ARRAY[place, currtid2(relation::regclass::text, place)])
    FROM shardwire.batch(name) AS (tables oid[], places tid[]), unnest(tables, places) AS listed (relation, place)
$$;

-- Whether a row that has been updated again is a version of one of those.
CREATE OR REPLACE FUNCTION shardwire.is_version(wanted oid, version tid, name text) RETURNS boolean
LANGUAGE plpgsql STABLE COST 10000 SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    latest tid := currtid2(wanted::regclass::text, version);
    is_listed boolean;
BEGIN
    LOOP
        is_listed := EXISTS (SELECT FROM shardwire.versions(name) WHERE relation = wanted AND place = latest);
        EXIT WHEN is_listed OR currtid2(wanted::regclass::text, version) = latest;
        latest := currtid2(wanted::regclass::text, version);
    END LOOP;
    RETURN is_listed;
END $$;

GRANT EXECUTE ON FUNCTION shardwire.versions, shardwire.is_version TO PUBLIC;
