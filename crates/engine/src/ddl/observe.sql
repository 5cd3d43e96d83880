-- For each table that this transaction has used: its OID, whose it is, the rows written, and the scans.
SELECT oid, owner, written, scans
FROM (
  SELECT c.oid,
         CASE WHEN c.relpersistence = 't' THEN 'session'
              WHEN c.relisshared THEN 'server'
              WHEN c.oid < 16384 AND c.relname NOT LIKE 'pg\_largeobject%' THEN 'schema'
              ELSE 'user' END AS owner,
         pg_catalog.pg_stat_get_xact_tuples_inserted(c.oid) + pg_catalog.pg_stat_get_xact_tuples_updated(c.oid)
           + pg_catalog.pg_stat_get_xact_tuples_deleted(c.oid) AS written,
         pg_catalog.pg_stat_get_xact_numscans(c.oid)
           + (SELECT coalesce(pg_catalog.sum(pg_catalog.pg_stat_get_xact_numscans(indexrelid)), 0)
              FROM pg_catalog.pg_index WHERE indrelid = c.oid) AS scans
  FROM pg_catalog.pg_class c
  WHERE c.relkind = 'r' AND c.relname <> 'pg_shdepend'
    -- An extension's script fills its own tables alike on every shard.
    AND c.oid NOT IN (SELECT objid FROM pg_catalog.pg_depend WHERE deptype = 'e' AND classid = 1259)
) AS tables
WHERE written > 0 OR scans > 0 OR owner = 'session'
