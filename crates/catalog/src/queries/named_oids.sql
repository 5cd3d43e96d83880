-- What `all_oids.sql` returns, for the schemas and names in $1 only.
WITH named AS MATERIALIZED (
  SELECT schema, name,
         (SELECT oid FROM pg_catalog.pg_type WHERE typname = name AND typnamespace = namespace) AS type,
         (SELECT oid FROM pg_catalog.pg_class WHERE relname = name AND relnamespace = namespace) AS relation
  FROM pg_catalog.json_to_recordset($1::pg_catalog.json) AS asked (schema pg_catalog.name, name pg_catalog.name),
       LATERAL (SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = schema OFFSET 0) AS own (namespace)
  WHERE schema <> 'shardwire'
)
SELECT pg_catalog.json_build_object(
  'types', ARRAY(SELECT pg_catalog.json_build_array(schema, name, type::int8) FROM named WHERE type IS NOT NULL),
  'relations', ARRAY(SELECT pg_catalog.json_build_array(schema, name, relation::int8) FROM named WHERE relation IS NOT NULL)
)::pg_catalog.text
