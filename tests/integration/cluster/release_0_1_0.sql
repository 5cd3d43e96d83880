-- What release 0.1.0 stored on each shard. This is a record of the past, so it never changes.
CREATE SCHEMA IF NOT EXISTS shardwire;
COMMENT ON SCHEMA shardwire IS 'Kept by the shardwire router. Do not change by hand.';

-- On every shard: which shard of which cluster this database is.
CREATE TABLE IF NOT EXISTS shardwire.identity (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    format integer NOT NULL,
    cluster text NOT NULL,
    shard integer NOT NULL,
    token text NOT NULL,
    secret text NOT NULL,
    -- The cutover that closed this shard to routers.
    retired_by text
);

-- The remaining tables have rows on the home shard only.
CREATE TABLE IF NOT EXISTS shardwire.cluster (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    state text NOT NULL CHECK (state IN ('pending', 'incoming', 'ready', 'resharding')),
    revision bigint NOT NULL,
    document jsonb NOT NULL
);

-- A row for each schema change. A counter would make concurrent migrations wait for each other.
CREATE TABLE IF NOT EXISTS shardwire.schema_changes (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY);

CREATE TABLE IF NOT EXISTS shardwire.reshard (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    job jsonb NOT NULL,
    progress jsonb,
    -- The map that routers are asked to get ready for.
    rehearsal jsonb,
    -- Set while a cutover changes the sequences of shards that stay in service.
    sequences_unsettled boolean NOT NULL DEFAULT false
);

CREATE OR REPLACE FUNCTION shardwire.identify(OUT cluster text, OUT shard integer, OUT token text, OUT retired_by text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS 'SELECT cluster, shard, token, retired_by FROM shardwire.identity';

CREATE OR REPLACE FUNCTION shardwire.demand_secret(given text) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM shardwire.identity WHERE sha256(secret::bytea) = sha256(convert_to(given, 'UTF8'))) THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for schema shardwire';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION shardwire.schema_changed(secret text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM shardwire.demand_secret(secret);
    -- The row lock keeps a reshard from starting until this transaction has ended.
    IF (SELECT state FROM shardwire.cluster FOR SHARE) = 'resharding' THEN
        RAISE feature_not_supported USING MESSAGE = 'schema changes are not possible during a reshard',
            HINT = 'Wait for "shardwire reshard" to finish, or undo it with --abort.';
    END IF;
    INSERT INTO shardwire.schema_changes DEFAULT VALUES;
END $$;

GRANT USAGE ON SCHEMA shardwire TO PUBLIC;
GRANT EXECUTE ON FUNCTION shardwire.identify(), shardwire.schema_changed(text) TO PUBLIC;

CREATE TABLE IF NOT EXISTS shardwire.decisions (id text COLLATE "C" PRIMARY KEY);

CREATE OR REPLACE FUNCTION shardwire.decide(secret text, transaction_id text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM shardwire.demand_secret(secret);
    INSERT INTO shardwire.decisions VALUES (transaction_id);
END $$;

GRANT EXECUTE ON FUNCTION shardwire.decide(text, text) TO PUBLIC;
