-- These sequences are variables that no transaction isolates. `commit_stamp` changes whenever a commit over several
-- shards comes from another router than the one in `last_committer`. A crash empties both, which is a change too.
CREATE UNLOGGED SEQUENCE IF NOT EXISTS shardwire.commit_stamp MINVALUE 0;
CREATE UNLOGGED SEQUENCE IF NOT EXISTS shardwire.last_committer MINVALUE 0;
-- Changes just before a schema change commits.
CREATE SEQUENCE IF NOT EXISTS shardwire.schema_stamp MINVALUE 0;

-- Every commit over several shards calls the next two functions, so they qualify their names instead of setting
-- search_path. This one runs before the commit becomes visible here. A router of 0 is not known.
CREATE OR REPLACE FUNCTION shardwire.mark_commit(router bigint) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    IF pg_catalog.int8eq(router, 0)
       OR pg_catalog.int8eq(pg_catalog.pg_sequence_last_value('shardwire.last_committer'), router) IS NOT TRUE THEN
        PERFORM pg_catalog.setval('shardwire.commit_stamp', pg_catalog.int8abs(
            pg_catalog.int8div(pg_catalog.uuid_hash_extended(pg_catalog.gen_random_uuid(), 0), 2)));
        PERFORM pg_catalog.setval('shardwire.last_committer', router);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION shardwire.decide(secret text, transaction_id text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    INSERT INTO shardwire.decisions SELECT transaction_id FROM shardwire.identity own
    WHERE pg_catalog.byteaeq(pg_catalog.sha256(pg_catalog.convert_to(own.secret, 'UTF8')),
                             pg_catalog.sha256(pg_catalog.convert_to(decide.secret, 'UTF8')));
    IF NOT FOUND THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for schema shardwire';
    END IF;
END $$;

-- An insert first takes the owner lock, which a coordinator may have held since it joined the transaction. So the trial
-- insert of any router's recovery waits for a commit in progress, even if that has yet to insert its id.
ALTER TABLE shardwire.decisions DROP CONSTRAINT IF EXISTS takes_owner_lock, ADD CONSTRAINT takes_owner_lock
    CHECK (pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtextextended(pg_catalog.substr(id, 17, 32), 0)) IS NOT NULL) NOT VALID;

-- Every read of several shards calls this, so it qualifies its names instead of setting search_path.
CREATE OR REPLACE FUNCTION shardwire.stamps(OUT commits bigint, OUT schema bigint)
LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    -- A standby cannot read an unlogged sequence.
    commits := CASE WHEN NOT pg_catalog.pg_is_in_recovery() THEN pg_catalog.pg_sequence_last_value('shardwire.commit_stamp') END;
    schema := pg_catalog.pg_sequence_last_value('shardwire.schema_stamp');
END $$;

-- Waits for a prepared transaction to end. Its name ends with a bit mask of its shards. If it wrote none of the shards
-- in `seen`, the caller can depend on it only through a third transaction, and waits only while it is young.
CREATE OR REPLACE FUNCTION shardwire.await_commit(name text, since timestamptz, seen bigint) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    is_needed boolean := coalesce(('x' || substring(name FROM '-([0-9a-f]{16})$'))::bit(64)::bigint & seen <> 0, true);
    started timestamptz := clock_timestamp();
BEGIN
    WHILE EXISTS (SELECT FROM pg_prepared_xact() WHERE gid = name) LOOP
        EXIT WHEN NOT is_needed AND clock_timestamp() > since + interval '1 s';
        IF clock_timestamp() > started + interval '5 s' THEN
            RAISE lock_not_available USING MESSAGE = 'timed out waiting for a commit that is in doubt',
                DETAIL = format('The prepared transaction is %s.', name),
                HINT = 'A shard or another router has stopped answering. Try again.';
        END IF;
        PERFORM pg_sleep(greatest(0.001, extract(epoch FROM clock_timestamp() - started) / 10));
    END LOOP;
END $$;

-- Every SERIALIZABLE transaction over several shards uses this row on each, so that the shards order them alike.
CREATE TABLE IF NOT EXISTS shardwire.ticket (singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton), number bigint);
INSERT INTO shardwire.ticket VALUES (true, 0) ON CONFLICT DO NOTHING;

CREATE OR REPLACE FUNCTION shardwire.read_ticket() RETURNS bigint
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS 'SELECT number FROM shardwire.ticket';

CREATE OR REPLACE FUNCTION shardwire.take_ticket() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s'
AS 'UPDATE shardwire.ticket SET number = number + 1';

-- Opens a cursor whose name and query are the row of the portal "shardwire.query". A STABLE function uses the snapshot
-- of its caller, so a portal that calls this for each of its rows lends its snapshot to later queries.
CREATE OR REPLACE FUNCTION shardwire.open_cursor(call_number integer) RETURNS void
LANGUAGE plpgsql STABLE SET cursor_tuple_fraction = 1 AS $$
DECLARE
    source pg_catalog.refcursor := 'shardwire.query';
    target pg_catalog.refcursor;
    query pg_catalog.text;
BEGIN
    FETCH source INTO target, query;
    OPEN target NO SCROLL FOR EXECUTE query;
END $$;

-- Holds a statement up after it has taken its snapshot, for as long as the router keeps this advisory lock.
CREATE OR REPLACE FUNCTION shardwire.pass_gate(key bigint) RETURNS boolean
LANGUAGE sql SET lock_timeout = 0
AS 'SELECT pg_catalog.pg_advisory_lock_shared(key); SELECT pg_catalog.pg_advisory_unlock_shared(key)';

-- A value as SQL that reads back exactly, under any settings.
CREATE OR REPLACE FUNCTION shardwire.literal(value anyelement) RETURNS text
LANGUAGE plpgsql STABLE SET DateStyle = ISO SET IntervalStyle = iso_8601 SET extra_float_digits = 3 AS $$
BEGIN
    RETURN pg_catalog.format('(%L::%s)', value, pg_catalog.format_type(pg_catalog.pg_typeof(value), -1));
END $$;

-- The names that "shardwire restore-point" has used, also in attempts that failed.
CREATE TABLE IF NOT EXISTS shardwire.restore_points (name text PRIMARY KEY, created timestamptz NOT NULL DEFAULT now());

-- A router adds a row, and deletes it once it shows on a standby. Only then does that standby answer reads.
CREATE TABLE IF NOT EXISTS shardwire.standby_markers (id bigint PRIMARY KEY, created timestamptz NOT NULL DEFAULT now());

GRANT EXECUTE ON FUNCTION shardwire.mark_commit, shardwire.stamps, shardwire.await_commit, shardwire.read_ticket,
    shardwire.take_ticket, shardwire.open_cursor, shardwire.pass_gate, shardwire.literal TO PUBLIC;

-- The rows that a cursor lists as two arrays, and the latest version of each.
CREATE OR REPLACE FUNCTION shardwire.versions(name text) RETURNS TABLE (relation oid, place tid)
LANGUAGE sql STABLE ROWS 100 SET search_path = pg_catalog, pg_temp AS $$
    SELECT relation, unnest(ARRAY[place, currtid2(relation::regclass::text, place)])
    FROM shardwire.batch(name) AS (tables oid[], places tid[]), unnest(tables, places) AS listed (relation, place)
$$;

-- Whether a row that has been updated again is a version of one of those.
CREATE OR REPLACE FUNCTION shardwire.is_version(wanted oid, version tid, name text) RETURNS boolean
LANGUAGE plpgsql STABLE COST 10000 SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    latest tid := currtid2(wanted::regclass::text, version);
    is_listed boolean;
BEGIN
    LOOP
        is_listed := EXISTS (SELECT FROM shardwire.versions(name) WHERE relation = wanted AND place = latest);
        EXIT WHEN is_listed OR currtid2(wanted::regclass::text, version) = latest;
        latest := currtid2(wanted::regclass::text, version);
    END LOOP;
    RETURN is_listed;
END $$;

GRANT EXECUTE ON FUNCTION shardwire.versions, shardwire.is_version TO PUBLIC;
