-- The routines named $1, as the client's role sees them at this moment. It runs with an empty search_path, so that the
-- SQL which it prints means the same under any.
SELECT json_build_object(
  'schema', CASE WHEN n.oid = pg_my_temp_schema() THEN 'pg_temp' ELSE n.nspname END,
  'kind', p.prokind, 'language', l.lanname, 'volatility', p.provolatile,
  'source', coalesce(pg_get_function_sqlbody(p.oid), shardwire.as_written(p.prosrc)), 'is_parsed', p.prosqlbody IS NOT NULL,
  'signature', replace(oidvectortypes(p.proargtypes), ', ', ','),
  'is_strict', p.proisstrict, 'returns_set', p.proretset, 'settings', p.proconfig,
  'caller', CURRENT_USER, 'definer', CASE WHEN p.prosecdef THEN pg_get_userbyid(p.proowner) END,
  'may_become_owner', pg_has_role(session_user, p.proowner,
                                  CASE WHEN current_setting('server_version_num')::int4 < 160000 THEN 'MEMBER' ELSE 'SET' END),
  'may_execute', has_function_privilege(p.oid, 'EXECUTE') AND has_schema_privilege(n.oid, 'USAGE'),
  'conflict', current_setting('plpgsql.variable_conflict', true),
  'result', (SELECT ARRAY[nspname, typname] FROM pg_type t JOIN pg_namespace s ON s.oid = typnamespace WHERE t.oid = p.prorettype),
  'parameters', ARRAY(
    SELECT json_build_object('name', p.proargnames[a.at], 'mode', p.proargmodes[a.at], 'type', ARRAY[s.nspname, t.typname],
                             'default', pg_get_function_arg_default(p.oid, a.at::int4))
    FROM unnest(coalesce(p.proallargtypes, p.proargtypes::oid[])) WITH ORDINALITY a (type, at)
    JOIN pg_type t ON t.oid = a.type JOIN pg_namespace s ON s.oid = t.typnamespace ORDER BY a.at))
FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace JOIN pg_language l ON l.oid = p.prolang
WHERE p.proname = $1::name AND NOT pg_is_other_temp_schema(n.oid)
