-- A number for each of the users' objects that changes with its definition, but not by TRUNCATE, VACUUM or REINDEX.
-- Mostly it is the transaction that wrote its catalog rows. Those three write some anew, so there the contents count.
WITH schemas AS MATERIALIZED (
    SELECT tableoid, oid, xmin FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'shardwire')
), relations AS MATERIALIZED (
    SELECT oid, hashtext(ROW(relname, relnamespace, relowner, relacl, reloptions, relpersistence, relrowsecurity,
        relforcerowsecurity)::text) AS version
    FROM pg_class WHERE oid >= 16384 AND relkind NOT IN ('i', 'I') AND relnamespace IN (SELECT oid FROM schemas)
), parts (relation, xmin) AS (
    SELECT attrelid, xmin FROM pg_attribute WHERE attnum > 0
    UNION ALL SELECT adrelid, xmin FROM pg_attrdef
    UNION ALL SELECT inhrelid, xmin FROM pg_inherits
    UNION ALL SELECT tgrelid, xmin FROM pg_trigger WHERE NOT tgisinternal
    UNION ALL SELECT ev_class, xmin FROM pg_rewrite
    UNION ALL SELECT polrelid, xmin FROM pg_policy
    UNION ALL SELECT stxrelid, xmin FROM pg_statistic_ext
    UNION ALL SELECT objoid, xmin FROM pg_description WHERE classoid = 'pg_class'::regclass
), of_relations (relation, version) AS (
    TABLE relations
    UNION ALL SELECT relation, xmin::text::int8 FROM parts WHERE relation >= 16384
    UNION ALL SELECT conrelid, hashtext(ROW(oid, conname, convalidated, condeferrable, condeferred)::text) FROM pg_constraint
    UNION ALL SELECT indrelid, hashtext(ROW(relname, indkey, indisunique)::text)
        FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indisvalid AND indrelid >= 16384
), in_schemas (catalog, object, xmin, schema) AS (
    SELECT *, oid FROM schemas
    UNION ALL SELECT tableoid, oid, xmin, pronamespace FROM pg_proc WHERE oid >= 16384
    UNION ALL SELECT tableoid, oid, xmin, typnamespace FROM pg_type WHERE typrelid = 0 AND typelem = 0
    UNION ALL SELECT t.tableoid, t.oid, e.xmin, typnamespace FROM pg_enum e JOIN pg_type t ON t.oid = enumtypid
    UNION ALL SELECT tableoid, oid, xmin, connamespace FROM pg_constraint WHERE contypid <> 0
    UNION ALL SELECT tableoid, oid, xmin, oprnamespace FROM pg_operator
    UNION ALL SELECT tableoid, oid, xmin, collnamespace FROM pg_collation
), others (catalog, object, xmin) AS (
    SELECT catalog, object, xmin FROM in_schemas WHERE schema IN (SELECT oid FROM schemas)
    UNION ALL SELECT tableoid, oid, xmin FROM pg_cast WHERE oid >= 16384
    UNION ALL SELECT tableoid, oid, xmin FROM pg_default_acl
    UNION ALL SELECT tableoid, oid, xmin FROM pg_event_trigger
    UNION ALL SELECT tableoid, oid, xmin FROM pg_extension
    UNION ALL (SELECT 'pg_largeobject'::regclass::oid, oid, xmin FROM pg_largeobject_metadata LIMIT 1)
)
SELECT 'pg_class'::regclass::oid, relation, sum(version)::int8 FROM of_relations
WHERE relation IN (SELECT oid FROM relations) GROUP BY relation
UNION ALL
SELECT catalog, object, sum(xmin::text::int8)::int8 FROM others GROUP BY catalog, object
