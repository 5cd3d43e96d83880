-- The objects whose rows in `objects.sql` may spell out something of the objects in $2, as one JSON text.
--
-- A view, a policy or a default names what it uses. A type passes a change on, since its constants and its default show in
-- whatever uses it; so does a relation, through its row type; and so does all that a schema holds.
WITH RECURSIVE reached (class, oid, passes_on) AS (
  SELECT 0::pg_catalog.oid, pg_catalog.unnest($2), true
  UNION
  SELECT next.* FROM reached r, LATERAL (
    SELECT classid, objid,
           classid = 'pg_catalog.pg_type'::pg_catalog.regclass OR objsubid > 0
             OR refclassid = 'pg_catalog.pg_namespace'::pg_catalog.regclass
    FROM pg_catalog.pg_depend
    WHERE refobjid = r.oid
      AND refclassid = ANY ('{pg_catalog.pg_class, pg_catalog.pg_type, pg_catalog.pg_proc, pg_catalog.pg_operator,
                              pg_catalog.pg_collation, pg_catalog.pg_namespace, pg_catalog.pg_ts_config,
                              pg_catalog.pg_ts_dict}'::pg_catalog.regclass[]::pg_catalog.oid[])
      -- A table's indexes, partitions, sequences, constraints and triggers hold only OIDs and numbers.
      AND NOT (refclassid = 'pg_catalog.pg_class'::pg_catalog.regclass AND objsubid = 0
               AND classid IN (refclassid, 'pg_catalog.pg_constraint'::pg_catalog.regclass))
      AND classid <> 'pg_catalog.pg_trigger'::pg_catalog.regclass
    UNION ALL
    SELECT 0, reltype, true FROM pg_catalog.pg_class WHERE oid = r.oid AND relkind = 'c'
    OFFSET 0
  ) AS next
  WHERE r.passes_on
)
SELECT pg_catalog.array_to_json(ARRAY(
  SELECT CASE class
    WHEN 'pg_catalog.pg_attrdef'::pg_catalog.regclass THEN (SELECT adrelid FROM pg_catalog.pg_attrdef WHERE oid = r.oid)
    WHEN 'pg_catalog.pg_rewrite'::pg_catalog.regclass THEN (SELECT ev_class FROM pg_catalog.pg_rewrite WHERE oid = r.oid)
    WHEN 'pg_catalog.pg_policy'::pg_catalog.regclass THEN (SELECT polrelid FROM pg_catalog.pg_policy WHERE oid = r.oid)
    ELSE oid END::int8
  FROM reached r))::pg_catalog.text
