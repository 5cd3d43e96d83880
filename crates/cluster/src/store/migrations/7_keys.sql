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
        EXECUTE format('GRANT EXECUTE ON FUNCTION shardwire.post, shardwire.forget, shardwire.divert TO %s', owner);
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

-- Raises Postgres's error for a key. The values are shown only to a role that may read those of `shown`.
CREATE OR REPLACE FUNCTION shardwire.violation(
    code text, message text, detail text, shown regclass, constrained regclass, constraint_name text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    client name := coalesce(nullif(current_setting('role'), 'none'), session_user);
    schema_name name;
    table_name name;
BEGIN
    SELECT nspname, relname INTO schema_name, table_name
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = constrained;
    IF (SELECT has_table_privilege(client, oid, 'SELECT')
               AND NOT (relrowsecurity AND (relforcerowsecurity OR NOT pg_has_role(client, relowner, 'USAGE')))
        FROM pg_class WHERE oid = shown) THEN
        RAISE USING ERRCODE = code, MESSAGE = message, DETAIL = detail, SCHEMA = schema_name, TABLE = table_name,
            CONSTRAINT = constraint_name;
    END IF;
    RAISE USING ERRCODE = code, MESSAGE = message, SCHEMA = schema_name, TABLE = table_name, CONSTRAINT = constraint_name;
END $$;

-- A scan under an old snapshot would miss the rows that were committed since.
CREATE OR REPLACE FUNCTION shardwire.demand_all_rows(scanned regclass, purpose text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('transaction_isolation') NOT LIKE 'read%' AND pg_relation_size(scanned) > 0 THEN
        RAISE feature_not_supported USING
            MESSAGE = format('%s must see every row of table %s on all shards, which a snapshot does not', purpose, scanned),
            HINT = 'Do it in a READ COMMITTED transaction.';
    END IF;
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
    IF shardwire.forget(id) AND to_regproc(prefix || '_find') IS NOT NULL THEN
        RAISE object_in_use USING MESSAGE = 'cannot change a foreign key because it has pending trigger events';
    END IF;
    -- Postgres enforces a foreign key again if it stays. The trigger's argument is its name.
    FOR statement IN
        SELECT format('ALTER TABLE %s ENABLE TRIGGER %I', native.tgrelid::regclass, native.tgname)
        FROM pg_depend JOIN pg_trigger own ON own.oid = objid
        JOIN pg_constraint c ON conrelid = own.tgrelid
         AND convert_to(conname, getdatabaseencoding()) || '\x00'::bytea = own.tgargs
        JOIN pg_trigger native ON native.tgconstraint = c.oid AND native.tgenabled = 'D'
        WHERE refclassid = 'pg_proc'::regclass AND refobjid = to_regproc(prefix || '_capture')
    LOOP
        EXECUTE statement;
    END LOOP;
    SELECT 'DROP FUNCTION ' || string_agg(prefix || suffix, ', ') || ' CASCADE', array_agg(DISTINCT proowner)
    INTO statement, owners
    FROM unnest('{_capture, _apply, _act, _find, _parent_capture, _parent_apply}'::text[]) suffix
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
        EXECUTE format('REVOKE EXECUTE ON FUNCTION shardwire.post, shardwire.forget, shardwire.divert FROM %s', owner);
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

-- A unique index. Each value has an owner shard, whose table of claims has a row for it with the shard that holds it.
-- Returns whether that table is new, and must be filled.
CREATE OR REPLACE FUNCTION shardwire.install_unique(
    secret text, id text, schema_name name, index_name name, here integer, shards integer, rebuild boolean)
RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET DateStyle = ISO
SET IntervalStyle = iso_8601 SET TimeZone = UTC SET extra_float_digits = 3 SET bytea_output = hex
SET quote_all_identifiers = off SET client_min_messages = warning AS $install$
DECLARE
    prefix text := 'shardwire.key_' || substring(id FROM '^[0-9a-f]+$');
    index record;
    part record;
    owner_of text;
    value_of text;
    is_claimed text;
    deferral text;
    script text;
    statement text;
BEGIN
    PERFORM shardwire.demand_secret(secret);
    SELECT i.*, indrelid::regclass AS tab, t.relname, t.relowner::regrole AS owner, amname,
           pg_get_expr(indpred, indrelid) AS predicate,
           coalesce((SELECT condeferred FROM pg_constraint
                     WHERE conrelid = indrelid AND conindid = indexrelid AND contype IN ('p', 'u')), false) AS is_deferred
    INTO STRICT index
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace JOIN pg_am a ON a.oid = c.relam
    JOIN pg_index i ON indexrelid = c.oid JOIN pg_class t ON t.oid = indrelid
    WHERE nspname = schema_name AND c.relname = index_name;
    IF index.amname <> 'btree' THEN
        RAISE feature_not_supported USING HINT = 'Add the shard key to it, so that it holds within each key.',
            MESSAGE = format('unique index "%s" is not a B-tree, so it cannot be enforced across shards', index_name);
    END IF;

    SELECT string_agg(format('c%s %s', n, format_type(type, -1)), ', ' ORDER BY n) AS fields,
           string_agg('c' || n, ', ' ORDER BY n) AS names,
           string_agg('(v).c' || n, ', ' ORDER BY n) AS values,
           string_agg(format('coalesce(concat((v).c%1$s) || CASE WHEN num_nulls((v).c%1$s) = 0 THEN '''' END, ''null'')', n),
                      ' || '', '' || ' ORDER BY n) AS shown_values,
           string_agg(pg_get_indexdef(index.indexrelid, n, true), ', ' ORDER BY n) AS shown_names,
           string_agg(expression, ', ' ORDER BY n) AS expressions,
           string_agg('ROW_.' || expression, ', ' ORDER BY n) AS columns,
           string_agg(format('c%s %s %s', n, format_type(type, -1), collation_sql), ', ' ORDER BY n) AS stored,
           string_agg(format('c%s %s.%I', n, opcnamespace::regnamespace, opcname), ', ' ORDER BY n) AS indexed,
           string_agg('(' || shardwire.comparison(amopopr, 'claim.c' || n, type, '(v).c' || n, type)
                      || CASE WHEN index.indnullsnotdistinct
                              THEN format(' OR claim.c%1$s IS NULL AND (v).c%1$s IS NULL', n) ELSE '' END || ')',
                      ' AND ' ORDER BY n) AS is_equal,
           string_agg('(v).c' || n, ', ' ORDER BY n) FILTER (WHERE is_hashed) AS hashed,
           count(*) = 1 AND bool_and(is_hashed AND type = ANY ('{int2, int4, int8}'::regtype[])) AS is_number
    INTO part
    FROM generate_series(1, index.indnkeyatts) n
    JOIN pg_attribute a ON a.attrelid = index.indexrelid AND a.attnum = n
    JOIN pg_opclass o ON o.oid = index.indclass[n - 1]
    JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 3)
    LEFT JOIN pg_collation c ON c.oid = index.indcollation[n - 1],
    LATERAL (SELECT shardwire.base_type(CASE a.atttypid WHEN 'cstring'::regtype THEN 'name'::regtype ELSE a.atttypid END),
                    pg_get_indexdef(index.indexrelid, n, false),
                    'COLLATE ' || c.collnamespace::regnamespace || '.' || quote_ident(collname))
        AS described (type, expression, collation_sql),
    -- Values that the index takes as equal must hash alike on every shard. Other columns have no say in the owner.
    LATERAL (SELECT coalesce(collisdeterministic, true)
                    AND (amopopr < 16384 AND type = ANY ('{bool, int2, int4, int8, numeric, text, varchar, name, bytea,
                                                           uuid, date, timestamp, timestamptz}'::regtype[])
                             AND opcintype <> 'bpchar'::regtype
                         OR opcdefault AND opcintype = type
                             AND (SELECT typname IN ('bpchar', 'citext') FROM pg_type WHERE oid = type))) AS hashing (is_hashed);

    owner_of := CASE
        -- The shard whose sequence gives out this number.
        WHEN part.is_number THEN format('coalesce(((v).c1 %% %1$s + %2$s) %% %1$s, 0)::int4', shards, 2 * shards - 1)
        WHEN part.hashed IS NULL THEN '0'
        ELSE format('((hash_record_extended(ROW(%s), 0) & 2147483647) %% %s)::int4', part.hashed, shards) END;
    value_of := CASE WHEN index.indexprs IS NULL AND index.indpred IS NULL THEN 'ROW(%2$s)::' || prefix
        ELSE format('(SELECT ROW(%s)::%s FROM (SELECT %%1$s.*) %s WHERE %s)', replace(part.expressions, '%', '%%'), prefix,
                    replace(quote_ident(index.relname), '%', '%%'), replace(coalesce(index.predicate, 'true'), '%', '%%')) END;
    is_claimed := CASE WHEN index.indnullsnotdistinct THEN 'num_nulls(v) = 0' ELSE 'v IS NOT NULL' END;
    deferral := format('%L, %L', CASE WHEN NOT index.indimmediate THEN index_name END, index.is_deferred);

    script := format($script$
        CREATE TYPE %1$s AS (%2$s);
        CREATE TABLE %1$s_claims (%3$s, shard integer NOT NULL);
        CREATE UNIQUE INDEX ON %1$s_claims (%4$s) %5$s;
        SELECT shardwire.hand_over('TABLE', '%1$s_claims', %6$L);
        SELECT shardwire.create_function('%1$s_capture', '() RETURNS trigger SET search_path = pg_catalog, pg_temp', %7$L, %6$L);
        SELECT shardwire.create_function('%1$s_apply', '(secret text, step text, source integer, entries json)
            RETURNS SETOF text SET search_path = pg_catalog, pg_temp SET row_security = off', %8$L, %6$L);
        CREATE TRIGGER shardwire_%9$s AFTER INSERT OR UPDATE OR DELETE ON %10$s FOR EACH ROW EXECUTE FUNCTION %1$s_capture();
        CREATE TRIGGER shardwire_%9$s_truncate AFTER TRUNCATE ON %10$s EXECUTE FUNCTION %1$s_capture();
        -- Triggers fire in the order of their names, and this one must see what the others made of the row.
        CREATE TRIGGER "~shardwire_%9$s" BEFORE INSERT ON %10$s FOR EACH ROW
        WHEN (current_setting('shardwire.conflicts', true) = 'on') EXECUTE FUNCTION %1$s_capture();
        $script$,
        prefix, part.fields, part.stored, part.indexed, CASE WHEN index.indnullsnotdistinct THEN 'NULLS NOT DISTINCT' END,
        index.owner,
        format($body$
            #variable_conflict use_column
            DECLARE
                v %1$s;
                before %1$s;
                after %1$s;
                owner integer;
            BEGIN
                IF TG_OP = 'TRUNCATE' THEN
                    TRUNCATE %1$s_claims;
                    PERFORM shardwire.forget(%2$L);
                    RETURN NULL;
                END IF;
                IF TG_OP <> 'INSERT' THEN
                    before := %3$s;
                END IF;
                IF TG_OP <> 'DELETE' THEN
                    after := %4$s;
                END IF;
                IF TG_WHEN = 'BEFORE' THEN
                    IF pg_trigger_depth() > 1 THEN
                        RETURN NEW;
                    END IF;
                    RETURN CASE WHEN NOT shardwire.divert(%2$L, shardwire.portable_text(after), NEW) THEN NEW END;
                ELSIF record_image_eq(before, after) THEN
                    RETURN NULL;
                ELSIF TG_OP = 'INSERT' AND current_setting('shardwire.forwarding', true) = 'on' AND pg_trigger_depth() = 1 THEN
                    RAISE SQLSTATE 'SW001' USING MESSAGE = 'the conflicting row is gone';
                END IF;
                v := before;
                IF %5$s THEN
                    owner := %6$s;
                    IF owner = %7$s AND %8$L THEN
                        DELETE FROM %1$s_claims claim WHERE %9$s AND shard = %7$s;
                    END IF;
                    IF NOT FOUND THEN
                        PERFORM shardwire.post(%2$L, 'release', owner, shardwire.portable_text(v), %10$s);
                    END IF;
                END IF;
                v := after;
                IF %5$s THEN
                    owner := %6$s;
                    -- Another shard may release the value in this same statement, so a conflict is left to the router.
                    IF owner = %7$s AND %8$L AND current_setting('transaction_isolation') = 'read committed' THEN
                        INSERT INTO %1$s_claims VALUES (%11$s, %7$s) ON CONFLICT DO NOTHING;
                        IF FOUND THEN
                            RETURN NULL;
                        END IF;
                    END IF;
                    PERFORM shardwire.post(%2$L, 'claim', owner, shardwire.portable_text(v), %10$s);
                END IF;
                RETURN NULL;
            END $body$,
            prefix, id,
            format(value_of, 'OLD', regexp_replace(part.columns, '(^|, )ROW_\.', '\1OLD.', 'g')),
            format(value_of, 'NEW', regexp_replace(part.columns, '(^|, )ROW_\.', '\1NEW.', 'g')),
            is_claimed, owner_of, here, index.indimmediate, part.is_equal, deferral, part.values),
        format($body$
            #variable_conflict use_column
            DECLARE
                v %1$s;
                entry text;
            BEGIN
                PERFORM shardwire.check_secret(secret);
                IF step = 'fill' THEN
                    PERFORM shardwire.demand_all_rows(%2$L, 'a new unique index');
                    IF pg_relation_size(%2$L) = 0 THEN
                        RETURN;
                    END IF;
                    PERFORM shardwire.post(%3$L, 'claim', %4$s, shardwire.portable_text(v), NULL, false)
                    FROM (SELECT ROW(%5$s)::%1$s FROM ONLY %2$s WHERE %6$s OFFSET 0) AS stored (v) WHERE %7$s;
                ELSIF step = 'claim' THEN
                    BEGIN
                        FOR entry IN SELECT json_array_elements_text(entries) LOOP
                            v := entry::%1$s;
                            INSERT INTO %1$s_claims VALUES (%8$s, source);
                        END LOOP;
                    EXCEPTION WHEN unique_violation THEN
                        PERFORM shardwire.violation('23505', %9$L, %10$L || %11$s || ') already exists.', %2$L, %2$L, %12$L);
                    END;
                ELSIF step = 'try_claim' THEN
                    FOR entry IN SELECT json_array_elements_text(entries) LOOP
                        v := entry::%1$s;
                        INSERT INTO %1$s_claims VALUES (%8$s, source) ON CONFLICT DO NOTHING;
                        IF NOT FOUND THEN
                            RETURN NEXT entry;
                        END IF;
                    END LOOP;
                ELSIF step = 'holder' THEN
                    FOR entry IN SELECT json_array_elements_text(entries) LOOP
                        v := entry::%1$s;
                        RETURN NEXT (SELECT shard::text FROM %1$s_claims claim WHERE %13$s);
                    END LOOP;
                ELSIF step = 'release' THEN
                    FOR entry IN SELECT json_array_elements_text(entries) LOOP
                        v := entry::%1$s;
                        FOR attempt IN 1..2 LOOP
                            DELETE FROM %1$s_claims claim WHERE %13$s AND shard = source;
                            EXIT WHEN FOUND;
                            IF current_setting('transaction_isolation') NOT LIKE 'read%%' THEN
                                RAISE serialization_failure USING MESSAGE = 'could not serialize access due to concurrent update';
                            END IF;
                            PERFORM shardwire.await_prepared('%1$s_claims');
                        END LOOP;
                    END LOOP;
                -- The number and a checksum of the claims that this shard's rows need, and of those that it keeps.
                ELSIF step = 'checksums' THEN
                    RETURN QUERY
                    SELECT concat(count(*), ' ', coalesce(sum(hashtextextended(concat(%4$s, ' ', %14$s, shardwire.portable_text(v)), 0)), 0))
                    FROM (SELECT ROW(%5$s)::%1$s FROM ONLY %2$s WHERE %6$s OFFSET 0) AS stored (v) WHERE %7$s
                    UNION ALL
                    SELECT concat(count(*), ' ', coalesce(sum(hashtextextended(
                        concat(%14$s, ' ', shard, shardwire.portable_text(ROW(%15$s)::%1$s)), 0)), 0))
                    FROM %1$s_claims;
                END IF;
            END $body$,
            prefix, index.tab, id, owner_of, part.expressions, coalesce(index.predicate, 'true'), is_claimed, part.values,
            format('duplicate key value violates unique constraint "%s"', index_name),
            format('Key (%s)=(', part.shown_names), part.shown_values, index_name, part.is_equal, here, part.names),
        id, index.tab);

    rebuild := shardwire.renew_key(secret, id, script, NOT rebuild AND 3 = (
        SELECT count(*) FROM pg_trigger WHERE tgrelid = index.tab AND tgfoid = to_regproc(prefix || '_capture')));
    -- Like the index itself, they hold under any session_replication_role, and whatever triggers the user disables.
    FOR statement IN
        SELECT format('ALTER TABLE %s ENABLE ALWAYS TRIGGER %I', index.tab, tgname) FROM pg_trigger
        WHERE tgrelid = index.tab AND tgfoid = to_regproc(prefix || '_capture') AND tgenabled <> 'A'
    LOOP
        EXECUTE statement;
    END LOOP;
    RETURN rebuild;
END $install$;

-- A foreign key. It stays in the catalog as the user wrote it, but the triggers by which Postgres enforces it on one
-- shard are disabled. `shard_key` is the column of the referencing table that no action may change.
CREATE OR REPLACE FUNCTION shardwire.install_foreign_key(
    secret text, id text, schema_name name, table_name name, constraint_name name, shard_key name)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
SET client_min_messages = warning AS $install$
DECLARE
    prefix text := 'shardwire.key_' || substring(id FROM '^[0-9a-f]+$');
    key record;
    part record;
    deferral text;
    needs_parent text;
    actions text[];
    script text;
    statement text;
BEGIN
    PERFORM shardwire.demand_secret(secret);
    SELECT k.*, conrelid::regclass AS child, confrelid::regclass AS parent, p.relname AS parent_name,
           c.relowner::regrole AS child_owner, p.relowner::regrole AS parent_owner,
           EXISTS (SELECT FROM pg_class t JOIN pg_roles r ON r.oid = relowner WHERE t.oid IN (conrelid, confrelid)
                   AND relrowsecurity AND relforcerowsecurity AND NOT (rolsuper OR rolbypassrls)) AS hides_rows,
           (SELECT indisexclusion FROM pg_index WHERE indexrelid = conindid) AS has_period
    INTO STRICT key
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace JOIN pg_constraint k ON conrelid = c.oid
    JOIN pg_class p ON p.oid = confrelid
    WHERE nspname = schema_name AND c.relname = table_name AND conname = constraint_name;
    statement := format('foreign key "%s" of table "%s" cannot be enforced across shards', constraint_name, table_name);
    IF NOT shardwire.is_superuser() THEN
        RAISE feature_not_supported USING MESSAGE = statement || ': the owner of the shardwire schema is no superuser',
            HINT = 'Make the role in the shards'' URLs a superuser, or refer from shard key to shard key in one colo.';
    ELSIF key.hides_rows THEN
        RAISE feature_not_supported USING MESSAGE = statement || ': forced row security hides rows from a table''s owner',
            HINT = 'Give the owners of both tables BYPASSRLS, and connect the application as another role.';
    ELSIF key.has_period THEN
        RAISE feature_not_supported USING MESSAGE = statement || ': it has a PERIOD',
            HINT = 'Refer from shard key to shard key in one colo.';
    END IF;

    SELECT string_agg(format('c%s %s', n, format_type(child_type, -1)), ', ' ORDER BY n) AS child_fields,
           string_agg(format('c%s %s', n, format_type(parent_type, -1)), ', ' ORDER BY n) AS parent_fields,
           string_agg(format('OLD.%I', c.attname), ', ' ORDER BY n) AS old_child,
           string_agg(format('NEW.%I', c.attname), ', ' ORDER BY n) AS new_child,
           string_agg(format('child.%I', c.attname), ', ' ORDER BY n) AS stored_child,
           string_agg(format('OLD.%I', p.attname), ', ' ORDER BY n) AS old_parent,
           string_agg(format('NEW.%I', p.attname), ', ' ORDER BY n) AS new_parent,
           string_agg(c.attname, ', ' ORDER BY n) AS child_names,
           string_agg(p.attname, ', ' ORDER BY n) AS parent_names,
           string_agg('(v).c' || n, ', ' ORDER BY n) AS values,
           string_agg('(p).c' || n, ', ' ORDER BY n) AS parent_values,
           -- `v` is a value of the child, and `p` one of the parent.
           string_agg(shardwire.comparison(key.conpfeqop[n], format('parent.%I', p.attname), parent_type, '(v).c' || n, child_type),
                      ' AND ' ORDER BY n) AS is_parent,
           string_agg(shardwire.comparison(key.conppeqop[n], format('parent.%I', p.attname), parent_type, '(p).c' || n, parent_type),
                      ' AND ' ORDER BY n) AS is_replacement,
           string_agg(shardwire.comparison(key.conpfeqop[n], '(p).c' || n, parent_type, format('child.%I', c.attname), child_type)
                      || coalesce(collation_sql, ''), ' AND ' ORDER BY n) AS is_child,
           string_agg('(' || shardwire.comparison(key.conffeqop[n], format('child.%I', c.attname), child_type, '(v).c' || n, child_type)
                      || CASE key.confmatchtype WHEN 'f'
                         THEN format(' OR child.%I IS NULL AND (v).c%s IS NULL', c.attname, n) ELSE '' END || ')',
                      ' AND ' ORDER BY n) AS has_value,
           string_agg(format('%I = (change.after).c%s', c.attname, n), ', ' ORDER BY n) AS cascade,
           string_agg(format('%I = NULL', c.attname), ', ') AS nulls,
           string_agg(format('%I = DEFAULT', c.attname), ', ') AS defaults,
           string_agg(format('%I = NULL', c.attname), ', ') FILTER (WHERE is_cleared) AS cleared_nulls,
           string_agg(format('%I = DEFAULT', c.attname), ', ') FILTER (WHERE is_cleared) AS cleared_defaults,
           bool_or(c.attname = shard_key) AS updates_key,
           bool_or(c.attname = shard_key AND is_cleared) AND key.confdeltype <> 'c' AS clears_key,
           count(*) AS width
    INTO part
    FROM generate_series(1, cardinality(key.conkey)) n
    JOIN pg_attribute c ON c.attrelid = key.child AND c.attnum = key.conkey[n]
    JOIN pg_attribute p ON p.attrelid = key.parent AND p.attnum = key.confkey[n],
    LATERAL (SELECT shardwire.base_type(c.atttypid), shardwire.base_type(p.atttypid),
                    c.attnum = ANY (coalesce(key.confdelsetcols, key.conkey)),
                    (SELECT format(' COLLATE %s.%I', collnamespace::regnamespace, collname) FROM pg_collation
                     WHERE oid = p.attcollation AND NOT collisdeterministic))
        AS described (child_type, parent_type, is_cleared, collation_sql);

    deferral := format('%L, %L', CASE WHEN key.condeferrable THEN constraint_name END, key.condeferred);
    needs_parent := format('num_nulls(%s) < %s', part.values, CASE key.confmatchtype WHEN 'f' THEN part.width ELSE 1 END);
    -- What is posted for the parent's old value, on a delete and on an update.
    SELECT array_agg(concat(
        CASE WHEN action IN ('c', 'n', 'd') THEN format(
            'PERFORM shardwire.post(%L, %L, NULL, shardwire.portable_text(ROW(before, after)), NULL, false);', id, step) END,
        CASE WHEN action IN ('a', 'd', 'r') THEN format(
            'PERFORM shardwire.post(%L, %L, NULL, shardwire.portable_text(before), %s);', id,
            CASE action WHEN 'r' THEN 'restricted' ELSE 'removed' END,
            CASE action WHEN 'a' THEN deferral ELSE 'NULL, false' END) END) ORDER BY step)
    || array_agg(format(
        CASE WHEN moves THEN 'SELECT FROM ONLY %1$s child, pg_catalog.unnest($1) change (p, after) WHERE %3$s LIMIT 1'
             WHEN assigned IS NULL THEN 'DELETE FROM ONLY %1$s child USING pg_catalog.unnest($1) change (p, after) WHERE %3$s'
             ELSE 'UPDATE ONLY %1$s child SET %2$s FROM pg_catalog.unnest($1) change (p, after) WHERE %3$s' END,
        key.child, assigned, replace(part.is_child, '(p).c', '(change.p).c')) ORDER BY step)
    INTO actions
    FROM (VALUES ('deleted', key.confdeltype, part.clears_key,
                  CASE key.confdeltype WHEN 'n' THEN part.cleared_nulls WHEN 'd' THEN part.cleared_defaults END),
                 ('updated', key.confupdtype, part.updates_key,
                  CASE key.confupdtype WHEN 'n' THEN part.nulls WHEN 'd' THEN part.defaults ELSE part.cascade END))
        AS events (step, action, moves, assigned);

    script := format($script$
        CREATE TYPE %1$s AS (%2$s);
        CREATE TYPE %1$s_parent AS (%3$s);
        CREATE TYPE %1$s_change AS (before %1$s_parent, after %1$s_parent);
        SELECT shardwire.create_function('%1$s_find', '(v %1$s) RETURNS boolean %4$s', %7$L, %6$L);
        GRANT EXECUTE ON FUNCTION %1$s_find TO %5$s;
        SELECT shardwire.create_function('%1$s_capture', '() RETURNS trigger %4$s', %8$L, %5$L);
        SELECT shardwire.create_function('%1$s_parent_capture', '() RETURNS trigger %4$s', %9$L, %6$L);
        SELECT shardwire.create_function('%1$s_apply', '%13$s %4$s', %10$L, %5$L);
        SELECT shardwire.create_function('%1$s_parent_apply', '%13$s %4$s', %11$L, %6$L);
        -- It fires the user's triggers, which need the client's settings. So it has none, and qualifies every name.
        SELECT shardwire.create_function('%1$s_act', '%13$s', %12$L, %5$L);
        CREATE TRIGGER shardwire_%14$s AFTER INSERT OR UPDATE ON %15$s FOR EACH ROW EXECUTE FUNCTION %1$s_capture(%17$L);
        CREATE TRIGGER shardwire_%14$s_parent AFTER UPDATE OR DELETE ON %16$s
        FOR EACH ROW EXECUTE FUNCTION %1$s_parent_capture();
        $script$,
        prefix, part.child_fields, part.parent_fields, 'SET search_path = pg_catalog, pg_temp SET row_security = off',
        key.child_owner, key.parent_owner,
        format($body$
            #variable_conflict use_variable
            BEGIN
                PERFORM FROM ONLY %s parent WHERE %s FOR KEY SHARE;
                RETURN FOUND;
            END $body$, key.parent, part.is_parent),
        format($body$
            DECLARE
                v %1$s := ROW(%2$s);
            BEGIN
                IF TG_OP = 'UPDATE' AND record_image_eq(ROW(%3$s)::%1$s, v) OR NOT %4$s THEN
                    RETURN NULL;
                END IF;
                -- A deferred check must not lock the parent before its time.
                IF NOT %5$L::boolean THEN
                    IF %1$s_find(v) THEN
                        RETURN NULL;
                    END IF;
                END IF;
                PERFORM shardwire.post(%6$L, 'reference', NULL, shardwire.portable_text(v), %7$s);
                RETURN NULL;
            END $body$, prefix, part.new_child, part.old_child, needs_parent, key.condeferred, id, deferral),
        format($body$
            DECLARE
                before %1$s_parent := ROW(%2$s);
                after %1$s_parent;
            BEGIN
                IF NOT before IS NOT NULL THEN
                    RETURN NULL;
                -- A row that moves to another shard is not acted on, but must turn up there.
                ELSIF TG_OP = 'DELETE' AND current_setting('shardwire.moving', true) = 'on' THEN
                    PERFORM shardwire.post(%6$L, 'removed', NULL, shardwire.portable_text(before), NULL, false);
                    RETURN NULL;
                ELSIF TG_OP = 'DELETE' THEN
                    %4$s
                    RETURN NULL;
                END IF;
                after := ROW(%3$s);
                IF NOT record_image_eq(before, after) THEN
                    %5$s
                END IF;
                RETURN NULL;
            END $body$, prefix, part.old_parent, part.new_parent, actions[1], actions[2], id),
        format($body$
            #variable_conflict use_variable
            DECLARE
                v %1$s;
                p %1$s_parent;
                entry text;
            BEGIN
                PERFORM shardwire.check_secret(secret);
                IF step = 'fill' THEN
                    PERFORM shardwire.demand_all_rows(%2$L, 'the validation of a foreign key');
                    FOR v IN SELECT %3$s FROM ONLY %2$s child LOOP
                        IF %4$s THEN
                            PERFORM shardwire.post(%5$L, 'reference', NULL, shardwire.portable_text(v), NULL, false);
                        END IF;
                    END LOOP;
                ELSIF step = 'values' THEN
                    FOR v IN SELECT DISTINCT %3$s FROM ONLY %2$s child LOOP
                        IF %4$s THEN
                            RETURN NEXT shardwire.portable_text(v);
                        END IF;
                    END LOOP;
                -- These values have no parent, which is an error unless their rows are gone too.
                ELSIF step = 'orphaned' THEN
                    PERFORM shardwire.await_prepared(%2$L);
                    FOR entry IN SELECT json_array_elements_text(entries) LOOP
                        v := entry::%1$s;
                        IF EXISTS (SELECT FROM ONLY %2$s child WHERE %6$s) THEN
                            PERFORM shardwire.violation('23503', %7$L, CASE WHEN v IS NOT NULL
                                THEN %8$L || concat_ws(', ', %9$s) || %10$L
                                ELSE 'MATCH FULL does not allow mixing of null and nonnull key values.' END, %2$L, %2$L, %11$L);
                        END IF;
                    END LOOP;
                ELSIF step = 'referenced' THEN
                    PERFORM shardwire.await_prepared(%2$L);
                    FOR entry IN SELECT json_array_elements_text(entries) LOOP
                        p := entry::%1$s_parent;
                        PERFORM FROM ONLY %2$s child WHERE %12$s LIMIT 1 FOR KEY SHARE;
                        IF FOUND THEN
                            RETURN NEXT entry;
                        END IF;
                    END LOOP;
                -- Where the children of these values are stored, and which transactions wrote them.
                ELSIF step IN ('versions', 'versions_of_changed') THEN
                    PERFORM shardwire.await_prepared(%2$L);
                    FOR entry IN SELECT json_array_elements_text(entries) LOOP
                        IF step = 'versions' THEN
                            p := entry::%1$s_parent;
                        ELSE
                            p := (entry::%1$s_change).before;
                        END IF;
                        RETURN QUERY SELECT concat_ws(' ', child.ctid, child.xmin, child.xmax) FROM ONLY %2$s child WHERE %12$s;
                    END LOOP;
                ELSIF step = 'unseen' THEN
                    FOR entry IN SELECT json_array_elements_text(entries) LOOP
                        IF NOT EXISTS (SELECT FROM ONLY %2$s child WHERE child.ctid = split_part(entry, ' ', 1)::tid)
                           AND shardwire.may_be_new(split_part(entry, ' ', 2)::xid, split_part(entry, ' ', 3)::xid) THEN
                            RAISE serialization_failure USING MESSAGE = 'could not serialize access due to concurrent update';
                        END IF;
                    END LOOP;
                ELSIF step = 'restricted' AND current_setting('server_version_num')::integer >= 180000 THEN
                    p := (entries ->> 0)::%1$s_parent;
                    PERFORM shardwire.violation('23001', %18$L, %14$L || concat_ws(', ', %15$s) || %19$L, %17$L, %2$L, %11$L);
                ELSIF step IN ('removed', 'restricted') THEN
                    p := (entries ->> 0)::%1$s_parent;
                    PERFORM shardwire.violation('23503', %13$L, %14$L || concat_ws(', ', %15$s) || %16$L, %17$L, %2$L, %11$L);
                END IF;
            END $body$,
            prefix, key.child, part.stored_child, needs_parent, id, part.has_value,
            format('insert or update on table "%s" violates foreign key constraint "%s"', table_name, constraint_name),
            format('Key (%s)=(', part.child_names), part.values, format(') is not present in table "%s".', key.parent_name),
            constraint_name, part.is_child,
            format('update or delete on table "%s" violates foreign key constraint "%s" on table "%s"',
                   key.parent_name, constraint_name, table_name),
            format('Key (%s)=(', part.parent_names), part.parent_values,
            format(') is still referenced from table "%s".', table_name), key.parent,
            format('update or delete on table "%s" violates RESTRICT setting of foreign key constraint "%s" on table "%s"',
                   key.parent_name, constraint_name, table_name),
            format(') is referenced from table "%s".', table_name)),
        -- Each step returns the values that have no row here.
        format($body$
            #variable_conflict use_variable
            DECLARE
                v %1$s;
                p %1$s_parent;
                entry text;
            BEGIN
                PERFORM shardwire.check_secret(secret);
                IF step <> 'find' THEN
                    PERFORM shardwire.await_prepared(%2$L);
                END IF;
                FOR entry IN SELECT json_array_elements_text(entries) LOOP
                    IF step = 'find_replacement' THEN
                        p := entry::%1$s_parent;
                        PERFORM FROM ONLY %2$s parent WHERE %3$s FOR KEY SHARE;
                    ELSIF step = 'look' THEN
                        v := entry::%1$s;
                        PERFORM FROM ONLY %2$s parent WHERE %4$s;
                    ELSE
                        PERFORM WHERE %1$s_find(entry::%1$s);
                    END IF;
                    IF NOT FOUND THEN
                        RETURN NEXT entry;
                    END IF;
                END LOOP;
            END $body$, prefix, key.parent, part.is_replacement, part.is_parent),
        format($body$
            DECLARE
                is_delete pg_catalog.bool := step OPERATOR(pg_catalog.=) 'deleted';
                changed pg_catalog.int8;
            BEGIN
                PERFORM shardwire.check_secret(secret), shardwire.await_prepared(%2$L::pg_catalog.regclass);
                EXECUTE CASE WHEN is_delete THEN %3$L ELSE %4$L END
                USING ARRAY(SELECT entry::%1$s_change FROM pg_catalog.json_array_elements_text(entries) entry);
                GET DIAGNOSTICS changed = ROW_COUNT;
                IF changed OPERATOR(pg_catalog.>) 0 AND (is_delete AND %5$L OR NOT is_delete AND %6$L) THEN
                    RAISE feature_not_supported USING MESSAGE = %7$L,
                        HINT = 'Update or delete the referencing rows first, in the same transaction.';
                END IF;
            END $body$, prefix, key.child, actions[3], actions[4],
            coalesce(part.clears_key, false), coalesce(part.updates_key, false),
            format('the action of foreign key "%s" would change the shard key "%s" of table "%s"',
                   constraint_name, shard_key, table_name)),
        '(secret text, step text, source integer, entries json) RETURNS SETOF text',
        id, key.child, key.parent, constraint_name);

    PERFORM shardwire.renew_key(secret, id, script, 2 = (
        SELECT count(*) FROM pg_trigger WHERE (tgrelid, tgname) IN ((key.child, ('shardwire_' || id)::name),
                                                                    (key.parent, ('shardwire_' || id || '_parent')::name))));
    FOR statement IN
        SELECT format('ALTER TABLE %s %s TRIGGER %I', tgrelid::regclass,
                      CASE WHEN tgisinternal THEN 'DISABLE' ELSE 'ENABLE' END, tgname)
        FROM pg_trigger WHERE tgrelid IN (key.child, key.parent)
         AND (tgconstraint = key.oid AND tgenabled <> 'D'
              OR tgname IN ('shardwire_' || id, 'shardwire_' || id || '_parent') AND tgenabled <> 'O')
    LOOP
        EXECUTE statement;
    END LOOP;
END $install$;

-- Whether a committed row that this transaction does not see may be newer than its snapshot. If not, the transaction
-- has deleted or updated the row itself. The ids of subtransactions cannot be told apart, so it errs toward yes.
CREATE OR REPLACE FUNCTION shardwire.may_be_new(inserter xid, deleter xid) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT age(inserter) <= age(pg_snapshot_xmin(pg_current_snapshot())::xid)
           AND deleter IS DISTINCT FROM pg_current_xact_id_if_assigned()::xid
$$;

-- A shard cannot validate a foreign key whose parents lie on others, so the router does, and records the result.
CREATE OR REPLACE FUNCTION shardwire.mark_validated(
    secret text, schema_name name, table_name name, constraint_name name, is_validated boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM shardwire.demand_secret(secret);
    UPDATE pg_constraint SET convalidated = is_validated
    WHERE conrelid = format('%I.%I', schema_name, table_name)::regclass AND conname = constraint_name AND contype = 'f';
END $$;

SELECT shardwire.make_private('FUNCTION', 'shardwire.' || name)
FROM unnest('{post, forget, divert, guard_outbox, make_private, hand_over, create_function, renew_key}'::text[]) name;
GRANT EXECUTE ON FUNCTION shardwire.violation, shardwire.demand_all_rows, shardwire.may_be_new, shardwire.drop_key,
    shardwire.install_unique, shardwire.install_foreign_key, shardwire.mark_validated TO PUBLIC;
