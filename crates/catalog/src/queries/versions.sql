-- The version of each wanted object that exists, as one JSON text.
--
-- A version is a hash of the `xmin` and `ctid` of the object's catalog rows, so it changes whenever one is written.
WITH parts (oid, is_object, catalog, xid, tid) AS (
  SELECT oid, true, tableoid, xmin, ctid FROM pg_catalog.pg_class
  WHERE oid :wanted AND relkind IN ('r', 'p', 'v', 'm', 'S', 'f', 'c')
    AND (relpersistence <> 't' OR relnamespace = pg_catalog.pg_my_temp_schema())
  UNION ALL SELECT attrelid, false, tableoid, xmin, ctid FROM pg_catalog.pg_attribute WHERE attrelid :wanted AND attnum > 0
  UNION ALL SELECT adrelid, false, tableoid, xmin, ctid FROM pg_catalog.pg_attrdef WHERE adrelid :wanted
  UNION ALL SELECT conrelid, false, tableoid, xmin, ctid FROM pg_catalog.pg_constraint WHERE conrelid :wanted
  UNION ALL SELECT indrelid, false, tableoid, xmin, ctid FROM pg_catalog.pg_index WHERE indrelid :wanted
  UNION ALL SELECT indrelid, false, 0, c.xmin, c.ctid
            FROM pg_catalog.pg_index, LATERAL (SELECT xmin, ctid FROM pg_catalog.pg_class WHERE oid = indexrelid OFFSET 0) c
            WHERE indrelid :wanted
  UNION ALL SELECT tgrelid, false, tableoid, xmin, ctid FROM pg_catalog.pg_trigger WHERE tgrelid :wanted AND NOT tgisinternal
  UNION ALL SELECT polrelid, false, tableoid, xmin, ctid FROM pg_catalog.pg_policy WHERE polrelid :wanted
  UNION ALL SELECT ev_class, false, tableoid, xmin, ctid FROM pg_catalog.pg_rewrite WHERE ev_class :wanted
  UNION ALL SELECT inhrelid, false, tableoid, xmin, ctid FROM pg_catalog.pg_inherits WHERE inhrelid :wanted
  UNION ALL SELECT seqrelid, false, tableoid, xmin, ctid FROM pg_catalog.pg_sequence WHERE seqrelid :wanted
  UNION ALL SELECT oid, true, tableoid, xmin, ctid FROM pg_catalog.pg_type
            WHERE oid :wanted AND NOT pg_catalog.pg_is_other_temp_schema(typnamespace)
  UNION ALL SELECT enumtypid, false, tableoid, xmin, ctid FROM pg_catalog.pg_enum WHERE enumtypid :wanted
  UNION ALL SELECT oid, true, tableoid, xmin, ctid FROM pg_catalog.pg_constraint WHERE oid :wanted AND contypid >= 16384
  UNION ALL SELECT oid, true, tableoid, xmin, ctid FROM pg_catalog.pg_proc
            WHERE oid :wanted AND NOT pg_catalog.pg_is_other_temp_schema(pronamespace)
  UNION ALL SELECT oid, true, tableoid, xmin, ctid FROM pg_catalog.pg_operator
            WHERE oid :wanted AND NOT pg_catalog.pg_is_other_temp_schema(oprnamespace)
  UNION ALL SELECT oid, true, tableoid, xmin, ctid FROM pg_catalog.pg_collation
            WHERE oid :wanted AND NOT pg_catalog.pg_is_other_temp_schema(collnamespace)
  UNION ALL SELECT oid, true, tableoid, xmin, ctid FROM pg_catalog.pg_cast WHERE oid :wanted
  UNION ALL SELECT oid, true, tableoid, xmin, ctid FROM pg_catalog.pg_event_trigger WHERE oid :wanted
  UNION ALL SELECT oid, true, tableoid, xmin, ctid FROM pg_catalog.pg_ts_config WHERE oid :wanted
  UNION ALL SELECT oid, true, tableoid, xmin, ctid FROM pg_catalog.pg_ts_dict WHERE oid :wanted
), versions (oid, version) AS (
  SELECT oid, pg_catalog.bit_xor(pg_catalog.hashtidextended(tid, (catalog::int8 << 32) + xid::pg_catalog.text::int8))
  FROM parts GROUP BY oid HAVING pg_catalog.bool_or(is_object)
  UNION ALL
  -- Only its name matters, and a new version has all that it holds read again. `public` has a built-in OID.
  SELECT oid, pg_catalog.hashnameextended(nspname, 0) FROM pg_catalog.pg_namespace
  WHERE (oid :wanted OR oid = 2200) AND nspname NOT LIKE 'pg\_%'
)
SELECT pg_catalog.array_to_json(ARRAY(SELECT pg_catalog.json_build_array(oid::int8, version) FROM versions))::pg_catalog.text
