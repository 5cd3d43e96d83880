-- The values that this connection has last drawn from these sequences, and then lastval, with spaces between.
-- A - stands for no value, and a ? for one that cannot be read. It runs ahead of another client's statement, so it must
-- neither fail nor wait for a lock.
CREATE OR REPLACE FUNCTION shardwire.drawn(sequences text[]) RETURNS text
LANGUAGE plpgsql SET lock_timeout = '1ms' AS $$
DECLARE
    name pg_catalog.text;
    drawn pg_catalog.text[];
BEGIN
    FOREACH name IN ARRAY pg_catalog.array_append(sequences, NULL) LOOP
        BEGIN
            drawn := pg_catalog.array_append(drawn, (CASE WHEN name IS NULL THEN pg_catalog.lastval()
                ELSE pg_catalog.currval(name::pg_catalog.regclass) END)::pg_catalog.text);
        EXCEPTION
            WHEN object_not_in_prerequisite_state THEN drawn := pg_catalog.array_append(drawn, '-');
            WHEN OTHERS THEN drawn := pg_catalog.array_append(drawn, '?');
        END;
    END LOOP;
    RETURN pg_catalog.array_to_string(drawn, ' ');
END $$;

-- These two stand in for Postgres's own. They fall back on what the client has drawn on other connections.
CREATE OR REPLACE FUNCTION shardwire.currval(sequence regclass, elsewhere jsonb) RETURNS bigint
LANGUAGE plpgsql STRICT AS $$
DECLARE
    value bigint;
BEGIN
    RETURN pg_catalog.currval(sequence);
EXCEPTION WHEN object_not_in_prerequisite_state THEN
    SELECT pg_catalog.jsonb_extract_path_text(elsewhere, address.object_names[1], address.object_names[2]) INTO value
    FROM pg_catalog.pg_identify_object_as_address('pg_catalog.pg_class'::pg_catalog.regclass, sequence, 0) address;
    IF value IS NULL THEN RAISE; END IF;
    RETURN value;
END $$;

CREATE OR REPLACE FUNCTION shardwire.lastval(elsewhere text) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    RETURN pg_catalog.lastval();
EXCEPTION WHEN object_not_in_prerequisite_state THEN
    IF elsewhere OPERATOR(pg_catalog.=) '' THEN RAISE; END IF;
    IF EXISTS (SELECT FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid OPERATOR(pg_catalog.=) c.relnamespace
               WHERE n.nspname OPERATOR(pg_catalog.=) pg_catalog.json_array_element_text(elsewhere::pg_catalog.json, 1)::pg_catalog.name
                 AND c.relname OPERATOR(pg_catalog.=) pg_catalog.json_array_element_text(elsewhere::pg_catalog.json, 2)::pg_catalog.name
                 AND CASE WHEN c.relkind OPERATOR(pg_catalog.=) 'S'
                     THEN NOT pg_catalog.has_sequence_privilege(c.oid, 'SELECT, USAGE') END) THEN
        RAISE insufficient_privilege USING MESSAGE = pg_catalog.format(
            'permission denied for sequence %s', pg_catalog.json_array_element_text(elsewhere::pg_catalog.json, 2));
    END IF;
    RETURN pg_catalog.json_array_element_text(elsewhere::pg_catalog.json, 0);
END $$;

-- Stands in for Postgres's own where the name is computed, and notes that name. No catalog lists custom settings.
CREATE OR REPLACE FUNCTION shardwire.set_config(name text, value text, is_local boolean) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    noted pg_catalog.text[] := pg_catalog.string_to_array(pg_catalog.current_setting('shardwire.set_names', true), ' ');
    result pg_catalog.text := pg_catalog.set_config(name, value, is_local);
BEGIN
    IF pg_catalog.array_position(noted, name) IS NULL THEN
        noted := pg_catalog.array_append(noted, name);
        PERFORM pg_catalog.set_config('shardwire.set_names', pg_catalog.array_to_string(noted, ' '), true);
    END IF;
    RETURN result;
END $$;

-- Stands in for Postgres's own, since the router listens for its clients.
CREATE OR REPLACE FUNCTION shardwire.pg_listening_channels(channels json) RETURNS SETOF text
LANGUAGE sql STABLE AS 'SELECT pg_catalog.json_array_elements_text(channels)';

GRANT EXECUTE ON FUNCTION shardwire.drawn(text[]), shardwire.currval(regclass, jsonb), shardwire.lastval(text),
    shardwire.set_config(text, text, boolean), shardwire.pg_listening_channels(json) TO PUBLIC;
