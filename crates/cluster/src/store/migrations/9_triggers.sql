-- Triggers that the router runs. The function of such a trigger starts with a branch that only notes the firing here, and
-- the router takes it out in the same transaction. No row of these tables is ever committed.
CREATE UNLOGGED TABLE IF NOT EXISTS shardwire.firings (
    xact xid8 NOT NULL,
    ordinal bigint NOT NULL,
    relation oid NOT NULL,
    trigger_name name NOT NULL,
    operation text NOT NULL,
    -- The role that the function was running as.
    role_name name NOT NULL,
    -- Rows as text. For a statement's trigger, its transition tables as JSON arrays of those.
    old text,
    new text
);
CREATE INDEX IF NOT EXISTS firings_xact ON shardwire.firings (xact, ordinal);

-- What the router has worked out for the statement that is running. `old` is a row that the statement will change, and
-- `new` what its BEFORE triggers made of it. A row with an empty `old` says that the triggers have run for all of the
-- statement's rows, or, if its operation is CLOCK, has the transaction's time.
CREATE UNLOGGED TABLE IF NOT EXISTS shardwire.trigger_results (
    xact xid8 NOT NULL,
    relation oid NOT NULL,
    operation text NOT NULL,
    old text COLLATE "C" NOT NULL,
    new text,
    is_used boolean NOT NULL DEFAULT false
);
CREATE INDEX IF NOT EXISTS trigger_results_xact ON shardwire.trigger_results (xact, hashtext(old));

-- A parameter of this type tells a SECURITY DEFINER function who called it, since the caller has had to pass the check.
-- No other role may use it in a table or a function, where it could keep another's value.
DO $$
BEGIN
    IF to_regtype('shardwire.caller') IS NULL THEN
        CREATE DOMAIN shardwire.caller AS pg_catalog.name CHECK (VALUE OPERATOR(pg_catalog.=) CURRENT_USER);
        REVOKE USAGE ON DOMAIN shardwire.caller FROM PUBLIC;
    END IF;
END $$;

-- A trigger's function may have any role's rights, so any role may call this. That gains it nothing: the router runs
-- the function as the role that noted the firing, and a SECURITY DEFINER one only if that is its owner.
CREATE OR REPLACE FUNCTION shardwire.note_firing(
    caller shardwire.caller, relation oid, trigger_name name, operation text, old text, new text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    role_name name := caller;
    noted bigint := coalesce(nullif(current_setting('shardwire.firings', true), ''), '0');
BEGIN
    IF pg_trigger_depth() = 0 THEN
        RAISE insufficient_privilege USING MESSAGE = 'only a trigger can note a firing';
    END IF;
    -- The router runs a cascade across shards as the table's owner. Before Postgres 18, its AFTER triggers do not.
    IF starts_with(current_query(), 'SELECT * FROM shardwire.') AND current_setting('server_version_num')::integer < 180000 THEN
        role_name := coalesce((
            SELECT coalesce(nullif(current_setting('role'), 'none'), session_user)
            FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
            WHERE tgrelid = relation AND tgname = trigger_name AND tgtype & 2 = 0 AND NOT prosecdef), role_name);
    END IF;
    -- The client may have made all constraints immediate.
    SET CONSTRAINTS shardwire.firing_is_taken DEFERRED;
    INSERT INTO shardwire.firings VALUES (
        pg_current_xact_id(), set_config('shardwire.firings', (noted + 1)::text, true)::bigint,
        relation, trigger_name, operation, role_name, old, new);
END $$;

CREATE OR REPLACE FUNCTION shardwire.guard_firings() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    IF EXISTS (SELECT FROM shardwire.firings WHERE xact = NEW.xact AND ordinal = NEW.ordinal) THEN
        RAISE feature_not_supported USING
            MESSAGE = format('trigger "%s" on %s needs other shards, and no router ran it', NEW.trigger_name, NEW.relation::regclass),
            HINT = 'Write through a current router. If the trigger was added just now, run the transaction again.';
    END IF;
    RETURN NULL;
END $$;

DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'shardwire.firings'::regclass) THEN
        CREATE CONSTRAINT TRIGGER firing_is_taken AFTER INSERT ON shardwire.firings DEFERRABLE INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION shardwire.guard_firings();
        ALTER TABLE shardwire.firings ENABLE ALWAYS TRIGGER firing_is_taken;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION shardwire.take_firings(secret text)
RETURNS TABLE (schema_name name, table_name name, trigger_name name, operation text, role_name name, old text, new text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
#variable_conflict use_column
DECLARE
    own xid8 := pg_current_xact_id_if_assigned();
    -- Spares a long transaction a scan of all that it has deleted.
    earlier bigint := coalesce(nullif(current_setting('shardwire.firings_taken', true), ''), '0');
    noted bigint := coalesce(nullif(current_setting('shardwire.firings', true), ''), '0');
BEGIN
    PERFORM shardwire.demand_secret(secret);
    IF noted > earlier THEN
        RETURN QUERY
        WITH taken AS (DELETE FROM shardwire.firings WHERE xact = own AND ordinal > earlier RETURNING *)
        SELECT nspname, relname, trigger_name, operation, role_name, old, new
        FROM taken LEFT JOIN pg_class c ON c.oid = relation LEFT JOIN pg_namespace n ON n.oid = relnamespace
        ORDER BY ordinal;
        PERFORM set_config('shardwire.firings_taken', noted::text, true);
    END IF;
END $$;

-- `results` has pairs of old and new rows.
CREATE OR REPLACE FUNCTION shardwire.give_results(secret text, relation text, operation text, results json) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM shardwire.demand_secret(secret);
    INSERT INTO shardwire.trigger_results
    SELECT pg_current_xact_id(), relation::regclass, operation, pair ->> 0, pair ->> 1 FROM json_array_elements(results) pair;
    PERFORM set_config('shardwire.trigger_results', 'on', true);
END $$;

-- Returns how many of the results for rows the statement has used.
CREATE OR REPLACE FUNCTION shardwire.end_results(secret text) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    own xid8 := pg_current_xact_id();
    used bigint;
BEGIN
    PERFORM shardwire.demand_secret(secret), set_config('shardwire.trigger_results', '', true);
    WITH taken AS (DELETE FROM shardwire.trigger_results WHERE xact = own RETURNING is_used)
    SELECT count(*) INTO used FROM taken WHERE is_used;
    RETURN used;
END $$;

-- What a BEFORE or INSTEAD OF trigger is to return: a row as text, NULL, or an empty text for the row as it is. Where
-- the router has not run the trigger beforehand, it does so afterwards, and fails the statement if the row would differ.
CREATE OR REPLACE FUNCTION shardwire.trigger_result(
    caller shardwire.caller, fired oid, trigger_name name, event text, old_row text, new_row text, assigns boolean)
RETURNS text LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    own xid8 := pg_current_xact_id();
    result text;
BEGIN
    -- The results are for the statement's own rows, and not for those of a cascade, which the router may run as a call.
    IF pg_trigger_depth() = 1 AND NOT starts_with(current_query(), 'SELECT * FROM shardwire.') AND EXISTS (
        SELECT FROM shardwire.trigger_results
        WHERE xact = own AND hashtext(old) = hashtext('' COLLATE "C") AND old = '' AND relation = fired AND operation = event)
    THEN
        IF event = 'INSERT' THEN
            RETURN '';
        END IF;
        -- A row without a result was skipped by a trigger, or came after the statement began.
        UPDATE shardwire.trigger_results SET is_used = true
        WHERE xact = own AND hashtext(old) = hashtext(old_row COLLATE "C") AND old = old_row RETURNING new INTO result;
        RETURN result;
    END IF;
    IF assigns AND event <> 'DELETE' THEN
        RAISE feature_not_supported USING
            MESSAGE = format('trigger "%s" on %s needs other shards to compute its row, which it cannot do in this statement',
                             trigger_name, fired::regclass),
            HINT = 'Write the table through the router with a plain INSERT or UPDATE, and not by COPY, MERGE, a view, a '
                   'cascade, a WITH query or ON CONFLICT DO UPDATE.';
    END IF;
    PERFORM shardwire.note_firing(caller, fired, trigger_name, event, old_row, new_row);
    RETURN '';
END $$;

-- Stands in for Postgres's own in a trigger of a reference table, whose copies must all store the same time.
CREATE OR REPLACE FUNCTION shardwire.now() RETURNS timestamptz
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    IF current_setting('shardwire.trigger_results', true) IS DISTINCT FROM 'on' THEN
        RETURN now();
    END IF;
    RETURN coalesce((
        SELECT '2000-01-01 00:00:00+00'::timestamptz + new::interval FROM shardwire.trigger_results
        WHERE xact = pg_current_xact_id_if_assigned() AND hashtext(old) = hashtext('' COLLATE "C") AND operation = 'CLOCK'), now());
END $$;

-- A table's owner may use a trigger function that belongs to another role. It has no parameters, so defining it again
-- runs none of a user's code.
CREATE OR REPLACE FUNCTION shardwire.replace_trigger_body(secret text, schema_name name, function_name name, old text, new text)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM shardwire.demand_secret(secret);
    IF (SELECT bool_and(pronargs = 0) FROM pg_proc WHERE proname = function_name AND prosrc = old) THEN
        PERFORM shardwire.replace_body(secret, schema_name, function_name, old, new);
    END IF;
END $$;

SELECT shardwire.make_private('FUNCTION', 'shardwire.guard_firings');
GRANT EXECUTE ON FUNCTION shardwire.note_firing, shardwire.take_firings, shardwire.give_results, shardwire.end_results,
    shardwire.trigger_result, shardwire.now, shardwire.replace_trigger_body TO PUBLIC;
