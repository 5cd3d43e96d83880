-- Postgres cannot prepare a transaction that has notified. So users' functions call `shardwire.pg_notify`, which holds a
-- notification until the commit, as an event of a deferred trigger. A plain commit fires the trigger, which sends it.
-- Before a commit over several shards, the router collects the notifications, and sends them afterwards.
CREATE UNLOGGED TABLE IF NOT EXISTS shardwire.notifications (
    channel text NOT NULL,
    payload text NOT NULL,
    -- Both are set only in a row that waits for the router. No row is ever committed.
    xact xid8,
    ordinal bigint
) WITH (vacuum_truncate = off);
CREATE INDEX IF NOT EXISTS notifications_xact ON shardwire.notifications (xact) WHERE xact IS NOT NULL;

CREATE OR REPLACE FUNCTION shardwire.pg_notify(channel text, payload text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    held tid;
BEGIN
    -- Postgres reports a bad argument itself, and a read-only transaction cannot hold anything.
    IF (octet_length(channel) BETWEEN 1 AND 63) IS NOT TRUE OR octet_length(payload) >= 8000
       OR current_setting('transaction_read_only') = 'on' THEN
        PERFORM pg_catalog.pg_notify(channel, payload);
        RETURN;
    END IF;
    -- The client may have made all constraints immediate.
    SET CONSTRAINTS shardwire.deliver_notification DEFERRED;
    INSERT INTO shardwire.notifications VALUES (channel, coalesce(payload, '')) RETURNING ctid INTO held;
    -- The trigger's event outlives the row.
    DELETE FROM shardwire.notifications WHERE ctid = held;
END $$;

-- Stands in for NOTIFY, which leaves FOUND as it is.
CREATE OR REPLACE PROCEDURE shardwire.notify(channel text, payload text DEFAULT '') LANGUAGE plpgsql AS $$
BEGIN
    PERFORM shardwire.pg_notify(channel, payload);
END $$;

-- The setting `shardwire.notifications` is `keep` during a client's SET CONSTRAINTS. While the router collects, it is
-- the number of those collected.
CREATE OR REPLACE FUNCTION shardwire.deliver_notification() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    mode text := current_setting('shardwire.notifications', true);
BEGIN
    IF coalesce(mode, '') = '' OR current_setting('transaction_read_only') = 'on' THEN
        mode := pg_catalog.pg_notify(NEW.channel, NEW.payload);
    ELSIF mode = 'keep' THEN
        PERFORM shardwire.pg_notify(NEW.channel, NEW.payload);
    ELSE
        INSERT INTO shardwire.notifications VALUES (NEW.channel, NEW.payload, pg_current_xact_id(),
            set_config('shardwire.notifications', (mode::bigint + 1)::text, true)::bigint);
    END IF;
    RETURN NULL;
END $$;

DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'shardwire.notifications'::regclass) THEN
        CREATE CONSTRAINT TRIGGER deliver_notification AFTER INSERT ON shardwire.notifications
        DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.xact IS NULL)
        EXECUTE FUNCTION shardwire.deliver_notification();
        ALTER TABLE shardwire.notifications ENABLE ALWAYS TRIGGER deliver_notification;
    END IF;
END $$;

-- Those that this transaction has collected, in order, as pairs of channel and payload.
CREATE OR REPLACE FUNCTION shardwire.take_notifications() RETURNS text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    WITH taken AS (DELETE FROM shardwire.notifications WHERE xact = pg_current_xact_id_if_assigned() RETURNING *)
    SELECT coalesce(json_agg(json_build_array(channel, payload) ORDER BY ordinal)::text, '') FROM taken
$$;

-- Routers of 0.1.0 read only format 1, and would not collect what is held.
CREATE OR REPLACE FUNCTION shardwire.raise_format(secret text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM shardwire.demand_secret(secret);
    UPDATE shardwire.identity SET format = 2 WHERE format < 2;
END $$;

-- Gives a user's function another body, with the caller's rights, and leaves the rest of its definition as it is.
CREATE OR REPLACE FUNCTION shardwire.replace_body(secret text, schema_name name, function_name name, old text, new text)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET check_function_bodies = off AS $$
DECLARE
    definition text;
BEGIN
    FOR definition IN
        SELECT pg_get_functiondef(p.oid) FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
        WHERE proname = function_name AND nspname = schema_name AND prosrc = old
          AND pg_has_role(proowner, 'USAGE') AND has_schema_privilege(n.oid, 'CREATE')
    LOOP
        PERFORM shardwire.raise_format(secret);
        EXECUTE overlay(definition PLACING new FROM strpos(definition, '$' || old || '$') + 1 FOR length(old));
    END LOOP;
END $$;

-- A body as its user wrote it. Each change in it reads /*shardwire:OLD*/NEW/*shardwire*/.
CREATE OR REPLACE FUNCTION shardwire.as_written(body text) RETURNS text LANGUAGE sql IMMUTABLE STRICT
AS $$ SELECT pg_catalog.regexp_replace(body, '/[*]shardwire:(.*?)[*]/.*?/[*]shardwire[*]/', E'\\1', 'g') $$;

CREATE OR REPLACE FUNCTION shardwire.pg_get_functiondef(oid) RETURNS text LANGUAGE sql STABLE STRICT
AS 'SELECT shardwire.as_written(pg_catalog.pg_get_functiondef($1))';

SELECT shardwire.make_private('FUNCTION', 'shardwire.deliver_notification');
GRANT EXECUTE ON ROUTINE shardwire.pg_notify, shardwire.notify, shardwire.take_notifications, shardwire.raise_format,
    shardwire.replace_body, shardwire.as_written, shardwire.pg_get_functiondef TO PUBLIC;
