-- Stands for the rows of a subquery that has failed, and raises its error if they are read.
CREATE OR REPLACE FUNCTION shardwire.fail(code text, message text, detail text, hint text) RETURNS SETOF record
LANGUAGE plpgsql AS $$
BEGIN
    CASE
    WHEN detail IS NULL AND hint IS NULL THEN RAISE USING ERRCODE = code, MESSAGE = message;
    WHEN detail IS NULL THEN RAISE USING ERRCODE = code, MESSAGE = message, HINT = hint;
    WHEN hint IS NULL THEN RAISE USING ERRCODE = code, MESSAGE = message, DETAIL = detail;
    ELSE RAISE USING ERRCODE = code, MESSAGE = message, DETAIL = detail, HINT = hint;
    END CASE;
END $$;

GRANT EXECUTE ON FUNCTION shardwire.fail(text, text, text, text) TO PUBLIC;
