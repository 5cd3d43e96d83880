-- Stands for the rows of a subquery that has failed, and raises its error if they are read.
CREATE OR REPLACE FUNCTION shardwire.fail(code text, message text, detail text, hint text) RETURNS SETOF record
LANGUAGE plpgsql AS $$
BEGIN
    CASE
    WHEN detail IS NULL AND hint IS NULL THEN RAISE USING ERRCODE = code, MESSAGE = message;
    WHEN detail IS NULL THEN RAISE USING ERRCODE = code, MESSAGE = message, HINT = hint;
    WHEN hint IS NULL THEN RAISE USING ERRCODE = code, MESSAGE = message, DETAIL = detail;
    ELSE RAISE USING ERRCODE = code, MESSAGE = message, DETAIL = detail, HINT = hint;
    END CASE;
END $$;

GRANT EXECUTE ON FUNCTION shardwire.fail(text, text, text, text) TO PUBLIC;

-- Stands for a call of a routine that needs several shards. It returns the rows that the router has for this key, and
-- else reports the key. INFO reaches the router whatever client_min_messages is.
CREATE OR REPLACE FUNCTION shardwire.call(key text, results jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    known pg_catalog.jsonb := pg_catalog.jsonb_object_field(results, key);
BEGIN
    IF known IS NULL THEN RAISE INFO USING ERRCODE = 'SW001', MESSAGE = key; END IF;
    RETURN known;
END $$;

-- The same for a call that has effects. Every use is reported. If a run is named, the uses are numbered, and if its name
-- starts with a minus sign, the numbers of each backend are kept apart.
CREATE OR REPLACE FUNCTION shardwire.counted_call(key text, results jsonb, run text) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    latest pg_catalog.text[] := pg_catalog.string_to_array(pg_catalog.current_setting('shardwire.calls', true), ' ');
    number pg_catalog.int8 := 1;
BEGIN
    IF run IS NOT NULL THEN
        IF pg_catalog.texteq(latest[1], run) THEN number := pg_catalog.int8inc(latest[2]::pg_catalog.int8); END IF;
        PERFORM pg_catalog.set_config('shardwire.calls', pg_catalog.concat_ws(' ', run, number), true);
        key := pg_catalog.concat_ws(' ', number, key);
        IF pg_catalog.starts_with(run, '-') THEN
            key := pg_catalog.concat_ws(' ', pg_catalog.pg_postmaster_start_time(), pg_catalog.pg_backend_pid(), key);
        END IF;
    END IF;
    RAISE INFO USING ERRCODE = 'SW001', MESSAGE = key;
    RETURN pg_catalog.jsonb_object_field(results, key);
END $$;

GRANT EXECUTE ON FUNCTION shardwire.call(text, jsonb), shardwire.counted_call(text, jsonb, text) TO PUBLIC;

-- Like shardwire.open_cursor, for the statements of a STABLE routine. An error would end the portal that lends its
-- snapshot, which a routine with an exception handler still needs. So the cursor raises the error instead.
CREATE OR REPLACE FUNCTION shardwire.lend_snapshot(call_number integer) RETURNS void
LANGUAGE plpgsql STABLE SET cursor_tuple_fraction = 1 AS $$
DECLARE
    source pg_catalog.refcursor := 'shardwire.query';
    target pg_catalog.refcursor;
    query pg_catalog.text;
    detail pg_catalog.text;
    hint pg_catalog.text;
BEGIN
    FETCH source INTO target, query;
    OPEN target NO SCROLL FOR EXECUTE query;
EXCEPTION WHEN OTHERS OR query_canceled THEN
    GET STACKED DIAGNOSTICS detail := PG_EXCEPTION_DETAIL, hint := PG_EXCEPTION_HINT;
    OPEN target NO SCROLL FOR
    SELECT FROM shardwire.fail(SQLSTATE, SQLERRM, NULLIF(detail, ''), NULLIF(hint, '')) AS failed (nothing boolean);
END $$;

GRANT EXECUTE ON FUNCTION shardwire.lend_snapshot(integer) TO PUBLIC;
