-- Every column that may be NULL sometimes is, values tie, and the key k0 has a third of the tickets.
-- Floats are multiples of 1/8, so their sums do not depend on the order of adding.
INSERT INTO tickets
SELECT CASE WHEN n % 3 = 0 THEN 'k0' ELSE 'k' || n % 11 END,
       n,
       (ARRAY['apple', 'Apple', 'banana', 'Éclair', 'eel', 'Zoo', 'it''s', '', 'a\b'])[n % 10],
       (ARRAY['open', 'closed', 'Held', 'open'])[n % 4 + 1],
       (enum_range(NULL::mood))[n * 3 % 4],
       nullif(n * 5 % 7, 6),
       nullif(n * 13 % 17, 3) / 8.0 - 1,
       nullif(n * 37 % 23, 5) * 1.25,
       '2024-02-27 00:00+00'::timestamptz + nullif(n * 7 % 19, 4) * interval '7 hours',
       '2024-01-25'::date + nullif(n % 13, 2) * 3,
       nullif(n * 3 % 8, 7) * interval '95 minutes',
       (ARRAY[true, false, false, true])[n % 5],
       CASE WHEN n % 14 > 0 THEN md5((n % 40)::text)::uuid END,
       (ARRAY['{"size": 1}', '{"size": 2, "kind": "bug"}', '[1, 2]', '"text"', 'null', '{}'])[n % 7]::jsonb,
       (ARRAY['{}', '{red}', '{red,blue}', '{blue,NULL}', '{"a,b",green}'])[n * 5 % 6]::text[],
       CASE WHEN n % 4 = 0 THEN NULL WHEN n / 2 % 3 = 0 THEN 'k0' ELSE 'k' || n / 2 % 11 END,
       CASE WHEN n % 4 > 0 THEN n / 2 END,
       nullif(n * 7 % 15, 0),
       nullif(n % 6, 0)
FROM generate_series(1, 90) n;

INSERT INTO comments
SELECT id, shard_key, n, (ARRAY['ann', 'Bob', 'cy', 'k1'])[(id + n) % 5], nullif((id * n) % 9, 8) - 2
FROM tickets, generate_series(1, id % 4) n
WHERE shard_key <> 'k7';

INSERT INTO shops
SELECT n, 'shop ' || n % 9, nullif(n % 6, 0), 'k' || nullif(n * 5 % 13, 2) FROM generate_series(1, 12) n;

INSERT INTO orders
SELECT s, n, nullif(s * n % 11, 7) * 2.5, nullif((s + n) % 5, 4), '2024-01-25'::date + nullif(s * n % 8, 5) * 3
FROM generate_series(1, 13) s, generate_series(1, s * 5 % 8) n;

INSERT INTO readings SELECT md5('1')::uuid, nullif(n % 4, 3), n % 2 * 0.5 FROM generate_series(1, 8) n;

INSERT INTO regions VALUES (1, 'north', 0.1), (2, 'south', 0.2), (3, 'East', NULL), (4, 'west', 0.1), (9, 'moon', 0);

INSERT INTO notices VALUES (1, 'k0', 'open'), (2, 'k3', 'late'), (3, NULL, 'Held'), (4, 'nobody', NULL), (5, 'k3', '');
