-- Creates what enforces a foreign key across shards.

CREATE OR REPLACE FUNCTION shardwire.constraint_named(schema_name name, table_name name, constraint_name name)
RETURNS pg_constraint LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM pg_constraint WHERE conrelid = format('%I.%I', schema_name, table_name)::regclass AND conname = constraint_name
$$;

-- A foreign key. Postgres would enforce it within one shard, so either its triggers are disabled, or it is replaced by a
-- stand-in. `shard_key` is that of the referencing table. An action that changes it returns the new keys.
CREATE OR REPLACE FUNCTION shardwire.install_foreign_key(
    secret text, id text, schema_name name, table_name name, constraint_name name, shard_key name)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off
SET client_min_messages = warning AS $install$
DECLARE
    prefix text := 'shardwire.key_' || substring(id FROM '^[0-9a-f]+$');
    guard name := 'shardwire_' || id || '_truncate';
    stored pg_constraint;
    key record;
    part record;
    deferral text;
    needs_parent text;
    actions text[];
    acting text;
    script text;
    statement text;
BEGIN
    PERFORM shardwire.demand_secret(secret);
    stored := shardwire.constraint_named(schema_name, table_name, constraint_name);
    SELECT k.*, conrelid::regclass AS child, confrelid::regclass AS parent,
           -- A foreign key covers a table's partitions, but not the tables that inherit from it.
           concat(CASE c.relkind WHEN 'r' THEN 'ONLY ' END, conrelid::regclass) AS child_rows,
           concat(CASE p.relkind WHEN 'r' THEN 'ONLY ' END, confrelid::regclass) AS parent_rows,
           p.relkind = 'p' AS parent_is_partitioned, stored.contype = 't' OR NOT shardwire.is_superuser() AS has_stand_in,
           shardwire.awaiting(c) AS await_child, shardwire.awaiting(p) AS await_parent,
           c.relowner::regrole AS child_owner, p.relowner::regrole AS parent_owner,
           EXISTS (SELECT FROM pg_class t JOIN pg_roles r ON r.oid = relowner WHERE t.oid IN (conrelid, confrelid)
                   AND relrowsecurity AND relforcerowsecurity AND NOT (rolsuper OR rolbypassrls)) AS hides_rows,
           (SELECT indisexclusion FROM pg_index WHERE indexrelid = conindid) AS has_period
    INTO STRICT key
    FROM shardwire.as_declared(stored) k JOIN pg_class c ON c.oid = conrelid JOIN pg_class p ON p.oid = confrelid;
    statement := format('foreign key "%s" of table "%s" cannot be enforced across shards', constraint_name, table_name);
    IF key.hides_rows THEN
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
           array_agg(c.attname ORDER BY n) AS child_columns,
           array_agg(p.attname ORDER BY n) AS parent_columns,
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
        CASE WHEN assigned IS NULL THEN 'DELETE FROM %1$s child USING pg_catalog.unnest($1) change (p, after) WHERE %3$s'
             ELSE 'UPDATE %1$s child SET %2$s FROM pg_catalog.unnest($1) change (p, after) WHERE %3$s' END
        || CASE WHEN moves THEN ' RETURNING child.%4$I::pg_catalog.text' ELSE '' END,
        key.child_rows, assigned, replace(part.is_child, '(p).c', '(change.p).c'), shard_key) ORDER BY step)
    INTO actions
    FROM (VALUES ('deleted', key.confdeltype, part.clears_key,
                  CASE key.confdeltype WHEN 'n' THEN part.cleared_nulls WHEN 'd' THEN part.cleared_defaults END),
                 ('updated', key.confupdtype, part.updates_key,
                  CASE key.confupdtype WHEN 'n' THEN part.nulls WHEN 'd' THEN part.defaults ELSE part.cascade END))
        AS events (step, action, moves, assigned);

    acting := format($body$
        PERFORM shardwire.check_secret(secret);
        %2$s;
        changes := ARRAY(SELECT entry::%1$s_change FROM pg_catalog.json_array_elements_text(entries) entry);
        IF is_delete AND %5$L OR NOT is_delete AND %6$L THEN
            RETURN QUERY EXECUTE CASE WHEN is_delete THEN %3$L ELSE %4$L END USING changes;
        ELSE
            EXECUTE CASE WHEN is_delete THEN %3$L ELSE %4$L END USING changes;
        END IF;
        $body$, prefix, key.await_child, actions[3], actions[4], coalesce(part.clears_key, false), coalesce(part.updates_key, false));

    script := format($script$
        CREATE TYPE %1$s AS (%2$s);
        CREATE TYPE %1$s_parent AS (%3$s);
        CREATE TYPE %1$s_change AS (before %1$s_parent, after %1$s_parent);
        SELECT shardwire.create_function('%1$s_find', '(v %1$s, locks boolean DEFAULT true) RETURNS boolean %4$s', %7$L, %6$L);
        GRANT EXECUTE ON FUNCTION %1$s_find TO %5$s;
        SELECT shardwire.create_function('%1$s_capture', '() RETURNS trigger %4$s', %8$L, %5$L);
        SELECT shardwire.create_function('%1$s_parent_capture', '() RETURNS trigger %4$s', %9$L, %6$L);
        SELECT shardwire.create_function('%1$s_apply', '%13$s %4$s', %10$L, %5$L);
        SELECT shardwire.create_function('%1$s_parent_apply', '%13$s %4$s', %11$L, %6$L);
        -- These fire the user's triggers, which need the client's settings. So they have none, and qualify every name.
        SELECT shardwire.create_function('%1$s_owner_act', '%13$s', %19$L, %5$L);
        SELECT shardwire.create_function('%1$s_act', '%13$s', %12$L, %5$L);
        ALTER FUNCTION %1$s_act SECURITY INVOKER;
        CREATE TRIGGER shardwire_%14$s AFTER INSERT OR UPDATE ON %15$s
        FOR EACH ROW WHEN (%18$s) EXECUTE FUNCTION %1$s_capture(%17$L);
        CREATE TRIGGER shardwire_%14$s_parent AFTER UPDATE OR DELETE ON %16$s
        FOR EACH ROW WHEN (%18$s) EXECUTE FUNCTION %1$s_parent_capture();
        $script$ || CASE WHEN key.parent_is_partitioned THEN $script$
        -- Triggers fire in the order of their names, and this one must see what the others made of the row.
        CREATE TRIGGER "~shardwire_%14$s" BEFORE UPDATE OR DELETE ON %16$s
        FOR EACH ROW WHEN (%18$s) EXECUTE FUNCTION %1$s_parent_capture();
        $script$ ELSE '' END,
        prefix, part.child_fields, part.parent_fields, 'SET search_path = pg_catalog, pg_temp SET row_security = off',
        key.child_owner, key.parent_owner,
        format($body$
            #variable_conflict use_variable
            BEGIN
                IF locks THEN
                    PERFORM FROM %1$s parent WHERE %2$s FOR KEY SHARE;
                ELSE
                    PERFORM FROM %1$s parent WHERE %2$s;
                END IF;
                RETURN FOUND;
            END $body$, key.parent_rows, part.is_parent),
        format($body$
            #variable_conflict use_variable
            DECLARE
                v %1$s := ROW(%2$s);
                p %1$s_parent;
                entry text;
            BEGIN
                IF TG_OP = 'UPDATE' AND record_image_eq(ROW(%3$s)::%1$s, v) THEN
                    RETURN NULL;
                END IF;
                -- Actions run when the statement ends, so they would find other children than Postgres did.
                IF pg_trigger_depth() > 1 AND current_setting('shardwire.outbox_actions', true) = 'on' THEN
                    FOR entry IN SELECT shardwire.pending_actions(%6$L) LOOP
                        p := (entry::%1$s_change).before;
                        IF EXISTS (SELECT FROM (SELECT NEW.* UNION ALL SELECT OLD.*) child WHERE %8$s) THEN
                            RAISE feature_not_supported USING MESSAGE = %9$L,
                                HINT = 'Write the referencing rows in a later statement, or leave their parent in place.';
                        END IF;
                    END LOOP;
                END IF;
                IF NOT %4$s THEN
                    RETURN NULL;
                END IF;
                -- A deferred check must not lock the parent before its time.
                IF NOT %5$L::boolean THEN
                    %10$s;
                    IF FOUND THEN
                        RETURN NULL;
                    END IF;
                END IF;
                PERFORM shardwire.post(%6$L, 'reference', NULL, shardwire.portable_text(v), %7$s);
                RETURN NULL;
            END $body$, prefix, part.new_child, part.old_child, needs_parent, key.condeferred, id, deferral, part.is_child,
            format('a trigger writes a row of table "%s" that foreign key "%s" has yet to act on across shards',
                   table_name, constraint_name),
            -- The call is needed only for the rights of the parent's owner.
            CASE key.child_owner WHEN key.parent_owner
                THEN format('PERFORM FROM %s parent WHERE %s FOR KEY SHARE', key.parent_rows, part.is_parent)
                ELSE format('PERFORM WHERE %s_find(v)', prefix) END),
        format($body$
            DECLARE
                before %1$s_parent;
                after %1$s_parent;
                noted text;
            BEGIN
                IF TG_OP = 'TRUNCATE' THEN
                    PERFORM shardwire.demand_truncated(%7$L, TG_RELID);
                    RETURN NULL;
                END IF;
                before := ROW(%2$s);
                IF TG_OP = 'UPDATE' THEN
                    after := ROW(%3$s);
                END IF;
                -- An update that takes a row to another partition fires the triggers of a delete. So it is noted first,
                -- and a partition's deletes are handled before they happen, while that note is at hand.
                IF TG_WHEN = 'BEFORE' AND TG_OP = 'UPDATE' THEN
                    PERFORM set_config('shardwire.updated_%6$s', concat(TG_RELID, OLD.ctid, shardwire.portable_text(after)), true)
                    WHERE NOT record_image_eq(before, after);
                    RETURN NEW;
                ELSIF TG_WHEN = 'BEFORE' THEN
                    noted := current_setting('shardwire.updated_%6$s', true);
                    IF starts_with(noted, concat(TG_RELID, OLD.ctid)) THEN
                        after := substr(noted, strpos(noted, ')') + 1)::%1$s_parent;
                    END IF;
                ELSIF TG_OP = 'DELETE' AND %8$L THEN
                    RETURN NULL;
                END IF;
                IF NOT before IS NOT NULL THEN
                    NULL;
                ELSIF num_nulls(after) = 0 THEN
                    IF NOT record_image_eq(before, after) THEN
                        %5$s
                    END IF;
                -- A row that moves to another shard is not acted on, but must turn up there.
                ELSIF current_setting('shardwire.moving', true) = 'on' THEN
                    PERFORM shardwire.post(%6$L, 'removed', NULL, shardwire.portable_text(before), NULL, false);
                ELSE
                    %4$s
                END IF;
                RETURN OLD;
            END $body$, prefix, part.old_parent, part.new_parent, actions[1], actions[2], id, key.child,
            key.parent_is_partitioned),
        format($body$
            #variable_conflict use_variable
            DECLARE
                v %1$s;
                p %1$s_parent;
                entry text;
                stored regclass;
            BEGIN
                PERFORM shardwire.check_secret(secret);
                IF step = 'fill' THEN
                    PERFORM shardwire.demand_all_rows(%2$L, 'the validation of a foreign key');
                    -- The key is enforced by now, so a parent that is here cannot go without its children being seen.
                    FOR v IN SELECT DISTINCT %3$s FROM %10$s child LOOP
                        IF %4$s AND NOT %1$s_find(v, false) THEN
                            PERFORM shardwire.post(%5$L, 'reference', NULL, shardwire.portable_text(v), NULL, false);
                        END IF;
                    END LOOP;
                ELSIF step = 'values' THEN
                    FOR v IN SELECT DISTINCT %3$s FROM %10$s child LOOP
                        IF %4$s THEN
                            RETURN NEXT shardwire.portable_text(v);
                        END IF;
                    END LOOP;
                -- These values have no parent, which is an error unless their rows are gone too.
                ELSIF step = 'orphaned' THEN
                    %13$s;
                    FOR entry IN SELECT json_array_elements_text(entries) LOOP
                        v := entry::%1$s;
                        SELECT child.tableoid INTO stored FROM %10$s child WHERE %6$s LIMIT 1;
                        IF FOUND THEN
                            PERFORM shardwire.orphan_violation(stored, %7$L, %15$L, %11$L,
                                                               CASE WHEN v IS NOT NULL THEN concat_ws(', ', %9$s) END);
                        END IF;
                    END LOOP;
                ELSIF step = 'referenced' THEN
                    %13$s;
                    FOR entry IN SELECT json_array_elements_text(entries) LOOP
                        p := entry::%1$s_parent;
                        PERFORM FROM %10$s child WHERE %12$s LIMIT 1 FOR KEY SHARE;
                        IF FOUND THEN
                            RETURN NEXT entry;
                        END IF;
                    END LOOP;
                -- Where the children of these values are stored, and which transactions wrote them.
                ELSIF step IN ('versions', 'versions_of_changed') THEN
                    %13$s;
                    FOR entry IN SELECT json_array_elements_text(entries) LOOP
                        IF step = 'versions' THEN
                            p := entry::%1$s_parent;
                        ELSE
                            p := (entry::%1$s_change).before;
                        END IF;
                        RETURN QUERY SELECT concat_ws(' ', child.ctid, child.xmin, child.xmax, child.tableoid)
                        FROM %10$s child WHERE %12$s;
                    END LOOP;
                ELSIF step = 'unseen' THEN
                    FOR entry IN SELECT json_array_elements_text(entries) LOOP
                        IF NOT EXISTS (SELECT FROM %10$s child WHERE child.ctid = split_part(entry, ' ', 1)::tid
                                                              AND child.tableoid = split_part(entry, ' ', 4)::oid)
                           AND shardwire.may_be_new(split_part(entry, ' ', 2)::xid, split_part(entry, ' ', 3)::xid) THEN
                            RAISE serialization_failure USING MESSAGE = 'could not serialize access due to concurrent update';
                        END IF;
                    END LOOP;
                ELSIF step IN ('removed', 'restricted') THEN
                    p := (entries ->> 0)::%1$s_parent;
                    PERFORM shardwire.referenced_violation(
                        %2$L, shardwire.partition_with(%15$L, %8$L, p), %8$L, %11$L, concat_ws(', ', %14$s), step = 'restricted');
                END IF;
            END $body$,
            prefix, key.child, part.stored_child, needs_parent, id, part.has_value, part.child_columns, part.parent_columns,
            part.values, key.child_rows, constraint_name, part.is_child, key.await_child, part.parent_values, key.parent),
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
                    %5$s;
                END IF;
                FOR entry IN SELECT json_array_elements_text(entries) LOOP
                    IF step = 'find_replacement' THEN
                        p := entry::%1$s_parent;
                        PERFORM FROM %2$s parent WHERE %3$s FOR KEY SHARE;
                    ELSIF step = 'look' THEN
                        v := entry::%1$s;
                        PERFORM FROM %2$s parent WHERE %4$s;
                    ELSE
                        PERFORM WHERE %1$s_find(entry::%1$s);
                    END IF;
                    IF NOT FOUND THEN
                        RETURN NEXT entry;
                    END IF;
                END LOOP;
            END $body$, prefix, key.parent_rows, part.is_replacement, part.is_parent, key.await_parent),
        format($body$
            DECLARE
                is_delete pg_catalog.bool := step OPERATOR(pg_catalog.=) 'deleted';
                changes %1$s_change[];
            BEGIN
                IF NOT shardwire.acts_as_client(%3$L, %4$L, CASE WHEN is_delete THEN %5$L ELSE %6$L END, is_delete) THEN
                    RETURN QUERY SELECT %1$s_owner_act(secret, step, source, entries);
                    RETURN;
                END IF;
                %2$s
            END $body$, prefix, acting, schema_name, table_name, key.confdeltype, key.confupdtype),
        '(secret text, step text, source integer, entries json) RETURNS SETOF text',
        id, key.child, key.parent, constraint_name,
        -- As in Postgres, a replica checks no foreign key. The router poses as one to move rows past the user's triggers.
        $$current_setting('session_replication_role') <> 'replica' OR current_setting('shardwire.moving', true) = 'on'$$,
        format($body$
            DECLARE
                is_delete pg_catalog.bool := step OPERATOR(pg_catalog.=) 'deleted';
                changes %1$s_change[];
                changed pg_catalog.int8;
            BEGIN
                %2$s
                GET DIAGNOSTICS changed = ROW_COUNT;
                PERFORM shardwire.demand_same_role(%3$L, is_delete AND %4$L) WHERE changed OPERATOR(pg_catalog.>) 0;
            END $body$, prefix, acting, key.child, key.confdeltype = 'c'));

    PERFORM shardwire.renew_key(secret, id, script, 2 = (
        SELECT count(*) FROM pg_trigger WHERE (tgrelid, tgname) IN ((key.child, ('shardwire_' || id)::name),
                                                                    (key.parent, ('shardwire_' || id || '_parent')::name))));
    IF key.has_stand_in THEN
        PERFORM shardwire.keep_stand_in(stored);
    END IF;
    FOR statement IN
        WITH parents (member) AS (SELECT shardwire.with_partitions(key.parent)),
        triggers AS (
            SELECT * FROM pg_trigger
            WHERE tgrelid = ANY (ARRAY(SELECT member::oid FROM parents UNION SELECT shardwire.with_partitions(key.child)::oid)))
        SELECT format('ALTER TABLE ONLY %s %s TRIGGER %I', tgrelid::regclass,
                      CASE WHEN tgisinternal THEN 'DISABLE' ELSE 'ENABLE ALWAYS' END, tgname)
        FROM triggers
        WHERE tgisinternal AND tgenabled <> 'D' AND tgconstraint IN (SELECT shardwire.with_derived(key.oid))
           OR tgname ~ ('^~?shardwire_' || id) AND tgenabled <> 'A'
        UNION ALL
        -- Partitions do not inherit statement triggers. Like Postgres's own check, this one holds for replicas too.
        SELECT format('CREATE TRIGGER %1$I AFTER TRUNCATE ON %2$s EXECUTE FUNCTION %3$s_parent_capture();
                       ALTER TABLE ONLY %2$s ENABLE ALWAYS TRIGGER %1$I', guard, member, prefix)
        FROM parents WHERE key.has_stand_in AND NOT EXISTS (SELECT FROM triggers WHERE tgrelid = member AND tgname = guard)
        UNION ALL
        SELECT format('DROP TRIGGER %I ON %s', tgname, tgrelid::regclass) FROM pg_depend JOIN pg_trigger t ON t.oid = objid
        WHERE refclassid = 'pg_proc'::regclass AND refobjid = to_regproc(prefix || '_parent_capture') AND tgname = guard
          AND tgrelid NOT IN (SELECT member FROM parents)
    LOOP
        EXECUTE statement;
    END LOOP;
END $install$;

-- The old and new values of the parents whose children this transaction has yet to delete or update.
CREATE OR REPLACE FUNCTION shardwire.pending_actions(id text, caller shardwire.caller DEFAULT CURRENT_USER) RETURNS SETOF text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT shardwire.demand_key(caller, id, '_capture');
    SELECT entry FROM shardwire.outbox WHERE xact = pg_current_xact_id_if_assigned() AND key = id AND step IN ('deleted', 'updated')
$$;
SELECT shardwire.make_private('FUNCTION', 'shardwire.pending_actions');

-- PL/pgSQL that waits for the commits in doubt that have written a table. A writer may have locked a partition only.
CREATE OR REPLACE FUNCTION shardwire.awaiting(written pg_class) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format(CASE written.relkind
        WHEN 'p' THEN 'PERFORM shardwire.await_prepared(part) FROM shardwire.with_partitions(%L) part'
        ELSE 'PERFORM shardwire.await_prepared(%L)' END, written.oid::regclass)
$$;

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
DECLARE
    stored pg_constraint;
    key pg_constraint;
BEGIN
    PERFORM shardwire.demand_secret(secret);
    stored := shardwire.constraint_named(schema_name, table_name, constraint_name);
    IF stored.contype = 't' THEN
        key := shardwire.as_declared(stored);
        key.convalidated := is_validated;
        PERFORM shardwire.write_stand_in(key);
    ELSIF shardwire.is_superuser() THEN
        UPDATE pg_constraint SET convalidated = is_validated WHERE oid IN (SELECT shardwire.with_derived(stored.oid));
    ELSE
        -- Only a key on its way from the partitions to their table has no stand-in yet.
        PERFORM shardwire.refuse_partitioned(pg_partition_root(stored.conrelid));
    END IF;
END $$;

GRANT EXECUTE ON FUNCTION shardwire.install_foreign_key, shardwire.may_be_new, shardwire.mark_validated TO PUBLIC;
