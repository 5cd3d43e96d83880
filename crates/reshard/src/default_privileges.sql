-- Statements that take back the default privileges set since the database was claimed, revocations first.
WITH changed AS (
    SELECT defaclrole, defaclnamespace, defaclacl, translate(defaclobjtype::text, 'S', 's')::"char" AS kind,
        format('ALTER DEFAULT PRIVILEGES FOR ROLE %s', defaclrole::regrole)
            || coalesce(' IN SCHEMA ' || nullif(defaclnamespace, 0)::regnamespace, '') AS head,
        CASE defaclobjtype WHEN 'r' THEN 'TABLES' WHEN 'S' THEN 'SEQUENCES' WHEN 'f' THEN 'FUNCTIONS'
            WHEN 'T' THEN 'TYPES' WHEN 'n' THEN 'SCHEMAS' ELSE 'LARGE OBJECTS' END AS objects
    FROM pg_default_acl
    WHERE age(xmin) BETWEEN 0 AND (SELECT age(xmin) FROM pg_class WHERE oid = 'shardwire.identity'::regclass)
        AND pg_has_role(defaclrole, 'USAGE')
)
SELECT format('%s REVOKE ALL ON %s FROM %s', head, objects, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')), 1 AS turn
FROM changed, aclexplode(defaclacl)
UNION
SELECT format('%s GRANT %s ON %s TO %s', head, privilege_type, objects, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')), 2
FROM changed, aclexplode(acldefault(kind, defaclrole)) WHERE defaclnamespace = 0
ORDER BY turn
