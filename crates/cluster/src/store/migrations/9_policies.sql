-- A policy that needs rows of other shards is stored as a call of this function, which the planner replaces by the last
-- argument. The first is the user's expression, which so keeps its dependencies and follows renames.
CREATE OR REPLACE FUNCTION shardwire.policy(written boolean, version text, staged boolean) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS 'SELECT $3';

CREATE OR REPLACE FUNCTION shardwire.policy_as_written(expression text) RETURNS text LANGUAGE sql IMMUTABLE STRICT
AS $$ SELECT pg_catalog.regexp_replace(
    expression, '^"?shardwire"?[.]"?policy"?[(](.*), ''shardwire:[0-9a-f]{16}''::.*$', E'\\1') $$;

CREATE OR REPLACE FUNCTION shardwire.pg_get_expr(pg_node_tree, oid, boolean DEFAULT false) RETURNS text
LANGUAGE sql STABLE STRICT AS 'SELECT shardwire.policy_as_written(pg_catalog.pg_get_expr($1, $2, $3))';

-- With the caller's rights, and the settings under which the router has read the expression.
CREATE OR REPLACE FUNCTION shardwire.alter_policy(secret text, statement text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET DateStyle = ISO SET IntervalStyle = iso_8601 AS $$
BEGIN
    PERFORM shardwire.raise_format(secret);
    EXECUTE statement;
END $$;

-- What a policy looks up is kept in a setting, since the transaction may be read-only. Any client can change a setting,
-- so the value is signed.
CREATE OR REPLACE FUNCTION shardwire.lookup_signature(lookup text, client name, rows text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT encode(sha256(secret::bytea || sha256(convert_to(
        json_build_array(pg_backend_pid(), EXTRACT(epoch FROM now()), lookup, client, rows)::text, 'UTF8'))), 'hex')
    FROM shardwire.identity
$$;

CREATE OR REPLACE FUNCTION shardwire.stage_lookup(secret text, lookup text, rows text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    client name := coalesce(nullif(current_setting('role'), 'none'), session_user);
BEGIN
    PERFORM shardwire.demand_secret(secret);
    PERFORM set_config('shardwire.lookup_' || lookup, shardwire.lookup_signature(lookup, client, rows) || rows, true);
END $$;

CREATE OR REPLACE FUNCTION shardwire.staged_lookup(lookup text, client name, policy text) RETURNS json
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    staged text := current_setting('shardwire.lookup_' || lookup, true);
BEGIN
    IF left(staged, 64) = shardwire.lookup_signature(lookup, client, substr(staged, 65)) THEN
        RETURN substr(staged, 65);
    END IF;
    RAISE feature_not_supported USING
        MESSAGE = policy || ' needs rows of other shards, which the router did not fetch for this statement',
        HINT = 'Use the table through the router, and not in a cursor or in a view that reads as its owner.';
END $$;

-- `sample` only gives the type.
CREATE OR REPLACE FUNCTION shardwire.staged_rows(sample anyelement, rows json, OUT value anyelement) RETURNS SETOF anyelement
LANGUAGE plpgsql STABLE ROWS 20 AS $$
DECLARE
    given pg_catalog.text;
BEGIN
    FOR given IN SELECT pg_catalog.json_array_elements_text(rows) LOOP
        value := given;
        RETURN NEXT;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION shardwire.refuse_policy(message text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE feature_not_supported USING MESSAGE = message,
        HINT = 'Write the look-up as a subquery of the policy, or give the function the row''s shard key.';
END $$;

SELECT shardwire.make_private('FUNCTION', 'shardwire.lookup_signature');
GRANT EXECUTE ON FUNCTION shardwire.policy, shardwire.policy_as_written, shardwire.pg_get_expr, shardwire.alter_policy,
    shardwire.stage_lookup, shardwire.staged_lookup, shardwire.staged_rows, shardwire.refuse_policy TO PUBLIC;
