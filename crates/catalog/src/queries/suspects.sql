-- The objects that may have changed without any router announcing it, as one JSON text; `null` if any may have.
--
-- They are those newer than the catalog, those with given names, and in a client's session also its temporary objects
-- and what its transaction wrote. Postgres keeps a lock on each relation that it alters and each object that it drops.
-- Other objects are found by their `xmin`. `pg_type` and `pg_proc` are large, so they are scanned for it only if the
-- transaction's counters show writes that the new objects do not account for.
WITH asked AS MATERIALIZED (
  SELECT * FROM pg_catalog.json_to_record($1::pg_catalog.json)
    AS (names pg_catalog.name[], in_session bool, counters int8[])
), locks AS MATERIALIZED (
  SELECT coalesce(relation, objid) AS oid, mode FROM pg_catalog.pg_locks
  WHERE (SELECT in_session FROM asked) AND pid = pg_catalog.pg_backend_pid() AND locktype IN ('relation', 'object')
    AND mode NOT IN ('AccessShareLock', 'RowShareLock')
), new_types AS MATERIALIZED (
  SELECT oid, xmin FROM pg_catalog.pg_type WHERE oid :wanted AND NOT pg_catalog.pg_is_other_temp_schema(typnamespace)
), new_functions AS MATERIALIZED (
  SELECT oid, xmin FROM pg_catalog.pg_proc WHERE oid :wanted AND NOT pg_catalog.pg_is_other_temp_schema(pronamespace)
), unaccounted AS MATERIALIZED (
  SELECT is_off OR now[2] > counters[2]
           OR now[1] - counters[1] > (SELECT pg_catalog.count(*) FROM new_types WHERE pg_catalog.age(xmin) <= 0) AS types,
         is_off OR now[4] > counters[4]
           OR now[3] - counters[3] > (SELECT pg_catalog.count(*) FROM new_functions WHERE pg_catalog.age(xmin) <= 0)
           AS functions
  FROM asked, (SELECT :counters, NOT pg_catalog.current_setting('track_counts')::bool) AS present (now, is_off)
  WHERE counters IS NOT NULL
), written (oid, xid) AS (
  SELECT oid, xmin FROM pg_catalog.pg_type WHERE (SELECT types FROM unaccounted) AND oid >= 16384
  UNION ALL SELECT oid, xmin FROM pg_catalog.pg_proc WHERE (SELECT functions FROM unaccounted) AND oid >= 16384
  UNION ALL SELECT oid, xmin FROM pg_catalog.pg_constraint WHERE contypid >= 16384
  UNION ALL SELECT oid, xmin FROM pg_catalog.pg_operator WHERE oid >= 16384
  UNION ALL SELECT oid, xmin FROM pg_catalog.pg_collation WHERE oid >= 16384
  UNION ALL SELECT oid, xmin FROM pg_catalog.pg_cast WHERE oid >= 16384
  UNION ALL SELECT oid, xmin FROM pg_catalog.pg_event_trigger
  UNION ALL SELECT oid, xmin FROM pg_catalog.pg_ts_config
  UNION ALL SELECT oid, xmin FROM pg_catalog.pg_ts_dict
  UNION ALL SELECT oid, xmin FROM pg_catalog.pg_namespace
), found (oid) AS MATERIALIZED (
  SELECT oid FROM locks WHERE mode <> 'RowExclusiveLock'
  UNION ALL SELECT oid FROM written WHERE (SELECT in_session FROM asked) AND pg_catalog.age(xid) <= 0
  UNION ALL SELECT objid FROM pg_catalog.pg_depend
            WHERE refclassid = 'pg_catalog.pg_namespace'::pg_catalog.regclass AND refobjid = pg_catalog.pg_my_temp_schema()
  UNION ALL SELECT oid FROM new_types
  UNION ALL SELECT oid FROM new_functions
  UNION ALL SELECT oid FROM pg_catalog.pg_class
            WHERE oid :wanted AND relkind IN ('r', 'p', 'v', 'm', 'S', 'f', 'c') AND relpersistence <> 't'
  UNION ALL SELECT oid FROM pg_catalog.pg_namespace WHERE oid :wanted AND nspname NOT LIKE 'pg\_%'
  UNION ALL SELECT oid FROM pg_catalog.pg_constraint WHERE oid :wanted AND contypid >= 16384
  UNION ALL SELECT oid FROM pg_catalog.pg_operator WHERE oid :wanted
  UNION ALL SELECT oid FROM pg_catalog.pg_collation WHERE oid :wanted
  UNION ALL SELECT oid FROM pg_catalog.pg_cast WHERE oid :wanted
  UNION ALL SELECT oid FROM pg_catalog.pg_event_trigger WHERE oid :wanted
  UNION ALL SELECT pg_catalog.unnest(ARRAY(SELECT oid FROM pg_catalog.pg_class WHERE relname = name
                                           UNION ALL SELECT oid FROM pg_catalog.pg_type WHERE typname = name
                                           UNION ALL SELECT oid FROM pg_catalog.pg_proc WHERE proname = name))
            FROM asked, pg_catalog.unnest(names) AS name
)
SELECT CASE
  -- A statement has written the rows of a relation in the system catalogs itself, and so has not locked the relation.
  WHEN EXISTS (SELECT FROM locks WHERE oid < 16384 AND oid::pg_catalog.regclass::pg_catalog.text
                 ~ 'pg_(class|attribute|attrdef|constraint|index|trigger|policy|rewrite|inherits|sequence)"?$') THEN 'null'
  ELSE pg_catalog.array_to_json(ARRAY(
    SELECT coalesce((SELECT indrelid FROM pg_catalog.pg_index WHERE indexrelid = oid), oid)::int8
    FROM found WHERE oid >= 16384 OR oid = 2200))::pg_catalog.text
END
