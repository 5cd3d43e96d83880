-- What users made in a database, as SQL names it. Extensions and the public schema may be there from the start.
SELECT o.type, o.identity FROM (
    SELECT tableoid, oid FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'public', 'shardwire')
        AND oid NOT IN (SELECT extnamespace FROM pg_extension)
    UNION ALL
    SELECT classid, objid FROM pg_depend JOIN pg_namespace n ON (refclassid, refobjid) = (n.tableoid, n.oid)
    WHERE deptype = 'n' AND classid <> 'pg_extension'::regclass AND nspname !~ '^pg_'
        AND nspname NOT IN ('information_schema', 'shardwire')
    UNION ALL
    SELECT tableoid, oid FROM pg_foreign_server
    UNION ALL
    SELECT tableoid, oid FROM pg_foreign_data_wrapper
    UNION ALL
    SELECT tableoid, oid FROM pg_cast WHERE oid >= 16384
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (pg_cast.tableoid, pg_cast.oid, 'i'))
) AS made (class, id), pg_identify_object(class, id, 0) o
WHERE NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid) = (class, id) AND deptype = 'e')
ORDER BY o.type <> 'schema', o.type <> 'table', id
