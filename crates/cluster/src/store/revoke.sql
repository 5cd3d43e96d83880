-- Default privileges may have handed the new tables, or the right to create in the schema, to other roles.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('REVOKE %s FROM %s', what, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM (
            SELECT 'ALL ON ' || oid::regclass, relowner, relacl FROM pg_class WHERE relnamespace = 'shardwire'::regnamespace
            UNION ALL
            SELECT 'CREATE ON SCHEMA shardwire', nspowner, nspacl FROM pg_namespace WHERE nspname = 'shardwire'
        ) AS objects (what, owner, acl), aclexplode(acl)
        WHERE grantee <> owner
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
