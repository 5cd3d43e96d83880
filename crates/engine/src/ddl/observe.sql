-- For each table that this transaction has used: its OID, whose it is, the rows written, and the scans.
--
-- Unless $1 is true, the only users' tables looked at are those that it has created, or has locked in order to write
-- them. That leaves out scans, and writes that a caught error has undone.
WITH locks AS MATERIALIZED (
  SELECT relation, mode FROM pg_catalog.pg_locks WHERE pid = pg_catalog.pg_backend_pid() AND relation >= 16384
), tables (oid, relname, relpersistence, relisshared) AS MATERIALIZED (
  SELECT oid, relname, relpersistence, relisshared FROM pg_catalog.pg_class WHERE oid < 16384 AND relkind = 'r'
  UNION ALL
  SELECT oid, relname, relpersistence, relisshared FROM pg_catalog.pg_class WHERE $1 AND oid >= 16384 AND relkind = 'r'
  UNION ALL
  SELECT oid, relname, relpersistence, relisshared FROM pg_catalog.pg_class
  WHERE NOT $1 AND relkind = 'r' AND oid = ANY (ARRAY(
    SELECT relation FROM locks
    -- The row of a system column is written only when its table is created.
    WHERE mode = 'RowExclusiveLock'
       OR (SELECT pg_catalog.age(xmin) <= 0 FROM pg_catalog.pg_attribute WHERE attrelid = relation AND attnum = -1)))
), counts AS MATERIALIZED (
  SELECT oid,
         CASE WHEN relpersistence = 't' THEN 'session'
              WHEN relisshared THEN 'server'
              WHEN oid < 16384 AND relname NOT LIKE 'pg\_largeobject%' THEN 'schema'
              ELSE 'user' END AS owner,
         pg_catalog.pg_stat_get_xact_tuples_inserted(oid) + pg_catalog.pg_stat_get_xact_tuples_updated(oid)
           + pg_catalog.pg_stat_get_xact_tuples_deleted(oid) AS written,
         CASE WHEN $1 THEN pg_catalog.pg_stat_get_xact_numscans(oid)
           + (SELECT coalesce(pg_catalog.sum(pg_catalog.pg_stat_get_xact_numscans(indexrelid)), 0)
              FROM pg_catalog.pg_index WHERE indrelid = oid) ELSE 0 END AS scans
  FROM tables WHERE relname <> 'pg_shdepend'
)
SELECT oid, owner, written, scans FROM counts
WHERE (written > 0 OR scans > 0 OR owner = 'session')
  -- An extension's script fills its own tables alike on every shard.
  AND NOT EXISTS (SELECT FROM pg_catalog.pg_depend WHERE classid = 1259 AND objid = oid AND deptype = 'e' OFFSET 0)
