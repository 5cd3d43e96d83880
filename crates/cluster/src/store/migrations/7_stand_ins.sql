-- Only a superuser may disable the triggers by which Postgres enforces a foreign key within one shard. So for any other
-- role, a foreign key across shards is replaced by a *stand-in*: a constraint trigger that never fires.
--
-- The stand-in has the key's name, columns, deferral and comment. Its WHEN clause names the referenced table and index,
-- so that neither can be dropped from under it, and its argument has the other options as JSON. It holds no name or
-- number that a rename or a dump would outdate. `objects.sql` in the catalog reads it too.

CREATE OR REPLACE FUNCTION shardwire.foreign_key() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';

-- For a stand-in's row, the one that its foreign key would have. Any other row is returned as it is.
CREATE OR REPLACE FUNCTION shardwire.as_declared(stored pg_constraint) RETURNS pg_constraint
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN coalesce((
        SELECT jsonb_populate_record(stored, options || operators || jsonb_build_object(
            'contype', 'f', 'conindid', indexrelid, 'confrelid', indrelid, 'conkey', tgattr::int2[],
            'confkey', ARRAY(SELECT indkey[n::integer] FROM jsonb_array_elements(options -> 'referenced') n),
            'confdelsetcols', nullif(ARRAY(SELECT tgattr[n::integer] FROM jsonb_array_elements(options -> 'cleared') n), '{}'),
            'conparentid', coalesce((SELECT tgconstraint FROM pg_trigger WHERE oid = t.tgparentid), 0),
            'conislocal', tgparentid = 0))
        FROM pg_trigger t
        -- A partition's copy of a trigger has no dependencies of its own.
        CROSS JOIN LATERAL (SELECT coalesce((
            SELECT r.oid FROM pg_partition_ancestors(t.tgrelid)
            JOIN pg_trigger r ON r.tgrelid = relid AND r.tgname = t.tgname AND r.tgparentid = 0), t.oid)) AS copied (original)
        JOIN pg_depend own ON (own.classid, own.objid, own.refclassid) = (t.tableoid, original, 'pg_class'::regclass)
        JOIN pg_index ON indexrelid = own.refobjid
        JOIN pg_depend parent ON (parent.classid, parent.objid, parent.refobjid) = (t.tableoid, original, indrelid)
         AND parent.refobjsubid = 0 AND parent.deptype = 'n',
        LATERAL (SELECT convert_from(btrim(tgargs, '\x00'), 'UTF8')::jsonb) AS argument (options),
        LATERAL (SELECT jsonb_object_agg(key, ARRAY(SELECT to_regoperator(name)::oid FROM jsonb_array_elements_text(value) name))
                 FROM jsonb_each(options -> 'operators')) AS resolved (operators)
        WHERE tgconstraint = stored.oid AND tgfoid = 'shardwire.foreign_key'::regproc), stored);
END $$;

CREATE OR REPLACE FUNCTION shardwire.column_names(relation oid, numbers int2[]) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT string_agg(quote_ident(attname), ', ' ORDER BY n) FROM unnest(numbers) WITH ORDINALITY AS listed (number, n)
            JOIN pg_attribute ON attrelid = relation AND attnum = number);
END $$;

-- What Postgres's function would print for a stand-in's foreign key. It keeps the caller's search_path, as that does.
CREATE OR REPLACE FUNCTION shardwire.pg_get_constraintdef(id oid, is_pretty boolean DEFAULT false) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    key pg_catalog.pg_constraint := (
        SELECT shardwire.as_declared(c) FROM pg_catalog.pg_constraint c WHERE oid = id AND contype = 't');
    actions pg_catalog.jsonb := '{"r": "RESTRICT", "c": "CASCADE", "n": "SET NULL", "d": "SET DEFAULT"}';
BEGIN
    IF key.contype IS DISTINCT FROM 'f' THEN
        RETURN pg_catalog.pg_get_constraintdef(id, is_pretty);
    END IF;
    RETURN pg_catalog.concat_ws(' ',
        pg_catalog.format('FOREIGN KEY (%s) REFERENCES %s(%s)', shardwire.column_names(key.conrelid, key.conkey),
                          key.confrelid::pg_catalog.regclass, shardwire.column_names(key.confrelid, key.confkey)),
        CASE key.confmatchtype WHEN 'f' THEN 'MATCH FULL' END,
        'ON UPDATE ' || (actions ->> key.confupdtype::pg_catalog.text),
        'ON DELETE ' || (actions ->> key.confdeltype::pg_catalog.text),
        '(' || shardwire.column_names(key.conrelid, key.confdelsetcols) || ')',
        CASE WHEN key.condeferrable THEN 'DEFERRABLE' END, CASE WHEN key.condeferred THEN 'INITIALLY DEFERRED' END,
        CASE WHEN NOT key.convalidated THEN 'NOT VALID' END);
END $$;

-- Creates functions that show pg_constraint, and the views over it, with foreign keys in place of their stand-ins. Most
-- databases never need them.
CREATE OR REPLACE FUNCTION shardwire.describe_stand_ins() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $describe$
DECLARE
    view text;
BEGIN
    IF to_regproc('shardwire.pg_constraint') IS NOT NULL THEN
        RETURN;
    END IF;
    CREATE FUNCTION shardwire.declared_rows() RETURNS SETOF pg_constraint
    LANGUAGE sql STABLE ROWS 50 SET search_path = pg_catalog, pg_temp
    AS $$ SELECT declared.* FROM pg_constraint c, shardwire.as_declared(c) declared WHERE c.contype = 't' $$;
    -- Without a SET clause Postgres inlines these, and so can use the catalog's indexes.
    CREATE FUNCTION shardwire.pg_constraint() RETURNS SETOF pg_constraint LANGUAGE sql STABLE
    AS $$ SELECT * FROM pg_catalog.pg_constraint WHERE contype <> 't' UNION ALL SELECT * FROM shardwire.declared_rows() $$;
    GRANT EXECUTE ON FUNCTION shardwire.declared_rows, shardwire.pg_constraint TO PUBLIC;
    FOREACH view IN ARRAY
        '{table_constraints, key_column_usage, referential_constraints, constraint_column_usage, constraint_table_usage}'::text[]
    LOOP
        EXECUTE format(
            'CREATE FUNCTION shardwire.%1$I() RETURNS SETOF information_schema.%1$I LANGUAGE sql STABLE AS %2$L;
             GRANT EXECUTE ON FUNCTION shardwire.%1$I TO PUBLIC', view,
            replace(regexp_replace(pg_get_viewdef('information_schema.' || view),
                                   '\mpg_constraint (?=[a-z])', 'shardwire.pg_constraint() ', 'g'),
                    'pg_depend d1',
                    $$(SELECT classid, objid, refclassid, refobjid, refobjsubid FROM pg_depend
                       WHERE objid NOT IN (SELECT oid FROM pg_constraint WHERE contype = 't') UNION ALL
                       SELECT 'pg_constraint'::regclass, oid, 'pg_class'::regclass, conindid, 0 FROM shardwire.declared_rows()) d1$$));
    END LOOP;
END $describe$;

-- Replaces a foreign key, or its stand-in, by a stand-in for `key`.
CREATE OR REPLACE FUNCTION shardwire.write_stand_in(key pg_constraint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    child regclass := key.conrelid;
    remark text := obj_description(key.oid, 'pg_constraint');
    index_columns int2[] := (SELECT indkey FROM pg_index WHERE indexrelid = key.conindid);
    options jsonb := jsonb_build_object(
        'confupdtype', key.confupdtype, 'confdeltype', key.confdeltype, 'confmatchtype', key.confmatchtype,
        'convalidated', key.convalidated,
        -- Positions, from 0, in the index and in the key.
        'referenced', ARRAY(SELECT array_position(index_columns, number) FROM unnest(key.confkey) number),
        'cleared', ARRAY(SELECT array_position(key.conkey, number) - 1 FROM unnest(key.confdelsetcols) number),
        'operators', jsonb_build_object('conpfeqop', key.conpfeqop::regoperator[], 'conppeqop', key.conppeqop::regoperator[],
                                        'conffeqop', key.conffeqop::regoperator[]));
BEGIN
    -- Whoever adds a partition needs this, for the copy of the trigger that it gets.
    EXECUTE (SELECT concat(CASE relkind WHEN 'p' THEN 'GRANT EXECUTE ON FUNCTION shardwire.foreign_key TO ' || relowner::regrole END)
             FROM pg_class WHERE oid = child);
    EXECUTE format(CASE (SELECT contype FROM pg_constraint WHERE oid = key.oid)
                   WHEN 't' THEN 'DROP TRIGGER %2$I ON %1$s' ELSE 'ALTER TABLE %1$s DROP CONSTRAINT %2$I' END, child, key.conname);
    EXECUTE format(
        'CREATE CONSTRAINT TRIGGER %1$I AFTER UPDATE OF %3$s ON %2$s %4$s FOR EACH ROW WHEN (%5$s)
         EXECUTE FUNCTION shardwire.foreign_key(%6$L); COMMENT ON CONSTRAINT %1$I ON %2$s IS %7$L',
        key.conname, child, shardwire.column_names(child, key.conkey),
        CASE WHEN key.condeferred THEN 'INITIALLY DEFERRED' WHEN key.condeferrable THEN 'DEFERRABLE' END,
        shardwire.stand_in_condition(key), options, remark);
END $$;

-- With the indexes of the referenced table's partitions, which Postgres's own key would keep from being dropped too.
CREATE OR REPLACE FUNCTION shardwire.stand_in_condition(key pg_constraint) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT format('ARRAY[%s] IS NULL', string_agg(format('%L::regclass', used), ', ' ORDER BY used::text))
            FROM (SELECT key.confrelid::regclass UNION SELECT shardwire.with_partitions(key.conindid)) AS relations (used));
END $$;

-- Gives a foreign key a stand-in, or brings that up to date.
CREATE OR REPLACE FUNCTION shardwire.keep_stand_in(stored pg_constraint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key pg_constraint := shardwire.as_declared(stored);
BEGIN
    PERFORM shardwire.describe_stand_ins();
    IF stored.contype = 'f' AND current_setting('server_version_num')::integer < 180000
       AND (SELECT relkind FROM pg_class WHERE oid = key.conrelid) = 'p' THEN
        -- It could not be restored, since it cannot be NOT VALID there.
        PERFORM shardwire.refuse_partitioned(key.conrelid);
    ELSIF stored.contype = 'f' THEN
        key.convalidated := key.convalidated
            OR key.oid::text = ANY (string_to_array(current_setting('shardwire.restored_as_valid', true), ' '));
    ELSIF (SELECT strpos(pg_get_triggerdef(oid), shardwire.stand_in_condition(key)) > 0
           FROM pg_trigger WHERE tgconstraint = key.oid) THEN
        RETURN;
    END IF;
    PERFORM shardwire.write_stand_in(key);
END $$;

CREATE OR REPLACE FUNCTION shardwire.refuse_partitioned(child regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE feature_not_supported USING HINT = 'Add the foreign key to each partition instead.', MESSAGE = format(
        'a foreign key across shards on the partitioned table %s needs Postgres 18, or a superuser in the shards'' URLs', child);
END $$;

-- Puts the foreign key back in its stand-in's place. Unless it is to stay, it is NOT VALID, and that it was valid is
-- noted for its next stand-in.
CREATE OR REPLACE FUNCTION shardwire.restore_foreign_key(
    secret text, schema_name name, table_name name, constraint_name name, stays boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    stored pg_constraint;
    is_valid boolean;
BEGIN
    PERFORM shardwire.demand_secret(secret);
    stored := shardwire.constraint_named(schema_name, table_name, constraint_name);
    IF stored.contype IS DISTINCT FROM 't' THEN
        RETURN;
    END IF;
    is_valid := (shardwire.as_declared(stored)).convalidated;
    EXECUTE format('DROP TRIGGER %2$I ON %1$s; ALTER TABLE %1$s ADD CONSTRAINT %2$I %3$s %4$s; COMMENT ON CONSTRAINT %2$I ON %1$s IS %5$L',
                   stored.conrelid::regclass, constraint_name, shardwire.pg_get_constraintdef(stored.oid),
                   CASE WHEN is_valid AND NOT stays THEN 'NOT VALID' END, obj_description(stored.oid, 'pg_constraint'));
    PERFORM set_config('shardwire.restored_as_valid', concat_ws(' ', current_setting('shardwire.restored_as_valid', true), id), true)
    FROM shardwire.with_derived((shardwire.constraint_named(schema_name, table_name, constraint_name)).oid) id WHERE is_valid;
END $$;

-- Postgres refuses to truncate a table without those that refer to it. It knows nothing of a stand-in.
CREATE OR REPLACE FUNCTION shardwire.demand_truncated(child regclass, parent regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM shardwire.with_partitions(child) part WHERE pg_relation_size(part) > 0)
       OR NOT EXISTS (SELECT FROM pg_locks WHERE relation = child AND pid = pg_backend_pid() AND mode = 'AccessExclusiveLock') THEN
        RAISE feature_not_supported USING MESSAGE = 'cannot truncate a table referenced in a foreign key constraint',
            DETAIL = format('Table "%s" references "%s".', (SELECT relname FROM pg_class WHERE oid = child),
                            (SELECT relname FROM pg_class WHERE oid = parent)),
            HINT = format('Truncate table "%s" at the same time, or use TRUNCATE ... CASCADE.',
                          (SELECT relname FROM pg_class WHERE oid = child));
    END IF;
END $$;

SELECT shardwire.make_private('FUNCTION', 'shardwire.foreign_key');
GRANT EXECUTE ON FUNCTION shardwire.as_declared, shardwire.column_names, shardwire.pg_get_constraintdef,
    shardwire.restore_foreign_key, shardwire.demand_truncated TO PUBLIC;
