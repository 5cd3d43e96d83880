-- What would keep this role from moving rows of the tables $1 to or from this shard: a problem and its fix.
WITH tables AS (SELECT oid, relowner FROM pg_class WHERE oid IN (SELECT to_regclass(name) FROM unnest($1::text[]) name))
SELECT 'max_prepared_transactions is 0', 'Set it to at least max_connections, and restart the server.'
WHERE current_setting('max_prepared_transactions') = '0'
UNION ALL
SELECT 'the role may not turn triggers and foreign keys off while rows move',
    format('Run GRANT SET ON PARAMETER session_replication_role TO %I.', current_user)
WHERE NOT has_parameter_privilege('session_replication_role', 'SET')
UNION ALL
SELECT format('the role does not own table %s', oid::regclass), format('Run GRANT %s TO %I.', relowner::regrole, current_user)
FROM tables WHERE NOT pg_has_role(relowner, 'USAGE')
UNION ALL
SELECT format('row security hides rows of table %s from the role', oid::regclass),
    format('Run ALTER ROLE %I BYPASSRLS.', current_user)
FROM tables WHERE row_security_active(oid)
UNION ALL
SELECT format('%I on table %s is enabled for replicas, so it would fire for the moving rows', name, t.oid::regclass),
    'Use plain ENABLE for it until the rows have moved.'
FROM tables t JOIN (
    SELECT tgrelid, tgname FROM pg_trigger WHERE tgenabled IN ('A', 'R') AND tgname !~ '^~?shardwire_[0-9a-f]{16}'
    UNION ALL SELECT ev_class, rulename FROM pg_rewrite WHERE ev_enabled IN ('A', 'R')
) AS firing (relation, name) ON relation = t.oid
