-- The outbox: work that a statement leaves for other shards. Triggers post it, and the router takes it out in the same
-- transaction, so no row here is ever committed.
CREATE UNLOGGED TABLE IF NOT EXISTS shardwire.outbox (
    xact xid8 NOT NULL,
    -- Grows with each drain, so that a long transaction does not scan what it has deleted again and again.
    round integer NOT NULL,
    key text NOT NULL,
    step text NOT NULL,
    -- The shard that keeps the claim.
    owner integer,
    -- A row of the key's values, as text. The step 'claims' has a JSON array of them.
    entry text COLLATE "C" NOT NULL,
    -- Set if the check may be deferred.
    constraint_name text,
    is_deferred boolean NOT NULL,
    is_guarded boolean NOT NULL
);
ALTER TABLE shardwire.outbox ALTER entry SET STORAGE EXTERNAL;
CREATE INDEX IF NOT EXISTS outbox_xact ON shardwire.outbox (xact, round);

-- While an INSERT .. ON CONFLICT runs again: the values that other shards hold, and the rows that proposed them.
CREATE UNLOGGED TABLE IF NOT EXISTS shardwire.conflicts (
    xact xid8 NOT NULL,
    key text NOT NULL,
    entry text COLLATE "C" NOT NULL,
    ordinal integer,
    proposed text
);
CREATE INDEX IF NOT EXISTS conflicts_xact ON shardwire.conflicts (xact, hashtext(entry));

-- It runs for each claim on another shard, so it qualifies its names instead of setting search_path.
CREATE OR REPLACE FUNCTION shardwire.check_secret(secret text) RETURNS void
LANGUAGE plpgsql STABLE SECURITY DEFINER AS $$
BEGIN
    PERFORM FROM shardwire.identity own
    WHERE pg_catalog.byteaeq(pg_catalog.sha256(pg_catalog.convert_to(own.secret, 'UTF8')),
                             pg_catalog.sha256(pg_catalog.convert_to(check_secret.secret, 'UTF8')));
    IF NOT FOUND THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for schema shardwire';
    END IF;
END $$;

-- Equal values give equal text, which every session reads back exactly.
CREATE OR REPLACE FUNCTION shardwire.portable_text(value anyelement) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET DateStyle = ISO SET IntervalStyle = iso_8601
SET TimeZone = UTC SET extra_float_digits = 3 SET bytea_output = hex
AS $$ SELECT format('%s', value) $$;

-- A parameter of this type tells a SECURITY DEFINER function who called it, since the caller has had to pass the check.
-- No other role may use it in a table or a function, where it could keep another's value.
DO $$
BEGIN
    IF to_regtype('shardwire.caller') IS NULL THEN
        CREATE DOMAIN shardwire.caller AS pg_catalog.name CHECK (VALUE OPERATOR(pg_catalog.=) CURRENT_USER);
        REVOKE USAGE ON DOMAIN shardwire.caller FROM PUBLIC;
    END IF;
END $$;

-- Every owner of a table with a key may call the functions below, but only for its own keys. `suffix` ends the name
-- of a key's function that only the owner may run. Its callers set search_path.
CREATE OR REPLACE FUNCTION shardwire.demand_key(caller name, id text, suffix text) RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF has_function_privilege(caller, to_regproc(format('shardwire.%I', 'key_' || id || suffix)), 'EXECUTE') IS NOT TRUE THEN
        RAISE insufficient_privilege USING MESSAGE = format('permission denied for key %s', id);
    END IF;
END $$;

-- The settings that it changes only spare the router a look at the table. Whatever is missed fails the commit.
CREATE OR REPLACE FUNCTION shardwire.post(
    key text, step text, owner integer, entry text, constraint_name text, is_deferred boolean,
    caller shardwire.caller DEFAULT CURRENT_USER) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    latest integer := coalesce(nullif(current_setting('shardwire.outbox_round', true), ''), '0');
    is_first boolean := true;
    guard tid := nullif(current_setting('shardwire.outbox_guard', true), '');
    ignored text := shardwire.demand_key(caller, key, CASE WHEN step IN ('deleted', 'updated', 'removed', 'restricted')
                                                           THEN '_parent_capture' ELSE '_capture' END);
BEGIN
    -- Any client can change a setting, so it only says where to look for the row whose trigger guards this round.
    IF guard IS NOT NULL THEN
        PERFORM FROM shardwire.outbox WHERE ctid = guard AND is_guarded AND round = latest;
        is_first := NOT FOUND;
    END IF;
    IF is_first THEN
        -- The client may have made all constraints immediate.
        SET CONSTRAINTS shardwire.outbox_is_drained DEFERRED;
    END IF;
    INSERT INTO shardwire.outbox
    VALUES (pg_current_xact_id(), latest, key, step, owner, entry, constraint_name, is_deferred, is_first)
    RETURNING ctid INTO guard;
    IF is_first THEN
        ignored := set_config('shardwire.outbox_guard', guard::text, true);
    END IF;
    IF constraint_name IS NOT NULL THEN
        ignored := set_config('shardwire.outbox_deferrable', 'on', true);
    END IF;
    IF NOT is_deferred THEN
        ignored := set_config(
            CASE WHEN step IN ('deleted', 'updated') THEN 'shardwire.outbox_actions' ELSE 'shardwire.outbox_checks' END,
            'on', true);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION shardwire.guard_outbox() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    PERFORM FROM shardwire.outbox WHERE xact = NEW.xact AND round = NEW.round LIMIT 1;
    IF FOUND THEN
        RAISE feature_not_supported USING
            MESSAGE = 'a write changed a key that holds across shards, and the router did not check it on the others',
            HINT = 'Write through a current router, and not from a deferred trigger or a cursor. If the key was added '
                   'just now, run the transaction again.';
    END IF;
    RETURN NULL;
END $$;

DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'shardwire.outbox'::regclass) THEN
        CREATE CONSTRAINT TRIGGER outbox_is_drained AFTER INSERT ON shardwire.outbox DEFERRABLE INITIALLY DEFERRED
        FOR EACH ROW WHEN (NEW.is_guarded) EXECUTE FUNCTION shardwire.guard_outbox();
        ALTER TABLE shardwire.outbox ENABLE ALWAYS TRIGGER outbox_is_drained;
    END IF;
END $$;

-- Takes out either the actions of foreign keys or the checks, in batches, ordered by step. A claim and a release of the
-- same value cancel out. `modes` says what SET CONSTRAINTS has deferred: by name, and under "" for all others.
CREATE OR REPLACE FUNCTION shardwire.drain(secret text, wants_actions boolean, is_whole boolean, modes jsonb)
RETURNS TABLE (step text, key text, owner integer, entries json)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off
SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    own xid8 := pg_current_xact_id_if_assigned();
    latest integer := coalesce(nullif(current_setting('shardwire.outbox_round', true), ''), '0');
    earliest integer := CASE WHEN is_whole THEN 0 ELSE latest END;
    posted shardwire.outbox;
    ignored text;
BEGIN
    ignored := shardwire.check_secret(secret);
    -- Most statements post one check, and it takes longer to start the general query than to do all the rest.
    DELETE FROM shardwire.outbox
    WHERE xact = own AND round >= earliest AND NOT wants_actions AND step IN ('claim', 'release', 'reference')
      AND constraint_name IS NULL
      AND NOT EXISTS (SELECT FROM shardwire.outbox WHERE xact = own AND round >= earliest OFFSET 1)
    RETURNING * INTO posted;
    IF FOUND THEN
        step := posted.step;
        key := posted.key;
        owner := posted.owner;
        entries := json_build_array(posted.entry);
        RETURN NEXT;
    ELSE
        RETURN QUERY
        WITH taken AS (
            DELETE FROM shardwire.outbox
            WHERE xact = own AND round >= earliest AND (step IN ('deleted', 'updated')) = wants_actions
              AND NOT (constraint_name IS NOT NULL
                       AND coalesce((modes -> constraint_name)::boolean, (modes -> '')::boolean, is_deferred))
            RETURNING CASE step WHEN 'release' THEN 'claim' ELSE step END AS step, key, owner, entry,
                      CASE step WHEN 'release' THEN -1 ELSE 1 END AS change
        ), netted AS (
            SELECT CASE WHEN sum(change) < 0 THEN 'release' ELSE step END AS step, key, owner, entry
            FROM taken WHERE step <> 'claims' GROUP BY taken.step, key, owner, entry HAVING sum(change) <> 0
        ), numbered AS (
            SELECT *, row_number() OVER (PARTITION BY step, key, owner ORDER BY entry) / 2000 AS batch FROM netted
        )
        SELECT step, key, owner, entries FROM (
            SELECT step, key, owner, batch, json_agg(entry) AS entries FROM numbered GROUP BY step, key, owner, batch
            UNION ALL SELECT 'claim', key, owner, 0, entry::json FROM taken WHERE step = 'claims') AS batches
        ORDER BY array_position('{deleted,updated,release,claim,reference,removed,restricted,changed}', step), owner, key, batch;
    END IF;
    IF wants_actions THEN
        ignored := set_config('shardwire.outbox_actions', '', true);
    ELSE
        ignored := set_config('shardwire.outbox_checks', '', true) || set_config('shardwire.outbox_round', (latest + 1)::text, true);
    END IF;
END $$;

-- Drops what was posted for a unique index.
CREATE OR REPLACE FUNCTION shardwire.forget(id text, caller shardwire.caller DEFAULT CURRENT_USER) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM shardwire.demand_key(caller, id, '_capture');
    DELETE FROM shardwire.outbox WHERE xact = pg_current_xact_id_if_assigned() AND key = id
      AND step IN ('claim', 'claims', 'release', 'changed');
END $$;

-- Has the next INSERT pass over the rows that propose these values.
CREATE OR REPLACE FUNCTION shardwire.expect_conflicts(secret text, id text, entries json) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM shardwire.demand_secret(secret);
    INSERT INTO shardwire.conflicts SELECT pg_current_xact_id(), id, json_array_elements_text(entries);
    PERFORM set_config('shardwire.conflicts', 'on', true);
END $$;

-- Has the next INSERT propose exactly these rows, whatever the table's triggers make of them.
CREATE OR REPLACE FUNCTION shardwire.expect_forwarded(secret text, id text, proposed json) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM shardwire.demand_secret(secret);
    INSERT INTO shardwire.conflicts SELECT pg_current_xact_id(), id, (number - 1)::text, number - 1, value
    FROM json_array_elements_text(proposed) WITH ORDINALITY given (value, number);
    PERFORM set_config('shardwire.conflicts', 'on', true);
END $$;

-- What becomes of a proposed row: '' if it stays, or the row that takes its place. NULL if it has an expected value, in
-- which case it is kept for the router, with its position among the proposed rows. The entry '*' expects any value.
CREATE OR REPLACE FUNCTION shardwire.divert(
    id text, value text, proposed anyelement, caller shardwire.caller DEFAULT CURRENT_USER) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    own xid8 := pg_current_xact_id();
    counter text := 'shardwire.proposed_' || id;
    seen integer := coalesce(nullif(current_setting(counter, true), ''), '0');
BEGIN
    PERFORM shardwire.demand_key(caller, id, '_capture');
    PERFORM set_config(counter, (seen + 1)::text, true);
    IF current_setting('shardwire.forwarding', true) = 'on' THEN
        RETURN coalesce((SELECT expected.proposed FROM shardwire.conflicts expected
                         WHERE xact = own AND hashtext(entry) = hashtext(seen::text COLLATE "C") AND key = id
                           AND entry = seen::text), '');
    END IF;
    INSERT INTO shardwire.conflicts
    SELECT own, id, value, seen, shardwire.portable_text(divert.proposed)
    WHERE EXISTS (SELECT FROM shardwire.conflicts
                  WHERE xact = own AND hashtext(entry) IN (hashtext(value COLLATE "C"), hashtext('*' COLLATE "C"))
                    AND key = id AND entry IN (value, '*'));
    RETURN CASE WHEN NOT FOUND THEN '' END;
END $$;

-- Ends the diversion. Returns the rows that were kept for one key, and last how many rows were proposed in all.
CREATE OR REPLACE FUNCTION shardwire.take_diverted(secret text, id text, ids json)
RETURNS TABLE (total integer, ordinal integer, entry text, proposed text)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
#variable_conflict use_column
DECLARE
    own xid8 := pg_current_xact_id();
    seen integer := coalesce(nullif(current_setting('shardwire.proposed_' || id, true), ''), '0');
BEGIN
    PERFORM shardwire.demand_secret(secret);
    RETURN QUERY
    WITH taken AS (DELETE FROM shardwire.conflicts WHERE xact = own RETURNING *)
    SELECT seen, ordinal, entry COLLATE "default", proposed FROM taken WHERE key = id AND ordinal IS NOT NULL ORDER BY 2;
    RETURN QUERY SELECT seen, NULL::integer, NULL::text, NULL::text;
    PERFORM set_config('shardwire.conflicts', '', true);
    PERFORM set_config('shardwire.proposed_' || other, '', true) FROM json_array_elements_text(ids) other;
END $$;

-- Waits for the prepared transactions that have written a table. One of them may have committed on another shard
-- already, and released the lock that the caller waited for there.
CREATE OR REPLACE FUNCTION shardwire.await_prepared(written regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    awaited text[];
    deadline timestamptz := clock_timestamp() + interval '30 seconds';
BEGIN
    IF NOT EXISTS (SELECT FROM pg_prepared_xact()) THEN
        RETURN;
    END IF;
    LOOP
        SELECT array_agg(virtualtransaction) INTO awaited FROM pg_locks
        WHERE pid IS NULL AND relation = written AND mode = 'RowExclusiveLock'
          AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND (awaited IS NULL OR virtualtransaction = ANY (awaited));
        EXIT WHEN awaited IS NULL;
        IF clock_timestamp() > deadline THEN
            RAISE lock_not_available USING MESSAGE = format('a commit that wrote table %s is still in doubt', written);
        END IF;
        PERFORM pg_sleep(0.002);
    END LOOP;
END $$;

GRANT EXECUTE ON FUNCTION shardwire.check_secret, shardwire.portable_text, shardwire.drain, shardwire.expect_conflicts,
    shardwire.expect_forwarded, shardwire.take_diverted, shardwire.await_prepared TO PUBLIC;
