-- What `shardwire demo` loads: 600 workflows of 12 tenants, with their steps.
INSERT INTO flow.status (shard_key, workflow_id, name, state, created_at)
SELECT 'tenant-' || n % 12 + 1, 'sample-' || n, (ARRAY['checkout', 'refund', 'report'])[n % 7 % 3 + 1],
       (ARRAY['done', 'done', 'done', 'running', 'cancelled'])[n % 5 + 1], now() - n * interval '1 minute'
FROM generate_series(1, 600) n;

INSERT INTO flow.inputs SELECT shard_key, workflow_id, 'a ' || name FROM flow.status;
INSERT INTO flow.outputs SELECT shard_key, workflow_id, 'ok' FROM flow.status WHERE state = 'done';
INSERT INTO flow.steps
SELECT shard_key, workflow_id, step, 'ok' FROM flow.status, generate_series(1, 3) step WHERE state = 'done' OR step = 1;
