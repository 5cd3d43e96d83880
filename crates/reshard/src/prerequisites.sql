-- The roles and extensions that a dump of this database's schema names.
SELECT 'role', rolname::text FROM pg_roles WHERE oid IN (
    SELECT refobjid FROM pg_shdepend s JOIN pg_database d ON d.oid = dbid
    WHERE datname = current_database() AND refclassid = 'pg_authid'::regclass AND deptype IN ('o', 'a', 'r')
        AND classid NOT IN ('pg_extension'::regclass, 'pg_publication'::regclass, 'pg_subscription'::regclass)
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (s.classid, s.objid, 'e')))
UNION ALL
SELECT 'extension', extname FROM pg_extension
