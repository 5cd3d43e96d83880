-- What a source holds that logical decoding cannot carry, or that this role may not publish: a problem and its fix.
WITH tables AS (
    SELECT c.oid, relowner, relpersistence FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind = 'r' AND nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'shardwire')
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e'))
)
SELECT 'wal_level is ' || current_setting('wal_level'), 'Set wal_level = logical, and restart the server.'
WHERE current_setting('wal_level') <> 'logical'
UNION ALL
SELECT format('the role %I may not replicate', rolname), format('Run ALTER ROLE %I REPLICATION.', rolname)
FROM pg_roles WHERE rolname = current_user AND NOT (rolsuper OR rolreplication)
    AND NOT EXISTS (SELECT FROM pg_roles r WHERE r.rolname = 'rds_replication' AND pg_has_role(r.oid, 'MEMBER'))
UNION ALL
SELECT format('the role does not own table %s', oid::regclass), format('Run GRANT %s TO %I.', relowner::regrole, current_user)
FROM tables WHERE NOT pg_has_role(relowner, 'USAGE')
UNION ALL
SELECT format('row security hides rows of table %s from the role', oid::regclass),
    format('Run ALTER ROLE %I BYPASSRLS on the old and the new servers.', current_user)
FROM tables WHERE row_security_active(oid)
UNION ALL
SELECT format('table %s is unlogged, so its changes cannot be followed', oid::regclass),
    format('Run ALTER TABLE %s SET LOGGED.', oid::regclass)
FROM tables WHERE relpersistence = 'u'
UNION ALL
SELECT format('%I on table %s is enabled for replicas, so it would fire again on the new shards', name, t.oid::regclass),
    'Use plain ENABLE for it until the reshard is done.'
FROM tables t JOIN (
    SELECT tgrelid, tgname FROM pg_trigger WHERE tgenabled IN ('A', 'R') AND tgname !~ '^~?shardwire_[0-9a-f]{16}'
    UNION ALL SELECT ev_class, rulename FROM pg_rewrite WHERE ev_enabled IN ('A', 'R')
) AS firing (relation, name) ON relation = t.oid
UNION ALL
SELECT 'it has large objects, which cannot be moved', 'Store their contents in bytea columns, and remove them.'
WHERE EXISTS (SELECT FROM pg_largeobject_metadata)
