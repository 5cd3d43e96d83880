-- Users' objects, without those of extensions. Sequences differ between shards by design, so only their names count.
WITH schemas AS (
    SELECT oid, nspname FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'shardwire')
), of_extensions AS (
    SELECT classid, objid FROM pg_depend WHERE deptype = 'e'
), relations AS (
    SELECT c.oid, c.relkind, c.relpartbound, relrowsecurity, relforcerowsecurity, nspname || '.' || relname AS name
    FROM pg_class c JOIN schemas s ON s.oid = relnamespace
    WHERE (c.tableoid, c.oid) NOT IN (SELECT * FROM of_extensions)
), functions AS (
    SELECT p.oid, prosrc, prosecdef FROM pg_proc p JOIN schemas s ON s.oid = pronamespace
    WHERE (p.tableoid, p.oid) NOT IN (SELECT * FROM of_extensions)
)
SELECT CASE relkind WHEN 'v' THEN 'view ' WHEN 'm' THEN 'materialized view ' WHEN 'c' THEN 'type ' ELSE 'table ' END || name,
       concat_ws(' ', (
           SELECT string_agg(concat_ws(' ', attname, format_type(atttypid, atttypmod),
                                       'COLLATE ' || nullif(nullif(attcollation, 0), 100)::regcollation,
                                       CASE WHEN attnotnull THEN 'NOT NULL' END), ', ' ORDER BY attnum)
           FROM pg_attribute WHERE attrelid = r.oid AND attnum > 0 AND NOT attisdropped
       ), pg_get_expr(relpartbound, oid))
FROM relations r WHERE relkind IN ('r', 'p', 'f', 'v', 'm', 'c')
UNION ALL
SELECT 'query of view ' || name, regexp_replace(pg_get_viewdef(oid), '\s+', ' ', 'g') FROM relations WHERE relkind IN ('v', 'm')
UNION ALL
SELECT 'rule ' || rulename || ' on ' || name, '' FROM relations r JOIN pg_rewrite ON ev_class = r.oid WHERE rulename <> '_RETURN'
UNION ALL
SELECT 'row security of ' || name, CASE WHEN relforcerowsecurity THEN 'forced' ELSE 'enabled' END FROM relations WHERE relrowsecurity
UNION ALL
SELECT 'sequence ' || name, '' FROM relations WHERE relkind = 'S'
UNION ALL
SELECT 'default of ' || name || '.' || attname, pg_get_expr(adbin, adrelid)
FROM relations r JOIN pg_attrdef ON adrelid = r.oid JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
UNION ALL
SELECT 'index ' || i.name, pg_get_indexdef(indexrelid)
FROM pg_index JOIN relations i ON i.oid = indexrelid JOIN relations r ON r.oid = indrelid WHERE indisvalid
UNION ALL
SELECT 'constraint ' || conname || ' on ' || name, pg_get_constraintdef(c.oid)
FROM relations r JOIN pg_constraint c ON conrelid = r.oid WHERE contype IN ('c', 'f', 'p', 'u', 'x') AND conparentid = 0
UNION ALL
SELECT 'trigger ' || tgname || ' on ' || name, pg_get_triggerdef(t.oid) || CASE tgenabled WHEN 'D' THEN ' (disabled)' ELSE '' END
FROM relations r JOIN pg_trigger t ON tgrelid = r.oid WHERE NOT tgisinternal AND tgname <> 'shardwire_0000000000000000_moves'
UNION ALL
SELECT 'policy ' || polname || ' on ' || name,
       concat_ws(' ', polcmd, pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))
FROM relations r JOIN pg_policy ON polrelid = r.oid
UNION ALL
SELECT 'type ' || nspname || '.' || typname, concat(
           format_type(nullif(typbasetype, 0), typtypmod),
           (SELECT string_agg(enumlabel, ', ' ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = t.oid))
FROM pg_type t JOIN schemas s ON s.oid = typnamespace
WHERE typtype IN ('d', 'e', 'r') AND (t.tableoid, t.oid) NOT IN (SELECT * FROM of_extensions)
UNION ALL
SELECT 'function ' || oid::regprocedure, concat_ws(' ', pg_get_function_result(oid), CASE WHEN prosecdef THEN 'SECURITY DEFINER' END,
                                                   'with body', left(encode(sha256(convert_to(prosrc, 'UTF8')), 'hex'), 12))
FROM functions
UNION ALL
SELECT 'query of function ' || oid::regprocedure, regexp_replace(body, '\s+', ' ', 'g')
FROM functions, pg_get_function_sqlbody(oid) body WHERE body IS NOT NULL
