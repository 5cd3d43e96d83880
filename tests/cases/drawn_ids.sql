-- Sequence values that an INSERT draws for rows of several shards.

-- test: ids rise in the order of a sorted source, as SQLAlchemy expects [simple]
BEGIN;
CREATE TABLE drawn (id serial PRIMARY KEY, number int GENERATED ALWAYS AS IDENTITY, shop_id bigint NOT NULL, n int);
INSERT INTO drawn (shop_id, n) SELECT shop::bigint, n FROM (VALUES (1, 6), (2, 5), (3, 4), (4, 3), (5, 2), (6, 1), (1, 0)) v (shop, n)
ORDER BY n RETURNING n;
SELECT array_agg(n ORDER BY id), array_agg(n ORDER BY number) FROM drawn;
ROLLBACK;
