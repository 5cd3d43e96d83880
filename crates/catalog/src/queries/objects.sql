-- The wanted objects of the home shard, as one JSON text. $1 is JSON too: the known versions of views.
--
-- It runs inside clients' transactions, so it sets what its output depends on and puts it back. It locks no user's
-- table, except to print a view that changed, a rule, or a policy that may use a table: that is why expressions are read
-- as node trees.
WITH saved AS MATERIALIZED (
  SELECT name, wanted, pg_catalog.current_setting(name) AS value
  FROM (VALUES ('search_path', ''), ('DateStyle', 'ISO'), ('IntervalStyle', 'iso_8601'), ('extra_float_digits', '3'),
               ('quote_all_identifiers', 'off')) AS settings (name, wanted)
), entered AS MATERIALIZED (
  SELECT pg_catalog.count(pg_catalog.set_config(name, wanted, true)) FROM saved
), schemas AS NOT MATERIALIZED (
  SELECT oid, CASE WHEN oid = pg_catalog.pg_my_temp_schema() THEN 'pg_temp' ELSE nspname END AS name
  FROM pg_catalog.pg_namespace
  WHERE NOT pg_catalog.pg_is_other_temp_schema(oid) AND nspname NOT LIKE 'pg\_toast%'
), relations AS MATERIALIZED (
  SELECT c.oid::int8, s.name AS schema, c.relname AS name, c.relkind AS kind, c.relfilenode::int8 AS file,
         c.relrowsecurity AS row_security, c.reloptions AS options,
         c.relhastriggers AND EXISTS (SELECT FROM pg_catalog.pg_trigger
           WHERE tgrelid = c.oid AND tgname = 'shardwire_0000000000000000_awaits_key' OFFSET 0) AS awaits_key,
         CASE WHEN c.relrowsecurity THEN ARRAY(
           SELECT pg_catalog.json_build_object('name', polname, 'command', polcmd, 'is_permissive', polpermissive,
                                               'is_public', 0 = ANY (polroles), 'condition', polqual)
           FROM pg_catalog.pg_policy WHERE polrelid = c.oid AND polqual IS NOT NULL ORDER BY polname) END AS policies
  FROM pg_catalog.pg_class c JOIN schemas s ON s.oid = c.relnamespace
  WHERE c.oid :wanted AND c.relkind IN ('r', 'p', 'v', 'm', 'S', 'f')
    -- What enforces a key across shards is left out, here and below.
    AND NOT (s.name = 'shardwire' AND c.relname LIKE 'key\_%')
), columns AS (
  SELECT a.attrelid::int8 AS relation, a.attnum AS number, a.attname AS name, a.atttypid::int8 AS type_oid,
         a.atttypmod AS typmod, pg_catalog.format_type(a.atttypid, a.atttypmod) AS type_name,
         a.attcollation::int8 AS collation, a.attnotnull AS not_null, a.attidentity AS identity,
         a.attgenerated <> '' AS is_computed, a.attacl IS NOT NULL AS has_grants, d.adbin AS uses,
         CASE WHEN a.attgenerated = '' THEN pg_catalog.pg_get_expr(d.adbin, 0) END AS "default",
         -- A column without a default of its own takes that of its domain.
         CASE WHEN a.atthasdef OR a.atttypid >= 16384 THEN ARRAY(
           SELECT refobjid::int8 FROM pg_catalog.pg_depend
           WHERE classid = coalesce(d.tableoid, 'pg_catalog.pg_type'::pg_catalog.regclass)
             AND objid = coalesce(d.oid, a.atttypid) AND refclassid = 'pg_catalog.pg_class'::pg_catalog.regclass
             AND refobjsubid = 0 AND deptype = 'n') END AS default_relations
  FROM pg_catalog.pg_attribute a
  LEFT JOIN pg_catalog.pg_attrdef d ON d.adrelid :wanted AND d.adrelid = a.attrelid AND d.adnum = a.attnum
  WHERE a.attrelid :wanted AND a.attnum > 0 AND NOT a.attisdropped
    AND a.attrelid IN (SELECT oid::pg_catalog.oid FROM relations)
  ORDER BY a.attrelid, a.attnum
), inheritance AS (
  SELECT inhrelid::int8 AS child, inhparent::int8 AS parent FROM pg_catalog.pg_inherits
  WHERE inhrelid :wanted ORDER BY inhrelid, inhseqno
), indexes AS (
  SELECT i.indrelid::int8 AS relation, i.indisprimary AS is_primary, i.indisunique AS is_unique,
         i.indpred IS NOT NULL AS is_partial,
         (SELECT relname FROM pg_catalog.pg_class WHERE oid = i.indexrelid) AS name, NOT i.indimmediate AS is_deferrable,
         (i.indkey::int2[])[0 : i.indnkeyatts - 1] AS columns, i.indcollation::pg_catalog.oid[]::int8[] AS collations
  FROM pg_catalog.pg_index i WHERE i.indrelid :wanted AND i.indrelid >= 16384 ORDER BY i.indexrelid
), stand_ins AS MATERIALIZED (
  SELECT tableoid, oid, tgrelid, tgname, tgattr, tgparentid,
         -- A partition's copy of a trigger has no dependencies of its own.
         coalesce((SELECT r.oid FROM pg_catalog.pg_partition_ancestors(t.tgrelid) JOIN pg_catalog.pg_trigger r
                   ON r.tgrelid = relid AND r.tgname = t.tgname AND r.tgparentid = 0), oid) AS original,
         pg_catalog.convert_from(pg_catalog.btrim(tgargs, pg_catalog.decode('00', 'hex')), 'UTF8')::pg_catalog.jsonb AS options
  FROM pg_catalog.pg_trigger t WHERE tgrelid :wanted AND tgfoid = (
    SELECT p.oid FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace
    WHERE proname = 'foreign_key' AND nspname = 'shardwire')
), foreign_keys AS (
  SELECT conrelid::int8 AS relation, conname AS name, conkey AS columns, confrelid::int8 AS target,
         confkey AS target_columns, confupdtype AS on_update, confdeltype AS on_delete,
         coalesce(confdelsetcols, conkey) AS cleared_columns, convalidated AS is_validated,
         EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgconstraint = c.oid OFFSET 0) AS is_enforced,
         conparentid <> 0 AS is_derived, false AS has_stand_in
  FROM pg_catalog.pg_constraint c WHERE conrelid :wanted AND contype = 'f'
  UNION ALL
  -- `7_stand_ins.sql` describes them. Its functions cannot be used, since this also reads databases that are no shards.
  SELECT tgrelid::int8, tgname, tgattr::int2[], indrelid::int8,
         ARRAY(SELECT indkey[n::int4] FROM pg_catalog.jsonb_array_elements(options -> 'referenced') n),
         (options ->> 'confupdtype')::"char", (options ->> 'confdeltype')::"char",
         coalesce((SELECT pg_catalog.array_agg(tgattr[n::int4])
                   FROM pg_catalog.jsonb_array_elements(options -> 'cleared') n),
                  tgattr::int2[]),
         (options -> 'convalidated')::bool, true, tgparentid <> 0, true
  FROM stand_ins, LATERAL (
    SELECT i.* FROM pg_catalog.pg_depend d JOIN pg_catalog.pg_index i ON i.indexrelid = d.refobjid
    WHERE d.classid = stand_ins.tableoid AND d.objid = stand_ins.original AND EXISTS (
      SELECT FROM pg_catalog.pg_depend
      WHERE classid = d.classid AND objid = d.objid AND refobjid = i.indrelid AND refobjsubid = 0 AND deptype = 'n')
    OFFSET 0) referenced
  ORDER BY 1, 2
), exclusions AS (
  SELECT conrelid::int8 AS relation, conname AS name,
         ARRAY(SELECT conkey[n] FROM pg_catalog.pg_operator o, pg_catalog.generate_series(1, 32) n
               WHERE o.oid = conexclop[n] AND o.oprname = '=') AS equal_columns
  FROM pg_catalog.pg_constraint WHERE conrelid :wanted AND contype = 'x' ORDER BY oid
), checks AS (
  SELECT conrelid::int8 AS relation, conname AS name, conbin AS uses
  FROM pg_catalog.pg_constraint WHERE conrelid :wanted AND conrelid >= 16384 AND contype = 'c' ORDER BY oid
), conversions AS (
  SELECT oid::int8, pg_catalog.format('constraint "%s" of domain %s', conname, contypid::pg_catalog.regtype) AS description,
         0::int8 AS function, conbin AS uses
  FROM pg_catalog.pg_constraint WHERE oid :wanted AND contypid >= 16384 AND contype = 'c'
  UNION ALL
  SELECT oid::int8, pg_catalog.format('the cast from %s to %s', castsource::pg_catalog.regtype, casttarget::pg_catalog.regtype),
         castfunc::int8, NULL
  FROM pg_catalog.pg_cast WHERE oid :wanted AND castfunc >= 16384
), index_expressions AS (
  SELECT indrelid::int8 AS relation, pg_catalog.concat(indexprs, ' ', indpred) AS uses
  FROM pg_catalog.pg_index WHERE indrelid :wanted AND (indexprs IS NOT NULL OR indpred IS NOT NULL)
  UNION ALL
  SELECT partrelid::int8, partexprs::pg_catalog.text FROM pg_catalog.pg_partitioned_table
  WHERE partrelid :wanted AND partexprs IS NOT NULL
), triggers AS (
  SELECT tgrelid::int8 AS relation, tgname AS name, tgtype AS flags, tgfoid::int8 AS function, tgqual AS uses,
         ARRAY[tgoldtable, tgnewtable] AS transition_tables, tgattr::int2[] AS columns, tgenabled AS enabled,
         tgqual IS NOT NULL AS has_condition, tgdeferrable AS is_deferrable,
         ARRAY(SELECT pg_catalog.convert_from(pg_catalog.decode(argument[1], 'hex'), pg_catalog.getdatabaseencoding())
               FROM pg_catalog.regexp_matches(pg_catalog.encode(tgargs, 'hex'), '((?:.[^0]|[^0]0)*)00', 'g') argument) AS arguments
  FROM pg_catalog.pg_trigger WHERE tgrelid :wanted AND NOT tgisinternal AND tgenabled <> 'D'
    AND tgname !~ '^~?shardwire_[0-9a-f]{16}' AND oid NOT IN (SELECT oid FROM stand_ins) ORDER BY oid
), key_triggers AS (
  SELECT tgrelid::int8 AS relation, pg_catalog.substr(tgname, 11, 16) AS key, tgtype AS flags, tgenabled <> 'D' AS is_enabled
  FROM pg_catalog.pg_trigger WHERE tgrelid :wanted AND tgname ~ '^shardwire_[0-9a-f]{16}(_parent|_insert)?$' ORDER BY tgname
), policies AS (
  SELECT polrelid::int8 AS relation, polname AS name, pg_catalog.concat(polqual, ' ', polwithcheck) AS uses,
         polcmd AS command,
         ARRAY(SELECT CASE WHEN tree::pg_catalog.text ~ 'SUBLINK|funcid [0-9]{5}' THEN pg_catalog.pg_get_expr(tree, polrelid) END
               FROM (VALUES (polqual), (polwithcheck)) AS clauses (tree)) AS expressions
  FROM pg_catalog.pg_policy WHERE polrelid :wanted ORDER BY oid
), rules AS (
  SELECT ev_class::int8 AS relation, rulename AS name, ev_type AS event, is_instead,
         pg_catalog.concat(ev_qual, ' ', ev_action) AS uses, pg_catalog.pg_get_ruledef(oid) AS definition
  FROM pg_catalog.pg_rewrite
  WHERE ev_class :wanted AND ev_class >= 16384 AND ev_type <> '1' AND ev_enabled <> 'D' ORDER BY oid
), view_versions AS MATERIALIZED (
  -- The printed definition changes only with the rule, or with the name of something that it uses.
  SELECT r.ev_class, r.ev_action, c.options, pg_catalog.hashtextextended(pg_catalog.concat(
           r.oid, ' ', r.xmin, r.ctid,
           ARRAY(SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = r.ev_class ORDER BY attnum),
           ARRAY(SELECT (pg_catalog.pg_identify_object(refclassid, refobjid, refobjsubid)).identity
                 FROM pg_catalog.pg_depend
                 WHERE classid = r.tableoid AND objid = r.oid ORDER BY refclassid, refobjid, refobjsubid),
           (SELECT pg_catalog.sum(pg_catalog.hashname(enumlabel) # oid::int4) FROM pg_catalog.pg_enum)
         ), 0)::pg_catalog.text AS version
  FROM pg_catalog.pg_rewrite r JOIN relations c ON c.oid = r.ev_class::int8
  WHERE r.ev_class :wanted AND r.ev_class >= 16384 AND r.ev_type = '1'
), views AS (
  SELECT ev_class::int8 AS relation, version,
         CASE WHEN NOT $1::pg_catalog.jsonb ? version THEN pg_catalog.pg_get_viewdef(ev_class) END AS definition,
         CASE WHEN NOT $1::pg_catalog.jsonb ? version THEN ev_action END AS uses,
         ARRAY(SELECT option_name FROM pg_catalog.pg_options_to_table(options)
               WHERE CASE WHEN option_name LIKE 'security%' THEN option_value::bool END) AS options
  FROM view_versions
), sequences AS (
  SELECT seqrelid::int8 AS relation, seqincrement AS increment, seqstart AS start, seqmin AS min, seqmax AS max,
         seqcache AS cache, seqcycle AS cycles,
         (SELECT pg_catalog.json_build_array(refobjid::int8, refobjsubid) FROM pg_catalog.pg_depend
          WHERE classid = 'pg_catalog.pg_class'::pg_catalog.regclass AND objid = seqrelid AND refclassid = classid
            AND refobjsubid > 0 LIMIT 1) AS owner
  FROM pg_catalog.pg_sequence WHERE seqrelid :wanted
), functions AS (
  SELECT p.oid::int8, s.name AS schema, p.proname AS name, p.prokind AS kind,
         p.proargtypes::pg_catalog.oid[]::int8[] AS argument_types,
         p.pronargdefaults AS defaults, p.provariadic <> 0 AS is_variadic, p.provolatile AS volatility,
         p.proretset AS returns_set,
         p.prorettype IN ('pg_catalog.trigger'::pg_catalog.regtype, 'pg_catalog.event_trigger'::pg_catalog.regtype)
           AS is_trigger,
         p.proargnames AS argument_names, p.proargmodes AS argument_modes, l.lanname AS language,
         -- How the router holds a notification is no concern of the code that sends it.
         CASE WHEN (s.name, p.proname) = ('shardwire', 'pg_notify') THEN 'BEGIN PERFORM pg_catalog.pg_notify($1, $2); END'
              WHEN p.oid >= 16384 THEN p.prosrc END AS source,
         CASE WHEN p.oid >= 16384 THEN p.probin END AS library,
         CASE WHEN p.oid >= 16384 THEN pg_catalog.concat(p.prosqlbody, ' ', p.proargdefaults) END AS uses,
         CASE WHEN p.prokind = 'a' THEN
           (SELECT ARRAY[aggtransfn, aggfinalfn, aggmtransfn, aggminvtransfn, aggmfinalfn]::pg_catalog.oid[]::int8[]
            FROM pg_catalog.pg_aggregate WHERE aggfnoid::pg_catalog.oid = p.oid) END AS steps
  FROM pg_catalog.pg_proc p JOIN schemas s ON s.oid = p.pronamespace
  JOIN pg_catalog.pg_language l ON l.oid = p.prolang
  WHERE p.oid :wanted AND NOT (s.name = 'shardwire' AND p.proname LIKE 'key\_%')
), operators AS (
  SELECT o.oid::int8, s.name AS schema, o.oprname AS name, ARRAY[o.oprleft, o.oprright]::int8[] AS operands,
         o.oprcode::pg_catalog.oid::int8 AS function
  FROM pg_catalog.pg_operator o JOIN schemas s ON s.oid = o.oprnamespace WHERE o.oid :wanted AND o.oid >= 16384
), types AS (
  SELECT t.oid::int8, s.name AS schema, t.typname AS name, t.typtype AS kind, t.typarray::int8 AS "array",
         t.typcollation::int8 AS collation, t.typsend::pg_catalog.oid <> 0 AS has_binary_format,
         t.typinput = 'pg_catalog.array_in'::pg_catalog.regproc AS is_array,
         (CASE t.typtype
            WHEN 'd' THEN t.typbasetype
            WHEN 'c' THEN t.typrelid
            WHEN 'r' THEN (SELECT rngsubtype FROM pg_catalog.pg_range WHERE rngtypid = t.oid)
            WHEN 'm' THEN (SELECT rngtypid FROM pg_catalog.pg_range WHERE rngmultitypid = t.oid)
            ELSE t.typelem END)::int8 AS "inner",
         CASE WHEN t.typtype = 'c' THEN ARRAY(
           SELECT atttypid::int8 FROM pg_catalog.pg_attribute
           WHERE attrelid = t.typrelid AND NOT attisdropped
             AND (SELECT relkind FROM pg_catalog.pg_class WHERE oid = t.typrelid) = 'c' ORDER BY attnum) ELSE '{}' END AS fields,
         pg_catalog.pg_get_expr(t.typdefaultbin, 0) AS "default", t.typdefaultbin AS uses
  FROM pg_catalog.pg_type t JOIN schemas s ON s.oid = t.typnamespace
  WHERE t.oid :wanted AND NOT (s.name = 'shardwire' AND t.typname ~ '^_?key_')
), collations AS (
  SELECT c.oid::int8, s.name AS schema, c.collname AS name, c.collisdeterministic AS is_deterministic,
         CASE WHEN c.collprovider = 'd' THEN d.datlocprovider ELSE c.collprovider END AS provider,
         CASE WHEN c.collprovider = 'd' THEN d.datcollate ELSE c.collcollate END AS locale
  FROM pg_catalog.pg_database d, pg_catalog.pg_collation c JOIN schemas s ON s.oid = c.collnamespace
  WHERE c.oid :wanted AND d.datname = pg_catalog.current_database()
), event_triggers AS (
  SELECT oid::int8, evtfoid::int8 AS function FROM pg_catalog.pg_event_trigger WHERE oid :wanted AND evtenabled <> 'D'
), picture AS MATERIALIZED (
  SELECT pg_catalog.json_build_object(
    'relations', ARRAY(SELECT r FROM relations r), 'columns', ARRAY(SELECT r FROM columns r),
    'inheritance', ARRAY(SELECT r FROM inheritance r), 'indexes', ARRAY(SELECT r FROM indexes r),
    'foreign_keys', ARRAY(SELECT r FROM foreign_keys r), 'exclusions', ARRAY(SELECT r FROM exclusions r),
    'checks', ARRAY(SELECT r FROM checks r), 'triggers', ARRAY(SELECT r FROM triggers r),
    'conversions', ARRAY(SELECT r FROM conversions r), 'index_expressions', ARRAY(SELECT r FROM index_expressions r),
    'event_triggers', ARRAY(SELECT r FROM event_triggers r), 'key_triggers', ARRAY(SELECT r FROM key_triggers r),
    'policies', ARRAY(SELECT r FROM policies r), 'rules', ARRAY(SELECT r FROM rules r),
    'views', ARRAY(SELECT r FROM views r), 'sequences', ARRAY(SELECT r FROM sequences r),
    'functions', ARRAY(SELECT r FROM functions r),
    'operators', ARRAY(SELECT r FROM operators r), 'types', ARRAY(SELECT r FROM types r),
    'collations', ARRAY(SELECT r FROM collations r)
  )::pg_catalog.text AS document
  FROM entered
)
SELECT document FROM picture
WHERE (SELECT pg_catalog.count(pg_catalog.set_config(name, value, true)) FROM saved WHERE document IS NOT NULL) > 0
