-- Creates and drops what enforces a key across shards. A key's objects are all named `key_ID...`. They belong to the
-- owner of its table, so that no user's code ever runs with the rights of the router's role.

CREATE OR REPLACE FUNCTION shardwire.base_type(type oid) RETURNS oid
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE under (type, base) AS (
        SELECT oid, typbasetype FROM pg_type WHERE oid = base_type.type
        UNION ALL SELECT oid, typbasetype FROM pg_type, under WHERE oid = base)
    SELECT type FROM under WHERE base = 0
$$;

-- SQL that applies exactly this operator. The operands have no domain types, or are cast to the given base types.
CREATE OR REPLACE FUNCTION shardwire.comparison(operator oid, one text, one_type oid, other text, other_type oid)
RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('%s::%s OPERATOR(%s.%s) %s::%s', one, types[1], oprnamespace::regnamespace, oprname, other, types[2])
    FROM pg_operator, LATERAL (
        SELECT array_agg(format('%s.%I', t.typnamespace::regnamespace, t.typname) ORDER BY side) AS types
        FROM (VALUES (1, oprleft, one_type), (2, oprright, other_type)) AS operands (side, declared, actual)
        JOIN pg_type d ON d.oid = declared
        JOIN pg_type t ON t.oid = CASE d.typtype WHEN 'p' THEN actual ELSE declared END) operands
    WHERE oid = operator
$$;

-- Takes back the rights that Postgres or default privileges give on a new table or function.
CREATE OR REPLACE FUNCTION shardwire.make_private(kind text, name text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    role regrole;
BEGIN
    EXECUTE format('REVOKE ALL ON %s %s FROM PUBLIC', kind, name);
    FOR role IN
        SELECT DISTINCT grantee FROM (
            SELECT relowner, relacl FROM pg_class WHERE oid = to_regclass(name)
            UNION ALL SELECT proowner, proacl FROM pg_proc WHERE oid = to_regproc(name)
        ) AS objects (owner, acl), aclexplode(acl) WHERE grantee <> owner
    LOOP
        EXECUTE format('REVOKE ALL ON %s %s FROM %s', kind, name, role);
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION shardwire.hand_over(kind text, name text, owner regrole) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    lends boolean := NOT has_schema_privilege(owner, 'shardwire', 'CREATE') AND NOT shardwire.is_superuser();
BEGIN
    PERFORM shardwire.make_private(kind, name);
    IF lends THEN
        EXECUTE format('GRANT CREATE ON SCHEMA shardwire TO %s', owner);
    END IF;
    EXECUTE format('ALTER %s %s OWNER TO %s', kind, name, owner);
    IF lends THEN
        EXECUTE format('REVOKE CREATE ON SCHEMA shardwire FROM %s', owner);
    END IF;
    IF NOT has_function_privilege(owner, 'shardwire.post'::regproc, 'EXECUTE') THEN
        EXECUTE format('GRANT EXECUTE ON FUNCTION shardwire.post, shardwire.forget, shardwire.divert, shardwire.pending_actions
                        TO %s', owner);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION shardwire.is_superuser() RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
AS 'SELECT rolsuper FROM pg_roles WHERE rolname = current_user';

-- A function with a secret among its parameters is for the router, which calls it under any client's role.
CREATE OR REPLACE FUNCTION shardwire.create_function(name text, head text, body text, owner regrole) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('CREATE FUNCTION %s %s LANGUAGE plpgsql SECURITY DEFINER AS %L', name, head, body);
    PERFORM shardwire.hand_over('FUNCTION', name, owner);
    IF head LIKE '(secret %' THEN
        EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO PUBLIC', name);
    END IF;
END $$;

-- Raises Postgres's error for a key. Only a role that may read these columns of `shown` gets the detail with their
-- values. An expression has no name.
CREATE OR REPLACE FUNCTION shardwire.violation(
    code text, message text, detail text, detail_without_values text, shown regclass, columns name[], constrained regclass,
    constraint_name text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    schema_name name;
    table_name name;
BEGIN
    SELECT nspname, relname INTO schema_name, table_name
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = constrained;
    IF EXISTS (SELECT FROM unnest(columns) listed LEFT JOIN pg_attribute ON attrelid = shown AND attname = listed
               WHERE NOT shardwire.client_reads_column(shown, attnum)) THEN
        detail := detail_without_values;
    END IF;
    IF detail IS NOT NULL THEN
        RAISE USING ERRCODE = code, MESSAGE = message, DETAIL = detail, SCHEMA = schema_name, TABLE = table_name,
            CONSTRAINT = constraint_name;
    END IF;
    RAISE USING ERRCODE = code, MESSAGE = message, SCHEMA = schema_name, TABLE = table_name, CONSTRAINT = constraint_name;
END $$;

-- A table or an index, with its partitions at any depth.
CREATE OR REPLACE FUNCTION shardwire.with_partitions(root regclass) RETURNS SETOF regclass
LANGUAGE sql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp
AS 'SELECT root UNION SELECT relid FROM pg_partition_tree(root)';

-- A constraint, with those that Postgres has derived from it for partitions.
CREATE OR REPLACE FUNCTION shardwire.with_derived(root oid) RETURNS SETOF oid
LANGUAGE sql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE derived (id) AS (SELECT root UNION ALL SELECT oid FROM pg_constraint, derived WHERE conparentid = id)
    TABLE derived
$$;

-- A scan under an old snapshot would miss the rows that were committed since. Postgres validates a check constraint
-- under a new one, so a constraint that is added and taken back again can sum up the rows for a comparison.
CREATE OR REPLACE FUNCTION shardwire.demand_all_rows(scanned regclass, purpose text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    part regclass;
    checksum text;
    latest numeric;
    seen numeric;
BEGIN
    FOR part, checksum IN
        SELECT oid, format('hashtextextended(ROW(%I.*)::text, 0)', relname) FROM pg_class
        WHERE current_setting('transaction_isolation') NOT LIKE 'read%' AND oid IN (SELECT shardwire.with_partitions(scanned))
          AND pg_relation_size(oid) > 0
    LOOP
        BEGIN
            PERFORM set_config('shardwire.checksum', '0', true);
            EXECUTE format($add$ALTER TABLE ONLY %s ADD CHECK (set_config('shardwire.checksum',
                               (current_setting('shardwire.checksum')::numeric + %s)::text, true) IS NOT NULL) NO INHERIT$add$,
                           part, checksum);
            latest := current_setting('shardwire.checksum');
            RAISE SQLSTATE 'SW002';
        EXCEPTION WHEN SQLSTATE 'SW002' THEN
            EXECUTE format('SELECT coalesce(sum(%s), 0) FROM ONLY %s', checksum, part) INTO seen;
        END;
        IF seen <> latest THEN
            RAISE serialization_failure USING MESSAGE = 'could not serialize access due to concurrent update',
                DETAIL = format('Table %s has changed since the snapshot, and %s must see all its rows.', part, purpose),
                HINT = 'Start the transaction with LOCK TABLE, or use READ COMMITTED.';
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION shardwire.drop_key(secret text, id text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    prefix text := 'shardwire.key_' || substring(id FROM '^[0-9a-f]+$');
    statement text;
    owners regrole[];
    owner regrole;
BEGIN
    PERFORM shardwire.demand_secret(secret);
    DELETE FROM shardwire.outbox WHERE xact = pg_current_xact_id_if_assigned() AND key = id;
    IF FOUND AND to_regproc(prefix || '_find') IS NOT NULL THEN
        RAISE object_in_use USING MESSAGE = 'cannot change a foreign key because it has pending trigger events';
    END IF;
    -- Postgres enforces a foreign key again if it stays. The trigger's argument is its name.
    FOR statement IN
        SELECT format('ALTER TABLE ONLY %s ENABLE TRIGGER %I', native.tgrelid::regclass, native.tgname)
        FROM pg_depend JOIN pg_trigger own ON own.oid = objid
        JOIN pg_constraint c ON conrelid = own.tgrelid
         AND convert_to(conname, getdatabaseencoding()) || '\x00'::bytea = own.tgargs
        JOIN pg_trigger native ON native.tgconstraint IN (SELECT shardwire.with_derived(c.oid)) AND native.tgenabled = 'D'
        WHERE refclassid = 'pg_proc'::regclass AND refobjid = to_regproc(prefix || '_capture') AND own.tgparentid = 0
    LOOP
        EXECUTE statement;
    END LOOP;
    SELECT 'DROP FUNCTION ' || string_agg(prefix || suffix, ', ') || ' CASCADE', array_agg(DISTINCT proowner)
    INTO statement, owners
    FROM unnest('{_capture, _apply, _act, _owner_act, _find, _parent_capture, _parent_apply}'::text[]) suffix
    JOIN pg_proc ON oid = to_regproc(prefix || suffix);
    EXECUTE concat(statement,
        format('; DROP TABLE IF EXISTS %1$s_claims; DROP TYPE IF EXISTS %1$s_change, %1$s_parent, %1$s', prefix));
    -- A right that is left over would keep the role from being dropped.
    FOR owner IN
        SELECT DISTINCT grantee FROM pg_proc p, aclexplode(proacl)
        WHERE p.oid = 'shardwire.post'::regproc AND grantee <> proowner AND grantee = ANY (owners::oid[])
          AND NOT EXISTS (SELECT FROM pg_proc WHERE proname LIKE 'key\_%' AND pronamespace = p.pronamespace
                                                AND pg_has_role(proowner, grantee, 'USAGE')
                                                AND NOT (SELECT rolsuper FROM pg_roles WHERE oid = proowner))
    LOOP
        EXECUTE format('REVOKE EXECUTE ON FUNCTION shardwire.post, shardwire.forget, shardwire.divert, shardwire.pending_actions
                        FROM %s', owner);
    END LOOP;
END $$;

-- Runs the script that creates a key's objects, unless the same one made those that exist. Returns whether it did.
CREATE OR REPLACE FUNCTION shardwire.renew_key(secret text, id text, script text, is_intact boolean) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    digest text := encode(sha256(convert_to(script, 'UTF8')), 'hex');
BEGIN
    IF is_intact AND obj_description(to_regtype('shardwire.key_' || id), 'pg_type') = digest THEN
        RETURN false;
    END IF;
    PERFORM shardwire.drop_key(secret, id);
    EXECUTE script;
    EXECUTE format('COMMENT ON TYPE shardwire.key_%s IS %L', id, digest);
    -- Routers that know nothing of these keys read only format 1.
    UPDATE shardwire.identity SET format = 2 WHERE format < 2;
    RETURN true;
END $$;

SELECT shardwire.make_private('FUNCTION', 'shardwire.' || name)
FROM unnest('{post, forget, divert, guard_outbox, make_private, hand_over, create_function, renew_key}'::text[]) name;
GRANT EXECUTE ON FUNCTION shardwire.violation, shardwire.demand_all_rows, shardwire.with_partitions, shardwire.drop_key TO PUBLIC;

-- `missing` has the values of the child's columns, unless some of those are NULL.
CREATE OR REPLACE FUNCTION shardwire.orphan_violation(
    child regclass, columns name[], parent regclass, constraint_name text, missing text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    mixed text := 'MATCH FULL does not allow mixing of null and nonnull key values.';
    absent text := format('is not present in table "%s".', (SELECT relname FROM pg_class WHERE oid = parent));
BEGIN
    PERFORM shardwire.violation('23503',
        format('insert or update on table "%s" violates foreign key constraint "%s"', relname, constraint_name),
        coalesce('Key (' || array_to_string(columns, ', ') || ')=(' || missing || ') ' || absent, mixed),
        CASE WHEN missing IS NULL THEN mixed ELSE 'Key ' || absent END, child, columns, child, constraint_name)
    FROM pg_class WHERE oid = child;
END $$;

CREATE OR REPLACE FUNCTION shardwire.referenced_violation(
    child regclass, parent regclass, columns name[], constraint_name text, removed text, is_restricted boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    has_own_code boolean := is_restricted AND current_setting('server_version_num')::integer >= 180000;
    child_name name := relname FROM pg_class WHERE oid = child;
    referenced text := format('is %sreferenced from table "%s".', CASE WHEN NOT has_own_code THEN 'still ' END, child_name);
BEGIN
    -- Postgres has a constraint of its own for each partition of the parent.
    constraint_name := coalesce((
        SELECT derived.conname FROM pg_constraint own, pg_constraint derived
        WHERE own.conrelid = child AND own.conname = constraint_name AND derived.conrelid = child AND derived.confrelid = parent
          AND derived.oid IN (SELECT shardwire.with_derived(own.oid))), constraint_name);
    PERFORM shardwire.violation(CASE WHEN has_own_code THEN '23001' ELSE '23503' END,
        format('update or delete on table "%s" violates %sforeign key constraint "%s" on table "%s"',
               relname, CASE WHEN has_own_code THEN 'RESTRICT setting of ' END, constraint_name, child_name),
        format('Key (%s)=(%s) %s', array_to_string(columns, ', '), removed, referenced), 'Key ' || referenced,
        parent, columns, child, constraint_name)
    FROM pg_class WHERE oid = parent;
END $$;

-- The partition in which these columns may have these values, or else the table. They include the partition key.
CREATE OR REPLACE FUNCTION shardwire.partition_with(root regclass, columns name[], value anyelement) RETURNS regclass
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    part regclass;
    fits boolean;
BEGIN
    FOR part IN SELECT relid FROM pg_partition_tree(root) WHERE isleaf AND relid <> root LOOP
        EXECUTE format('SELECT %s FROM (SELECT ($1).*) parent (%s)', coalesce(pg_get_partition_constraintdef(part), 'true'),
                       (SELECT string_agg(quote_ident(name), ', ') FROM unnest(columns) name))
        INTO fits USING value;
        IF fits THEN
            RETURN part;
        END IF;
    END LOOP;
    RETURN root;
-- The values have lost their domains, which a hash partition insists on.
EXCEPTION WHEN invalid_parameter_value OR undefined_column THEN
    RETURN root;
END $$;

-- The user's triggers that an action fires on a table, and that run with the rights of whoever fires them.
CREATE OR REPLACE FUNCTION shardwire.invoker_triggers(child oid, deletes boolean)
RETURNS TABLE (name name, is_before boolean, source text) LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT tgname, tgtype & 2 <> 0, prosrc FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid
    WHERE tgrelid IN (SELECT shardwire.with_partitions(child)) AND NOT tgisinternal AND NOT prosecdef AND tgenabled <> 'D'
      AND tgtype & CASE WHEN deletes THEN 8 ELSE 16 END <> 0
$$;

-- An action runs as the table's owner, but before Postgres 18 its AFTER triggers run as the client. So the client runs
-- the action itself, if it may and nothing else would tell. `action` is as in pg_constraint.
CREATE OR REPLACE FUNCTION shardwire.acts_as_client(schema_name name, table_name name, action text, is_delete boolean)
RETURNS boolean LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deletes boolean := is_delete AND action = 'c';
    child oid;
BEGIN
    SELECT c.oid INTO child FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE current_setting('server_version_num')::integer < 180000 AND action <> 'd'
      AND nspname = schema_name AND relname = table_name AND pg_get_userbyid(relowner) <> current_user
      AND NOT row_security_active(c.oid) AND has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
      AND has_table_privilege(c.oid, CASE WHEN deletes THEN 'DELETE' ELSE 'UPDATE' END);
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (SELECT FROM shardwire.invoker_triggers(child, deletes) WHERE is_before);
END $$;

-- Fails if the owner has run an AFTER trigger that asks for its role, where Postgres would have named the client.
CREATE OR REPLACE FUNCTION shardwire.demand_same_role(child regclass, deletes boolean) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    asking name;
BEGIN
    IF current_setting('server_version_num')::integer >= 180000
       OR current_user = coalesce(nullif(current_setting('role'), 'none'), session_user) THEN
        RETURN;
    END IF;
    -- The router chooses the role of the triggers that it runs.
    SELECT name INTO asking FROM shardwire.invoker_triggers(child, deletes)
    WHERE NOT is_before AND source ~* '\m(current_user|current_role)\M' AND source !~ 'shardwire\.note_firing';
    IF FOUND THEN
        RAISE feature_not_supported USING
            MESSAGE = format('an action of a foreign key across shards would run trigger "%s" on %s as the table''s owner', asking, child),
            HINT = 'Have the trigger use session_user, or change the referencing rows first.';
    END IF;
END $$;

GRANT EXECUTE ON FUNCTION shardwire.orphan_violation, shardwire.referenced_violation, shardwire.partition_with,
    shardwire.invoker_triggers, shardwire.acts_as_client, shardwire.demand_same_role, shardwire.with_derived TO PUBLIC;
