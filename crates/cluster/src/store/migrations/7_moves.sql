-- What it takes to move a row to another shard, when an UPDATE has given it a key that belongs there.

-- How many moves have taken rows of each table from this shard. A statement over several shards that sees the sum
-- change while it runs may have missed a row on both of its shards.
CREATE UNLOGGED TABLE IF NOT EXISTS shardwire.moves (relation text NOT NULL, mover xid8, number bigint NOT NULL)
WITH (vacuum_truncate = off);

CREATE OR REPLACE FUNCTION shardwire.note_move(secret text, relations json) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own xid8 := pg_current_xact_id();
BEGIN
    PERFORM shardwire.demand_secret(secret);
    -- Adding up the rows of earlier moves keeps the table small, and makes no move wait for another.
    IF current_setting('transaction_isolation') = 'read committed' THEN
        WITH earlier AS (
            DELETE FROM shardwire.moves WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM shardwire.moves WHERE mover <> own OR mover IS NULL FOR UPDATE SKIP LOCKED))
            RETURNING relation, number)
        INSERT INTO shardwire.moves SELECT relation, NULL, sum(number) FROM earlier GROUP BY relation;
    END IF;
    INSERT INTO shardwire.moves SELECT json_array_elements_text(relations), own, 1;
END $$;

-- The moves of other transactions in these tables.
CREATE OR REPLACE FUNCTION shardwire.count_moves(relations json) RETURNS bigint
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN coalesce(sum(number), 0) FROM shardwire.moves
    WHERE (mover = pg_current_xact_id_if_assigned()) IS NOT TRUE AND relations::jsonb ? relation;
END $$;

-- Every UPDATE over several shards calls these two. Their names are resolved here, so that Postgres can inline them.
CREATE OR REPLACE FUNCTION shardwire.watch_moves(relations json) RETURNS boolean LANGUAGE sql
RETURN set_config('shardwire.watched_tables', relations::text, true) IS NOT NULL
   AND set_config('shardwire.watched_moves', shardwire.count_moves(relations)::text, true) IS NOT NULL;

CREATE OR REPLACE FUNCTION shardwire.has_new_moves() RETURNS boolean LANGUAGE sql
RETURN shardwire.count_moves(current_setting('shardwire.watched_tables')::json)::text
    <> current_setting('shardwire.watched_moves');

-- Waits for a while if a statement has had to run again and again because of moves, and so holds this advisory lock.
-- That statement may be waiting for the caller's transaction.
CREATE OR REPLACE FUNCTION shardwire.yield_to_reruns(key bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + interval '2 s';
BEGIN
    WHILE NOT pg_try_advisory_xact_lock(key) AND clock_timestamp() < deadline LOOP
        PERFORM pg_sleep(0.002);
    END LOOP;
    RAISE SQLSTATE 'SW002';
EXCEPTION WHEN SQLSTATE 'SW002' THEN
    -- The error has released the lock.
END $$;

-- Keeps the triggers and rules of these tables from firing, and returns the mode to restore afterwards. That also
-- silences Postgres's own foreign keys, but not the router's triggers.
CREATE OR REPLACE FUNCTION shardwire.silence_triggers(secret text, relations json) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    mode text := current_setting('session_replication_role');
    silenced oid[] := ARRAY(SELECT json_array_elements_text(relations)::regclass);
    obstacle text;
BEGIN
    PERFORM shardwire.demand_secret(secret);
    SELECT format('Trigger "%s" on table %s cannot be kept from firing alone.', tgname, tgrelid::regclass) INTO obstacle
    FROM pg_trigger WHERE tgrelid = ANY (silenced) AND NOT tgisinternal AND tgtype & 12 <> 0
     AND CASE WHEN tgname ~ '^~?shardwire_[0-9a-f]{16}' THEN tgenabled = 'O' ELSE tgenabled IN ('A', 'R') END
    UNION ALL
    SELECT format('Rule "%s" on table %s cannot be kept from firing.', rulename, ev_class::regclass)
    FROM pg_rewrite WHERE ev_class = ANY (silenced) AND ev_enabled IN ('A', 'R')
    UNION ALL
    SELECT 'To keep its triggers from firing, the role in the shards'' URLs needs SET on session_replication_role.'
    WHERE NOT has_parameter_privilege('session_replication_role', 'SET');
    IF FOUND THEN
        RAISE SQLSTATE 'SW003' USING MESSAGE = obstacle;
    END IF;
    PERFORM set_config('session_replication_role', 'replica', true);
    RETURN mode;
END $$;

CREATE OR REPLACE FUNCTION shardwire.restore_triggers(secret text, mode text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM shardwire.demand_secret(secret);
    PERFORM set_config('session_replication_role', mode, true);
END $$;

-- Does for rows that have arrived in silence what Postgres's own foreign keys would have done.
CREATE OR REPLACE FUNCTION shardwire.lock_parents(moved regclass, arrived anyarray) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key record;
    is_orphan boolean;
BEGIN
    FOR key IN
        SELECT conname, confrelid::regclass AS parent, string_agg(format('child.%I', c.attname), ', ') AS columns,
               string_agg(shardwire.comparison(conpfeqop[n], format('parent.%I', p.attname), shardwire.base_type(p.atttypid),
                                               format('child.%I', c.attname), shardwire.base_type(c.atttypid)), ' AND ') AS is_parent
        FROM pg_constraint k, generate_subscripts(conkey, 1) n, pg_attribute c, pg_attribute p
        WHERE conrelid IN (SELECT moved UNION SELECT relid FROM pg_partition_tree(moved)) AND contype = 'f' AND conparentid = 0
          AND (c.attrelid, c.attnum, p.attrelid, p.attnum) = (conrelid, conkey[n], confrelid, confkey[n])
          AND EXISTS (SELECT FROM pg_trigger WHERE tgconstraint = k.oid AND tgisinternal AND tgenabled = 'O')
        GROUP BY k.oid, conname, confrelid
    LOOP
        EXECUTE format('SELECT EXISTS (SELECT FROM unnest($1) child WHERE num_nulls(%s) = 0 AND NOT EXISTS (
                            SELECT FROM %s parent WHERE %s FOR KEY SHARE))', key.columns, key.parent, key.is_parent)
        INTO is_orphan USING arrived;
        IF is_orphan THEN
            RAISE SQLSTATE 'SW003' USING MESSAGE = format('Foreign key "%s" finds no parent on the new shard.', key.conname);
        END IF;
    END LOOP;
END $$;

GRANT EXECUTE ON FUNCTION shardwire.note_move, shardwire.count_moves, shardwire.silence_triggers, shardwire.restore_triggers,
    shardwire.watch_moves, shardwire.has_new_moves, shardwire.yield_to_reruns,
    shardwire.lock_parents, shardwire.comparison, shardwire.base_type TO PUBLIC;
