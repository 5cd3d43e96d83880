-- The rows that the router has computed for a materialized view, until it is refreshed from them.
CREATE UNLOGGED TABLE IF NOT EXISTS shardwire.view_rows (xact xid8 NOT NULL, batch integer NOT NULL, rows json NOT NULL);

-- Two refreshes take turns, so that the later one reads the later rows.
CREATE OR REPLACE FUNCTION shardwire.lock_view(secret text, view text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM shardwire.demand_secret(secret);
    IF NOT shardwire.is_superuser() THEN
        RAISE feature_not_supported USING
            MESSAGE = format('materialized view %s reads a sharded table, and the owner of the shardwire schema is no superuser', view),
            HINT = 'Make the role in the shards'' URLs a superuser, or fill a table with INSERT ... SELECT.';
    END IF;
    PERFORM FROM pg_rewrite WHERE ev_class = view::regclass FOR UPDATE;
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
-- that reads the staged rows, for the time of the REFRESH. No other transaction sees this.
CREATE OR REPLACE FUNCTION shardwire.refresh_view(secret text, view text, is_concurrent boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    target regclass := view;
    stand_in text := 'shardwire.key_refresh_' || pg_backend_pid();
    both_views oid[];
    mode text := current_setting('session_replication_role');
BEGIN
    PERFORM shardwire.lock_view(secret, view);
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
    DELETE FROM shardwire.view_rows WHERE xact = pg_current_xact_id();
END $$;

GRANT EXECUTE ON FUNCTION shardwire.lock_view, shardwire.stage_view_rows, shardwire.staged_view_rows,
    shardwire.refresh_view TO PUBLIC;
