-- A sum over users' permanent objects, in terms that hold no OID. The same change adds the same on every shard.
WITH schemas AS (
  SELECT oid, nspname FROM pg_catalog.pg_namespace WHERE nspname NOT LIKE 'pg\_%' AND nspname <> 'information_schema'
), relations AS (
  SELECT c.oid, pg_catalog.concat(nspname, '.', relname) AS name
  FROM pg_catalog.pg_class c JOIN schemas s ON s.oid = relnamespace
), objects (description) AS (
  SELECT name FROM relations
  UNION ALL
  SELECT pg_catalog.concat(name, attname, pg_catalog.format_type(atttypid, atttypmod), attnotnull)
  FROM relations r JOIN pg_catalog.pg_attribute ON attrelid = r.oid WHERE attnum > 0 AND NOT attisdropped
  UNION ALL
  SELECT name FROM relations r JOIN pg_catalog.pg_inherits ON inhrelid = r.oid
  UNION ALL
  SELECT pg_catalog.concat(nspname, conname, convalidated)
  FROM pg_catalog.pg_constraint JOIN schemas s ON s.oid = connamespace
  UNION ALL
  SELECT pg_catalog.concat(nspname, typname, typnotnull) FROM pg_catalog.pg_type JOIN schemas s ON s.oid = typnamespace
  UNION ALL
  SELECT pg_catalog.concat(nspname, proname) FROM pg_catalog.pg_proc JOIN schemas s ON s.oid = pronamespace
)
SELECT coalesce(pg_catalog.sum(pg_catalog.hashtext(description COLLATE pg_catalog."C")), 0) FROM objects
