-- What one router asks another about its clients. It has rows on the home shard only, and only for a moment.
CREATE UNLOGGED TABLE IF NOT EXISTS shardwire.router_requests (
    id bigint,
    router integer,
    request text NOT NULL,
    answer text,
    created timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (id, router)
);

-- One character in another encoding: empty if it has no equivalent there, and NULL if it is no character.
CREATE OR REPLACE FUNCTION shardwire.converted(bytes bytea, source name, target name) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN pg_catalog.convert(bytes, source, target);
EXCEPTION
    WHEN untranslatable_character THEN RETURN '';
    WHEN character_not_in_repertoire THEN RETURN NULL;
END $$;

-- The relations that store these tables, each under a name that is the same on every shard.
CREATE OR REPLACE FUNCTION shardwire.storage_of(tables text[]) RETURNS TABLE (owner text, relation oid, name text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH named AS (
        SELECT c.oid, reltoastrelid AS toast, nspname, nspname || '.' || relname AS name
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname || '.' || relname IN (SELECT unnest(tables))
    )
    SELECT name, oid, name FROM named
    UNION ALL SELECT name, indexrelid, nspname || '.' || relname
        FROM named JOIN pg_index ON indrelid = named.oid JOIN pg_class i ON i.oid = indexrelid
    UNION ALL SELECT name, toast, name || ' toast' FROM named WHERE toast <> 0
    UNION ALL SELECT name, indexrelid, name || ' toast index' FROM named JOIN pg_index ON indrelid = toast
$$;

-- This shard's figures for those relations, as shardwire.totals takes them. NULL for `wanted` means all.
CREATE OR REPLACE FUNCTION shardwire.sizes(tables text[], wanted oid[]) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_agg(jsonb_build_object('owner', owner, 'name', name, 'figures', jsonb_build_object(
        'main', pg_relation_size(relation, 'main'), 'fsm', pg_relation_size(relation, 'fsm'),
        'vm', pg_relation_size(relation, 'vm'), 'init', pg_relation_size(relation, 'init'),
        'table', pg_table_size(relation), 'indexes', pg_indexes_size(relation))))
    FROM shardwire.storage_of(tables) WHERE wanted IS NULL OR relation = ANY (wanted)
$$;

CREATE OR REPLACE FUNCTION shardwire.estimates(tables text[]) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_agg(jsonb_build_object('owner', owner, 'name', name, 'figures', jsonb_build_object(
        'reltuples', nullif(reltuples::int8, -1), 'relpages', nullif(relpages, -1), 'relallvisible', relallvisible)))
    FROM shardwire.storage_of(tables) JOIN pg_class ON oid = relation
$$;

-- Adds up all shards' figures, under the OIDs that the relations have here.
CREATE OR REPLACE FUNCTION shardwire.totals(items jsonb) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH sums AS (
        SELECT item ->> 'name' AS name, figure.key, sum(figure.value::numeric) AS total
        FROM jsonb_array_elements(items) item, jsonb_each_text(item -> 'figures') figure GROUP BY 1, 2
    )
    SELECT coalesce(jsonb_object_agg(relation, figures), '{}')
    FROM (SELECT name, jsonb_object_agg(key, total) AS figures FROM sums GROUP BY name) summed
    JOIN shardwire.storage_of(ARRAY(SELECT DISTINCT item ->> 'owner' FROM jsonb_array_elements(items) item)) USING (name)
$$;

-- The rest stand in for Postgres's functions of the same names. The router supplies the first argument.
-- Those for sizes read pg_class, so that a plan over several shards runs them where it runs shardwire.totals.
CREATE OR REPLACE FUNCTION shardwire.pg_relation_size(totals jsonb, relation regclass, fork text DEFAULT 'main')
RETURNS bigint LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp
AS $$ SELECT greatest((totals -> oid::text ->> fork)::int8, pg_relation_size(oid, fork)) FROM pg_class WHERE oid = relation $$;

CREATE OR REPLACE FUNCTION shardwire.pg_table_size(totals jsonb, relation regclass)
RETURNS bigint LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp
AS $$ SELECT coalesce((totals -> oid::text ->> 'table')::int8, pg_table_size(oid)) FROM pg_class WHERE oid = relation $$;

CREATE OR REPLACE FUNCTION shardwire.pg_indexes_size(totals jsonb, relation regclass)
RETURNS bigint LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp
AS $$ SELECT coalesce((totals -> oid::text ->> 'indexes')::int8, pg_indexes_size(oid)) FROM pg_class WHERE oid = relation $$;

CREATE OR REPLACE FUNCTION shardwire.pg_total_relation_size(totals jsonb, relation regclass)
RETURNS bigint LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp
AS $$ SELECT shardwire.pg_table_size(totals, relation) + shardwire.pg_indexes_size(totals, relation) $$;

-- One of the router's databases, by its name or its OID. The one that this shard belongs to is listed without an OID.
CREATE OR REPLACE FUNCTION shardwire.listed_database(databases jsonb, wanted text) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT item FROM jsonb_array_elements(databases) item, pg_database own
    WHERE own.datname = current_database() AND wanted IN (item ->> 'datname', coalesce(item ->> 'oid', own.oid::text))
$$;

DO $do$
DECLARE
    database text;
    role text;
BEGIN
    FOREACH database IN ARRAY '{text,oid}'::text[] LOOP
        EXECUTE format($f$
            CREATE OR REPLACE FUNCTION shardwire.pg_database_size(databases jsonb, database %s) RETURNS bigint
            LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
            DECLARE
                listed jsonb := shardwire.listed_database(databases, database::text);
            BEGIN
                IF listed ? 'message' THEN
                    RAISE USING ERRCODE = listed ->> 'code', MESSAGE = listed ->> 'message';
                END IF;
                RETURN coalesce((listed ->> 'size')::int8, pg_database_size(database::%s));
            END $$
        $f$, database, replace(database, 'text', 'name'));
        FOREACH role IN ARRAY '{NULL,name,oid}'::text[] LOOP
            EXECUTE format($f$
                CREATE OR REPLACE FUNCTION shardwire.has_database_privilege(databases jsonb, %1$s database %3$s, privilege text)
                RETURNS boolean LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
                    SELECT CASE WHEN listed IS NULL THEN has_database_privilege(%2$s database, privilege)
                        ELSE (listed -> 'may_use')::bool AND has_database_privilege(%2$s current_database(), privilege) END
                    FROM shardwire.listed_database(databases, database::text) listed
                $$
            $f$, 'role ' || role || ',', CASE WHEN role IS NOT NULL THEN 'role,' END, database);
        END LOOP;
    END LOOP;
END $do$;

CREATE OR REPLACE FUNCTION shardwire.current_database(database name) RETURNS name
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS 'SELECT database';

CREATE OR REPLACE FUNCTION shardwire."current_catalog"(database name) RETURNS name
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS 'SELECT database';

CREATE OR REPLACE FUNCTION shardwire.pg_backend_pid(pid integer) RETURNS integer
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS 'SELECT pid';

CREATE OR REPLACE FUNCTION shardwire.pg_blocking_pids(blockers jsonb, pid integer) RETURNS integer[]
LANGUAGE sql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp
AS 'SELECT ARRAY(SELECT jsonb_array_elements_text(blockers -> pid::text)::int4)';

-- Notes a signal in the setting shardwire.signals. The router checks the right again, and sends it after the statement.
CREATE OR REPLACE FUNCTION shardwire.signal(rights jsonb, pid integer, action text, timeout bigint) RETURNS boolean
LANGUAGE plpgsql STRICT AS $$
DECLARE
    found pg_catalog.text := pg_catalog.jsonb_extract_path_text(rights, pid::pg_catalog.text);
BEGIN
    IF timeout < 0 THEN
        RAISE numeric_value_out_of_range USING MESSAGE = '"timeout" must not be negative';
    ELSIF found IS NULL THEN
        RAISE WARNING 'PID % is not a PostgreSQL backend process', pid;
        RETURN false;
    ELSIF found = 'superuser' THEN
        RAISE insufficient_privilege USING MESSAGE = pg_catalog.format('must be a superuser to %s a superuser''s process', action);
    ELSIF found = 'denied' THEN
        RAISE insufficient_privilege USING MESSAGE =
            pg_catalog.format('must be a member of the process''s role or of pg_signal_backend to %s it', action);
    ELSIF found = 'ambiguous' THEN
        RAISE feature_not_supported USING MESSAGE = pg_catalog.format('clients of two routers have PID %s', pid),
            HINT = 'Run KILL_CLIENT in the admin console of the right one.';
    ELSIF found = 'own' AND action = 'cancel' THEN
        RAISE query_canceled USING MESSAGE = 'canceling statement due to user request';
    END IF;
    PERFORM pg_catalog.set_config('shardwire.signals', pg_catalog.concat(pg_catalog.current_setting('shardwire.signals', true),
        pg_catalog.format('%s %s %s,', action, pid, timeout)), true);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION shardwire.pg_cancel_backend(rights jsonb, pid integer) RETURNS boolean
LANGUAGE sql AS $$ SELECT shardwire.signal(rights, pid, 'cancel', 0) $$;

CREATE OR REPLACE FUNCTION shardwire.pg_terminate_backend(rights jsonb, pid integer, timeout bigint DEFAULT 0)
RETURNS boolean LANGUAGE sql AS $$ SELECT shardwire.signal(rights, pid, 'terminate', timeout) $$;

-- What the current role may see of these roles' processes, and do to them. The name '' stands for no role.
CREATE OR REPLACE FUNCTION shardwire.rights_over(roles text[]) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_object_agg(name, jsonb_build_object(
        'oid', other.oid::int8,
        'sees', coalesce(pg_has_role(other.oid, 'USAGE'), false) OR pg_has_role('pg_read_all_stats', 'USAGE'),
        'signal', CASE
            WHEN own.rolsuper THEN 'allowed'
            WHEN other.rolsuper IS NOT FALSE THEN 'superuser'
            WHEN (pg_has_role(other.oid, 'USAGE') OR pg_has_role('pg_signal_backend', 'USAGE'))
                AND has_function_privilege('pg_cancel_backend(int4)', 'EXECUTE')
                AND has_function_privilege('pg_terminate_backend(int4, int8)', 'EXECUTE') THEN 'allowed'
            ELSE 'denied' END))
    FROM unnest(roles) name LEFT JOIN pg_roles other ON other.rolname = name JOIN pg_roles own ON own.rolname = current_user
$$;

-- The rows of pg_stat_activity for this database, and perhaps for the server's own processes.
CREATE OR REPLACE FUNCTION shardwire.backends(with_server boolean, with_blockers boolean) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_agg(to_jsonb(a) || jsonb_build_object('blockers',
        CASE WHEN with_blockers AND pid IN (SELECT pid FROM pg_locks WHERE NOT granted) THEN pg_blocking_pids(pid) END))
    FROM pg_stat_activity a WHERE datname = current_database() OR with_server AND datid IS NULL
$$;

GRANT EXECUTE ON FUNCTION shardwire.storage_of, shardwire.sizes, shardwire.estimates, shardwire.totals,
    shardwire.pg_relation_size, shardwire.pg_table_size, shardwire.pg_indexes_size, shardwire.pg_total_relation_size,
    shardwire.listed_database, shardwire.pg_database_size(jsonb, text), shardwire.pg_database_size(jsonb, oid),
    shardwire.has_database_privilege(jsonb, text, text), shardwire.has_database_privilege(jsonb, oid, text),
    shardwire.has_database_privilege(jsonb, name, text, text), shardwire.has_database_privilege(jsonb, name, oid, text),
    shardwire.has_database_privilege(jsonb, oid, text, text), shardwire.has_database_privilege(jsonb, oid, oid, text),
    shardwire.current_database, shardwire."current_catalog", shardwire.pg_backend_pid, shardwire.pg_blocking_pids,
    shardwire.signal, shardwire.pg_cancel_backend, shardwire.pg_terminate_backend, shardwire.rights_over,
    shardwire.backends TO PUBLIC;
