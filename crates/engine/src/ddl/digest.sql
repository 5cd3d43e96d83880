-- A sum over users' permanent objects, in terms that hold no OID, and so the same on shards that have the same schema.
--
-- Unless $1 is true, it covers only what this transaction has changed, and counts what it has dropped.
WITH schemas AS NOT MATERIALIZED (
  SELECT oid, nspname FROM pg_catalog.pg_namespace
  WHERE nspname NOT LIKE 'pg\_%' AND nspname NOT IN ('information_schema', 'shardwire')
), locks AS MATERIALIZED (
  SELECT DISTINCT relation, objid FROM pg_catalog.pg_locks
  WHERE NOT $1 AND pid = pg_catalog.pg_backend_pid() AND locktype IN ('relation', 'object')
    AND coalesce(relation, objid) >= 16384 AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock')
), relations AS MATERIALIZED (
  SELECT c.oid, pg_catalog.concat(nspname, '.', relname) AS name
  FROM pg_catalog.pg_class c JOIN schemas s ON s.oid = relnamespace
  WHERE $1 OR c.oid = ANY (ARRAY(SELECT relation FROM locks))
), objects (description) AS (
  SELECT name FROM relations
  UNION ALL
  SELECT pg_catalog.concat(name, part) FROM relations r, LATERAL (
    SELECT pg_catalog.concat(attname, pg_catalog.format_type(atttypid, atttypmod), attnotnull)
    FROM pg_catalog.pg_attribute WHERE attrelid = r.oid AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT ' inherits' FROM pg_catalog.pg_inherits WHERE inhrelid = r.oid
    UNION ALL SELECT pg_catalog.concat(conname, convalidated) FROM pg_catalog.pg_constraint WHERE conrelid = r.oid
    OFFSET 0
  ) AS parts (part)
  UNION ALL
  SELECT pg_catalog.concat(nspname, conname, convalidated)
  FROM pg_catalog.pg_constraint c JOIN schemas s ON s.oid = connamespace
  WHERE contypid >= 16384 AND ($1 OR pg_catalog.age(c.xmin) <= 0)
  UNION ALL
  SELECT pg_catalog.concat(nspname, typname, typnotnull) FROM pg_catalog.pg_type t JOIN schemas s ON s.oid = typnamespace
  WHERE t.oid >= 16384 AND ($1 OR pg_catalog.age(t.xmin) <= 0)
  UNION ALL
  SELECT pg_catalog.concat(nspname, proname) FROM pg_catalog.pg_proc p JOIN schemas s ON s.oid = pronamespace
  WHERE p.oid >= 16384 AND ($1 OR pg_catalog.age(p.xmin) <= 0)
  UNION ALL
  SELECT 'dropped' FROM locks WHERE (SELECT oid FROM pg_catalog.pg_class WHERE oid = relation) IS NULL
)
SELECT coalesce(pg_catalog.sum(pg_catalog.hashtext(description COLLATE pg_catalog."C")), 0) FROM objects
