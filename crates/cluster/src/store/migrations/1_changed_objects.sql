-- Which objects each schema change touched, by their OIDs on the home shard. Routers of 0.1.0 add no row here.
CREATE TABLE IF NOT EXISTS shardwire.changed_objects (change bigint PRIMARY KEY, objects oid[] NOT NULL);

CREATE OR REPLACE FUNCTION shardwire.objects_changed(secret text, objects oid[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM shardwire.schema_changed(secret);
    INSERT INTO shardwire.changed_objects VALUES (lastval(), objects);
END $$;

GRANT EXECUTE ON FUNCTION shardwire.objects_changed(text, oid[]) TO PUBLIC;
