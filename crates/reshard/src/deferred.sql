-- What waits until the rows are in, with statements to drop each and to make it again.
-- Indexes are built faster then. Only those qualify that their definition describes in full, and that nothing else
-- depends on.
SELECT
    CASE WHEN k.oid IS NULL THEN format('DROP INDEX %s', i.oid::regclass)
         ELSE format('ALTER TABLE ONLY %s DROP CONSTRAINT %I', t.oid::regclass, conname) END,
    pg_get_indexdef(i.oid) || CASE WHEN k.oid IS NULL THEN '' ELSE format(
        '; ALTER TABLE ONLY %s ADD CONSTRAINT %I %s USING INDEX %I', t.oid::regclass, conname,
        CASE contype WHEN 'p' THEN 'PRIMARY KEY' ELSE 'UNIQUE' END, i.relname) END
FROM pg_index
JOIN pg_class i ON i.oid = indexrelid
JOIN pg_class t ON t.oid = indrelid
JOIN pg_namespace n ON n.oid = t.relnamespace
LEFT JOIN pg_constraint k ON conindid = i.oid AND conrelid = t.oid AND contype IN ('p', 'u', 'x')
WHERE t.relkind = 'r' AND nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'shardwire')
    AND NOT (i.relispartition OR indisclustered OR indisreplident OR indisexclusion) AND indimmediate
    AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (t.tableoid, t.oid, 'e'))
    AND NOT EXISTS (SELECT FROM pg_depend WHERE (refclassid, refobjid) = (i.tableoid, i.oid))
    AND NOT EXISTS (SELECT FROM pg_depend WHERE (refclassid, refobjid) = (k.tableoid, k.oid) AND deptype <> 'i')
    AND NOT EXISTS (SELECT FROM pg_description WHERE (classoid, objoid) = (i.tableoid, i.oid))
    AND NOT EXISTS (SELECT FROM pg_description WHERE (classoid, objoid) = (k.tableoid, k.oid))
    AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = i.oid AND attstattarget >= 0)
UNION ALL
-- Old rows may break a constraint that is NOT VALID. Children get theirs back with the parent's.
SELECT format('ALTER %s DROP CONSTRAINT %I', owner, conname),
    format('ALTER %s ADD CONSTRAINT %I %s; COMMENT ON CONSTRAINT %2$I ON %4$s IS %5$L', owner, conname,
        pg_get_constraintdef(k.oid), regexp_replace(owner, '^TABLE ', ''), obj_description(k.oid, 'pg_constraint'))
FROM pg_constraint k,
    LATERAL (SELECT CASE WHEN conrelid = 0 THEN 'DOMAIN ' || contypid::regtype ELSE 'TABLE ' || conrelid::regclass END) AS o (owner)
WHERE contype IN ('c', 'n') AND NOT convalidated AND coninhcount = 0
