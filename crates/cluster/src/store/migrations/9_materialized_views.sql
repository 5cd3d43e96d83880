-- The rows that the router has computed for a materialized view, until it is refreshed from them.
CREATE UNLOGGED TABLE IF NOT EXISTS shardwire.view_rows (xact xid8 NOT NULL, batch integer NOT NULL, rows json NOT NULL);

-- Two refreshes take turns, so that the later one reads the later rows.
CREATE OR REPLACE FUNCTION shardwire.lock_view(secret text, view text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM shardwire.demand_secret(secret);
    IF NOT pg_has_role((SELECT relowner FROM pg_class WHERE oid = view::regclass), 'USAGE') THEN
        RAISE feature_not_supported USING
            MESSAGE = format('materialized view %s reads a sharded table, and the router lacks the rights of its owner', view),
            HINT = 'Grant the view''s owner to the role in the shards'' URLs.';
    END IF;
    PERFORM pg_advisory_xact_lock('pg_rewrite'::regclass::integer, view::regclass::integer);
END $$;

CREATE OR REPLACE FUNCTION shardwire.stage_view_rows(secret text, batch integer, rows json) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM shardwire.demand_secret(secret);
    INSERT INTO shardwire.view_rows VALUES (pg_current_xact_id(), batch, rows);
END $$;

CREATE OR REPLACE FUNCTION shardwire.staged_view_rows() RETURNS SETOF text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT json_array_elements_text(rows)
    FROM (SELECT rows FROM shardwire.view_rows WHERE xact = pg_current_xact_id_if_assigned() ORDER BY batch) batches
$$;

-- Only REFRESH can write a materialized view, and it runs the view's own query. So that query changes places with one
-- that reads the staged rows, for the time of the REFRESH. No other transaction sees this. It takes a superuser.
CREATE OR REPLACE FUNCTION shardwire.refresh_from_stand_in(target regclass, is_concurrent boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    stand_in text := 'shardwire.key_refresh_' || pg_backend_pid();
    both_views oid[];
    mode text := current_setting('session_replication_role');
BEGIN
    -- Users' event triggers are not to see the stand-in.
    PERFORM set_config('session_replication_role', 'replica', true);
    EXECUTE format('CREATE VIEW %s AS SELECT (staged).* FROM (SELECT shardwire.staged_view_rows()::%s OFFSET 0) rows (staged)',
                   stand_in, target);
    both_views := ARRAY[target, stand_in::regclass];
    FOR turn IN 1..2 LOOP
        UPDATE pg_rewrite own SET ev_action = other.ev_action FROM pg_rewrite other
        WHERE own.ev_class = ANY (both_views) AND other.ev_class = ANY (both_views) AND own.oid <> other.oid;
        -- This makes the backend read the rules again.
        UPDATE pg_class SET relhasrules = relhasrules WHERE oid = ANY (both_views);
        EXIT WHEN turn = 2;
        EXECUTE format('REFRESH MATERIALIZED VIEW %s %s', CASE WHEN is_concurrent THEN 'CONCURRENTLY' END, target);
    END LOOP;
    EXECUTE 'DROP VIEW ' || stand_in;
    PERFORM set_config('session_replication_role', mode, true);
END $$;

CREATE OR REPLACE FUNCTION shardwire.store_view_rows(target regclass) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('DELETE FROM %1$s;
        INSERT INTO %1$s SELECT (staged).* FROM (SELECT shardwire.staged_view_rows()::%1$s OFFSET 0) rows (staged)', target);
    RETURN true;
END $$;

-- The way of any other role. While REFRESH CONCURRENTLY stores rows, Postgres lets an owner write materialized views
-- like tables. So a helper view is given one row, whose index entry is computed by storing the staged rows.
CREATE OR REPLACE FUNCTION shardwire.refresh_in_place(target regclass, is_concurrent boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    helper text := 'shardwire.key_refresh_' || pg_backend_pid();
    stored pg_class := (SELECT c FROM pg_class c WHERE oid = target);
BEGIN
    -- Postgres's own REFRESH stores this shard's part. It marks the view as populated, raises the errors of
    -- CONCURRENTLY, and removes the rows that an older snapshot would not see.
    IF NOT stored.relispopulated OR current_setting('transaction_isolation') !~ '^read ' OR is_concurrent AND NOT EXISTS (
        SELECT FROM pg_index WHERE indrelid = target AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL)
    THEN
        EXECUTE format('REFRESH MATERIALIZED VIEW %s %s', CASE WHEN is_concurrent THEN 'CONCURRENTLY' END, target);
    END IF;
    -- The view's indexes and domains may run its owner's code, which must not get this role's rights.
    CREATE FUNCTION pg_temp.shardwire_store(target regclass) RETURNS boolean LANGUAGE sql IMMUTABLE SECURITY DEFINER
    AS 'SELECT shardwire.store_view_rows(target)';
    EXECUTE format($steps$
        ALTER FUNCTION pg_temp.shardwire_store(regclass) OWNER TO %3$s;
        SET LOCAL shardwire.refreshing = off;
        CREATE MATERIALIZED VIEW %1$s AS SELECT %2$s::regclass AS target WHERE current_setting('shardwire.refreshing') = 'on';
        CREATE UNIQUE INDEX ON %1$s (target);
        CREATE INDEX ON %1$s (pg_temp.shardwire_store(target));
        SET LOCAL shardwire.refreshing = on;
        REFRESH MATERIALIZED VIEW CONCURRENTLY %1$s;
        DROP MATERIALIZED VIEW %1$s;
        DROP FUNCTION pg_temp.shardwire_store(regclass)$steps$, helper, target::oid, stored.relowner::regrole);
END $$;

-- Returns whether it has used temporary objects.
CREATE OR REPLACE FUNCTION shardwire.refresh_view(secret text, view text, is_concurrent boolean) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
BEGIN
    PERFORM shardwire.lock_view(secret, view);
    IF shardwire.is_superuser() THEN
        PERFORM shardwire.refresh_from_stand_in(view::regclass, is_concurrent);
    ELSE
        PERFORM shardwire.refresh_in_place(view::regclass, is_concurrent);
    END IF;
    DELETE FROM shardwire.view_rows WHERE xact = pg_current_xact_id();
    RETURN is_concurrent OR NOT shardwire.is_superuser();
END $$;

SELECT shardwire.make_private('FUNCTION', 'shardwire.' || name) FROM unnest('{refresh_from_stand_in, refresh_in_place}'::text[]) name;
GRANT EXECUTE ON FUNCTION shardwire.lock_view, shardwire.stage_view_rows, shardwire.staged_view_rows,
    shardwire.store_view_rows, shardwire.refresh_view TO PUBLIC;
