-- Creates what enforces a unique index across shards.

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
    entry_of text;
    path text;
    inserted text;
    claiming text;
    locating text;
    script text;
    statement text;
BEGIN
    PERFORM shardwire.demand_secret(secret);
    SELECT i.*, indrelid::regclass AS tab, t.relname, t.relispartition, t.relowner::regrole AS owner, amname,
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
    ELSIF EXISTS (SELECT FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
                  WHERE attrelid = index.indexrelid AND typrelid = index.indrelid) THEN
        RAISE feature_not_supported USING HINT = 'List the columns instead.',
            MESSAGE = format('unique index "%s" is on the whole row, so it cannot be enforced across shards', index_name);
    END IF;
    -- A function of the index may call others of its schema by their bare names, unless everyone can add to those.
    SELECT concat_ws(', ', 'pg_catalog', string_agg(DISTINCT pronamespace::regnamespace::text, ', '), 'pg_temp') INTO path
    FROM pg_depend JOIN pg_proc p ON refclassid = 'pg_proc'::regclass AND refobjid = p.oid
    WHERE classid = 'pg_class'::regclass AND objid = index.indexrelid
      AND NOT has_schema_privilege('public', pronamespace, 'CREATE');

    SELECT string_agg(format('c%s %s', n, format_type(type, -1)), ', ' ORDER BY n) AS fields,
           string_agg('c' || n, ', ' ORDER BY n) AS names,
           string_agg('(v).c' || n, ', ' ORDER BY n) AS values,
           string_agg(format('coalesce(concat((v).c%1$s) || CASE WHEN num_nulls((v).c%1$s) = 0 THEN '''' END, ''null'')', n),
                      ' || '', '' || ' ORDER BY n) AS shown_values,
           string_agg(pg_get_indexdef(index.indexrelid, n, true), ', ' ORDER BY n) AS shown_names,
           array_agg((SELECT attname FROM pg_attribute WHERE attrelid = index.tab AND attnum = index.indkey[n - 1])
                     ORDER BY n) AS column_names,
           string_agg(expression, ', ' ORDER BY n) AS expressions,
           string_agg('ROW_.' || expression, ', ' ORDER BY n) AS columns,
           string_agg(format('c%s %s %s', n, format_type(type, -1), collation_sql), ', ' ORDER BY n) AS stored,
           string_agg(format('c%s %s.%I', n, opcnamespace::regnamespace, opcname), ', ' ORDER BY n) AS indexed,
           string_agg('(' || shardwire.comparison(amopopr, 'claim.c' || n, type, '(v).c' || n, type)
                      || CASE WHEN index.indnullsnotdistinct
                              THEN format(' OR claim.c%1$s IS NULL AND (v).c%1$s IS NULL', n) ELSE '' END || ')',
                      ' AND ' ORDER BY n) AS is_equal,
           string_agg('(v).c' || n, ', ' ORDER BY n) FILTER (WHERE is_hashed) AS hashed,
           count(*) = 1 AND bool_and(is_hashed AND type = ANY ('{int2, int4, int8}'::regtype[])) AS is_number,
           bool_and(type = ANY ('{bool, int2, int4, int8, numeric, text, varchar, bpchar, name, uuid}'::regtype[]))
               AS ignores_settings,
           min(CASE WHEN type = ANY ('{int2, int4, int8}'::regtype[]) THEN 'int8'
                    WHEN type = ANY ('{text, varchar}'::regtype[]) THEN 'text'
                    WHEN type = 'uuid'::regtype THEN 'uuid' END) FILTER (WHERE is_hashed) AS looked_up_as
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

    entry_of := CASE WHEN part.ignores_settings THEN 'v::text' ELSE 'shardwire.portable_text(v)' END;
    inserted := format('FROM inserted %I WHERE %s', index.relname, coalesce(index.predicate, 'true'));
    claiming := format($body$
        owner := %2$s;
        is_done := false;
        -- Another shard may release the value in this same statement, so a conflict is left to the router.
        IF owner = %3$s AND %4$L AND current_setting('transaction_isolation') = 'read committed' THEN
            INSERT INTO %1$s_claims VALUES (%5$s, %3$s) ON CONFLICT DO NOTHING;
            is_done := FOUND;
        END IF;
        IF NOT is_done THEN
            PERFORM shardwire.post(%6$L, 'claim', owner, %7$s, %8$s);
        END IF;
        $body$, prefix, owner_of, here, index.indimmediate, part.values, id, entry_of, deferral);

    IF index.indnkeyatts = 1 AND index.indexprs IS NULL AND index.indpred IS NULL AND part.looked_up_as IS NOT NULL THEN
        locating := format($body$
            IF secret <> '' THEN
                PERFORM shardwire.check_secret(secret);
            ELSIF NOT shardwire.client_reads_column(%2$L, %3$L) THEN
                RETURN;
            END IF;
            -- A snapshot that is older than the claims shows none of them.
            IF NOT EXISTS (SELECT FROM pg_class WHERE oid = '%1$s_claims'::regclass) THEN
                RETURN;
            END IF;
            FOR entry IN SELECT json_array_elements_text(entries) LOOP
                EXIT WHEN %4$s <> %5$s;
                FOR attempt IN 1..2 LOOP
                    SELECT concat(shard, ' ', xmin) INTO located FROM %1$s_claims WHERE c1 = entry::%6$s;
                    EXIT WHEN FOUND OR secret = '' OR attempt = 2;
                    PERFORM shardwire.await_prepared('%1$s_claims');
                END LOOP;
                RETURN NEXT located;
            END LOOP;
            $body$,
            prefix, index.tab, index.indkey[0], replace(owner_of, '(v).c1', 'entry::' || part.looked_up_as), here,
            part.looked_up_as);
    END IF;

    script := format($script$
        CREATE TYPE %1$s AS (%2$s);
        CREATE TABLE %1$s_claims (%3$s, shard integer NOT NULL);
        CREATE UNIQUE INDEX ON %1$s_claims (%4$s) %5$s;
        SELECT shardwire.hand_over('TABLE', '%1$s_claims', %6$L);
        SELECT shardwire.create_function('%1$s_capture', '() RETURNS trigger SET search_path = ' || %12$L, %7$L, %6$L);
        SELECT shardwire.create_function('%1$s_apply', '(secret text, step text, source integer, entries json)
            RETURNS SETOF text SET row_security = off SET search_path = ' || %12$L, %8$L, %6$L);
        CREATE TRIGGER shardwire_%9$s AFTER UPDATE OR DELETE ON %10$s FOR EACH ROW EXECUTE FUNCTION %1$s_capture();
        CREATE TRIGGER shardwire_%9$s_insert AFTER INSERT ON %10$s %11$s EXECUTE FUNCTION %1$s_capture();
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
                is_done boolean;
                replacement text;
            BEGIN
                IF TG_OP = 'TRUNCATE' THEN
                    TRUNCATE %1$s_claims;
                    PERFORM shardwire.forget(%2$L);
                    RETURN NULL;
                ELSIF TG_LEVEL = 'STATEMENT' THEN
                    IF upper(left(current_query(), 4)) = 'COPY' AND %8$L THEN
                        IF shardwire.has_only_key_triggers(TG_RELID) THEN
                            PERFORM shardwire.post(%2$L, 'claims', home, json_agg(entry)::text, NULL, false)
                            FROM (SELECT %6$s AS home, %12$s AS entry, row_number() OVER () / 50000 AS batch
                                  FROM (%13$s OFFSET 0) AS stored (v) WHERE %5$s) AS entries
                            GROUP BY batch, home;
                            RETURN NULL;
                        END IF;
                    END IF;
                    FOR v IN %14$s LOOP
                        IF current_setting('shardwire.forwarding', true) = 'on' AND pg_trigger_depth() = 1 THEN
                            RAISE SQLSTATE 'SW001' USING MESSAGE = 'the conflicting row is gone';
                        END IF;
                        CONTINUE WHEN NOT %15$s;
                        %11$s
                    END LOOP;
                    RETURN NULL;
                END IF;
                IF TG_OP <> 'INSERT' THEN
                    before := %3$s;
                END IF;
                IF TG_OP <> 'DELETE' THEN
                    after := %4$s;
                END IF;
                IF TG_WHEN = 'BEFORE' THEN
                    v := after;
                    replacement := CASE WHEN pg_trigger_depth() > 1 THEN '' ELSE shardwire.divert(%2$L, %12$s, NEW) END;
                    IF replacement <> '' THEN
                        RETURN replacement::%16$s;
                    END IF;
                    RETURN CASE WHEN replacement = '' THEN NEW END;
                ELSIF record_image_eq(before, after) THEN
                    RETURN NULL;
                ELSIF TG_OP = 'INSERT' AND current_setting('shardwire.forwarding', true) = 'on' AND pg_trigger_depth() = 1 THEN
                    RAISE SQLSTATE 'SW001' USING MESSAGE = 'the conflicting row is gone';
                END IF;
                v := before;
                IF %5$s THEN
                    IF TG_OP = 'UPDATE' AND current_setting('shardwire.may_swap', true) = 'on' AND %8$L AND pg_trigger_depth() = 1 THEN
                        replacement := %12$s;
                        v := after;
                        PERFORM shardwire.post(%2$L, 'changed', %6$s, json_build_array(replacement, %12$s)::text, NULL, false)
                        WHERE %5$s;
                        v := before;
                    END IF;
                    owner := %6$s;
                    is_done := false;
                    IF owner = %7$s AND %8$L THEN
                        DELETE FROM %1$s_claims claim WHERE %9$s AND shard = %7$s;
                        is_done := FOUND;
                    END IF;
                    IF NOT is_done THEN
                        PERFORM shardwire.post(%2$L, 'release', owner, %12$s, %10$s);
                    END IF;
                END IF;
                v := after;
                IF %5$s THEN
                    %11$s
                END IF;
                RETURN NULL;
            END $body$,
            prefix, id,
            format(value_of, 'OLD', regexp_replace(part.columns, '(^|, )ROW_\.', '\1OLD.', 'g')),
            format(value_of, 'NEW', regexp_replace(part.columns, '(^|, )ROW_\.', '\1NEW.', 'g')),
            is_claimed, owner_of, here, index.indimmediate, part.is_equal, deferral, claiming, entry_of,
            format('SELECT ROW(%s)::%s %s', part.expressions, prefix, inserted),
            format('SELECT %s %s', part.expressions, inserted),
            CASE WHEN index.indnullsnotdistinct THEN 'true' ELSE '(v IS NOT NULL)' END, index.tab),
        format($body$
            #variable_conflict use_column
            DECLARE
                v %1$s;
                entry text;
                located text;
            BEGIN
                IF step = 'locate' THEN
                    %16$s
                    RETURN;
                END IF;
                PERFORM shardwire.check_secret(secret);
                IF step = 'fill' THEN
                    PERFORM shardwire.demand_all_rows(%2$L, 'a new unique index');
                    IF pg_relation_size(%2$L) = 0 THEN
                        RETURN;
                    END IF;
                    PERFORM shardwire.post(%3$L, 'claim', %4$s, shardwire.portable_text(v), NULL, false)
                    FROM (SELECT ROW(%5$s)::%1$s FROM ONLY %2$s WHERE %6$s OFFSET 0) AS stored (v) WHERE %7$s;
                ELSIF step = 'claim' THEN
                    -- All at once is faster, but does not say which value is the duplicate.
                    IF json_array_length(entries) > 1 THEN
                        BEGIN
                            INSERT INTO %1$s_claims SELECT %8$s, source
                            FROM (SELECT json_array_elements_text(entries)::%1$s OFFSET 0) AS given (v);
                            RETURN;
                        EXCEPTION WHEN unique_violation THEN
                        END;
                    END IF;
                    BEGIN
                        FOR entry IN SELECT json_array_elements_text(entries) LOOP
                            v := entry::%1$s;
                            INSERT INTO %1$s_claims VALUES (%8$s, source);
                        END LOOP;
                    EXCEPTION WHEN unique_violation THEN
                        PERFORM shardwire.violation('23505', %9$L, %10$L || %11$s || ') already exists.', NULL,
                                                    %2$L, %17$L, %2$L, %12$L);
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
            format('Key (%s)=(', part.shown_names), part.shown_values, index_name, part.is_equal, here, part.names,
            locating, part.column_names),
        id, index.tab,
        -- A partition's statement triggers do not fire for the rows that it gets through its parent.
        CASE WHEN index.relispartition THEN 'FOR EACH ROW' ELSE 'REFERENCING NEW TABLE AS inserted' END, path);

    rebuild := shardwire.renew_key(secret, id, script, NOT rebuild AND 4 = (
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

-- If so, nothing can release the value of a row that COPY has stored before the router has claimed it.
CREATE OR REPLACE FUNCTION shardwire.has_only_key_triggers(stored regclass) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = stored AND NOT tgisinternal AND tgname !~ '^~?shardwire_[0-9a-f]{16}')
$$;

-- Whether the client's role may read this column, or else all, in every row, and so learns nothing new from claims.
CREATE OR REPLACE FUNCTION shardwire.client_reads_column(shown regclass, number smallint) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    client name := coalesce(nullif(current_setting('role'), 'none'), session_user);
BEGIN
    RETURN coalesce(has_column_privilege(client, shown, number, 'SELECT'), has_table_privilege(client, shown, 'SELECT')) AND (
        SELECT NOT relrowsecurity OR NOT relforcerowsecurity AND pg_has_role(client, relowner, 'USAGE')
               OR (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE rolname = client)
        FROM pg_class WHERE oid = shown);
END $$;

-- For each value of a unique column: the shard with its row and the version of its claim, or NULL if it has no row.
-- Fewer rows than values mean that this shard cannot tell. Without the secret, it tells only what the client may read.
CREATE OR REPLACE FUNCTION shardwire.locate(secret text, id text, entries json) RETURNS SETOF text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    apply regproc := to_regproc(format('shardwire.%I', 'key_' || id || '_apply'));
BEGIN
    IF apply IS NOT NULL THEN
        RETURN QUERY EXECUTE format('SELECT %s($1, ''locate'', 0, $2)', apply) USING secret, entries;
    END IF;
END $$;

-- Tells the router if a query would join rows that are on another shard. Every client_min_messages lets INFO through.
CREATE OR REPLACE FUNCTION shardwire.expect_rows(are_here boolean) RETURNS boolean LANGUAGE plpgsql PARALLEL SAFE AS $$
BEGIN
    IF NOT are_here THEN
        RAISE INFO SQLSTATE 'SW002' USING MESSAGE = 'a joined row is not on this shard';
    END IF;
    RETURN are_here;
END $$;

GRANT EXECUTE ON FUNCTION shardwire.install_unique, shardwire.client_reads_column, shardwire.locate, shardwire.expect_rows,
    shardwire.has_only_key_triggers TO PUBLIC;
