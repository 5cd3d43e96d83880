-- A shard's own OIDs for users' types and relations, as one JSON text.
WITH schemas AS (
  SELECT oid, nspname FROM pg_catalog.pg_namespace WHERE nspname NOT LIKE 'pg\_t%' AND nspname <> 'shardwire'
)
SELECT pg_catalog.json_build_object(
  'types', ARRAY(SELECT pg_catalog.json_build_array(nspname, typname, t.oid::int8)
                 FROM pg_catalog.pg_type t JOIN schemas s ON s.oid = typnamespace WHERE t.oid >= 16384),
  'relations', ARRAY(SELECT pg_catalog.json_build_array(nspname, relname, c.oid::int8)
                     FROM pg_catalog.pg_class c JOIN schemas s ON s.oid = relnamespace
                     WHERE c.oid >= 16384 AND relkind NOT IN ('i', 'I'))
)::pg_catalog.text
