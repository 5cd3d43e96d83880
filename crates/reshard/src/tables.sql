SELECT (SELECT nspname FROM pg_namespace WHERE oid = relnamespace), relname,
    greatest(reltuples, pg_stat_get_live_tuples(c.oid), 0)::int8 AS rows,
    coalesce(pg_table_size(c.oid), 0) AS bytes,
    CASE relreplident
        WHEN 'd' THEN 'DEFAULT' WHEN 'f' THEN 'FULL'
        ELSE coalesce('USING INDEX ' || (
            SELECT quote_ident(i.relname) FROM pg_index JOIN pg_class i ON i.oid = indexrelid
            WHERE indrelid = c.oid AND indisreplident), 'NOTHING')
    END AS replica_identity,
    ARRAY(
        SELECT attname::text FROM pg_index JOIN pg_attribute ON attrelid = indrelid
        WHERE indrelid = c.oid AND indisvalid AND indimmediate
            AND CASE relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END
            AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
    ) AS unique_key,
    ARRAY(
        SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
            AND attcollation NOT IN (SELECT oid FROM pg_collation WHERE NOT collisdeterministic)
            AND (atttypid = 'varchar'::regtype OR atttypid IN (
                SELECT opcintype FROM pg_opclass JOIN pg_am a ON a.oid = opcmethod WHERE amname = 'hash' AND opcdefault))
        ORDER BY attnum
    ) AS hashable,
    EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v') AS has_virtual_column
FROM pg_class c WHERE relkind = 'r' AND relpersistence <> 't' AND oid >= 16384
