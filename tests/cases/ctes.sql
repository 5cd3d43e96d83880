-- CTEs that are read from subqueries which the router answers first.

-- test: an aggregate of a CTE in a condition
WITH b AS (SELECT priority FROM tickets) SELECT count(*) FROM tickets WHERE priority > (SELECT avg(priority) FROM b);
WITH b AS (SELECT priority FROM tickets), c AS (SELECT * FROM b WHERE priority > $1)
SELECT id FROM tickets WHERE priority IN (SELECT min(priority) FROM c) AND EXISTS (SELECT max(priority) FROM b);
-- with: 1

-- test: the largest group of a CTE
WITH totals AS (SELECT region, sum(price) AS total FROM tickets GROUP BY region)
SELECT region FROM totals WHERE total = (SELECT max(total) FROM totals);
WITH totals AS (SELECT shop_id, sum(total) AS total FROM orders GROUP BY shop_id)
SELECT name, total FROM shops, totals WHERE id = shop_id AND total = (SELECT max(total) FROM totals);

-- test: a CTE under a limit
WITH named AS (SELECT title FROM tickets) SELECT count(*) FROM (SELECT title FROM named LIMIT 5) few;
WITH named AS (SELECT id FROM tickets) SELECT id FROM tickets ORDER BY id LIMIT (SELECT min(id) + 2 FROM named);

-- test: a subquery that reads a CTE which is itself answered first
WITH top AS (SELECT max(priority) AS p FROM tickets)
SELECT id FROM tickets WHERE price > (SELECT avg(price) FROM tickets WHERE priority < (SELECT p FROM top));

-- test: a subquery with CTEs of its own, and names that hide each other
WITH b AS (SELECT id FROM tickets)
SELECT id FROM tickets WHERE id > (WITH c AS (SELECT id + 1 AS id FROM b) SELECT avg(id) FROM c);
WITH tickets AS (SELECT id FROM tickets WHERE urgent)
SELECT * FROM (
  WITH tickets AS (SELECT id * 2 AS id FROM tickets)
  SELECT n FROM comments WHERE ticket_id > (SELECT avg(id) FROM tickets)
) inside;

-- test: a subquery inside a recursive list
WITH RECURSIVE b AS (SELECT id FROM tickets),
  steps (n) AS (SELECT min(id) FROM b UNION ALL SELECT n + 20 FROM steps WHERE n < (SELECT max(id) FROM b))
SELECT id FROM tickets WHERE id IN (SELECT n FROM steps) AND id < (SELECT avg(id) FROM b);

-- test: a CTE that nothing reads does not run
WITH unread AS (SELECT id FROM tickets WHERE id > (SELECT 1 / (count(*) - count(*)) FROM comments))
SELECT count(*) FROM tickets;

-- test: a dequeue that reads a CTE [writes]
WITH waiting AS (SELECT shard_key, id FROM tickets WHERE state = 'open'),
  picked AS (
    SELECT shard_key, id FROM tickets WHERE (shard_key, id) IN (TABLE waiting) ORDER BY id LIMIT 3 FOR UPDATE SKIP LOCKED
  )
UPDATE tickets SET state = 'taken' WHERE (shard_key, id) IN (TABLE picked) RETURNING id;
WITH running AS (SELECT count(*) AS n FROM tickets WHERE state = 'taken')
UPDATE tickets SET state = 'next' WHERE (shard_key, id) IN (
  SELECT shard_key, id FROM tickets WHERE state = 'open' ORDER BY id LIMIT (SELECT 5 - n FROM running) FOR UPDATE SKIP LOCKED
) RETURNING id;
WITH b AS (SELECT priority FROM tickets) DELETE FROM comments WHERE votes > (SELECT avg(priority) FROM b);

-- test: groups of a joined CTE above a share of its average
WITH sales AS (
  SELECT shops.name, shops.region, quantity, sum(total) AS paid FROM orders, shops, regions r (region_id)
  WHERE shop_id = shops.id AND shops.region = region_id AND r.tax IS NOT NULL GROUP BY 1, 2, 3
), by_title AS (SELECT title, sum(price) AS paid FROM tickets JOIN shops ON shop = shops.id GROUP BY title)
SELECT region, sum(paid) FROM sales WHERE quantity > 1 GROUP BY region
HAVING sum(paid) > (SELECT 0.05 * avg(paid) FROM sales) + (SELECT 0.01 * min(paid) FROM by_title) ORDER BY 1;

-- test: the heads of a queue's partitions, found by a recursive index scan
WITH RECURSIVE partitions (pk) AS (
  SELECT min(priority) FROM tickets WHERE state = $1
  UNION ALL SELECT (SELECT min(priority) FROM tickets WHERE state = $1 AND priority > partitions.pk)
  FROM partitions WHERE pk IS NOT NULL
)
SELECT head.id, chosen.pk FROM (
  SELECT pk FROM partitions
  WHERE pk IS NOT NULL AND NOT EXISTS (SELECT 1 FROM tickets WHERE state = 'taken' AND priority = partitions.pk)
  ORDER BY pk LIMIT $2
) chosen JOIN LATERAL (
  SELECT id FROM tickets WHERE state = $1 AND priority = chosen.pk ORDER BY opened, id LIMIT 1
) head ON true ORDER BY chosen.pk;
-- with: open | 3
WITH RECURSIVE partitions (pk) AS (
  SELECT min(priority) FROM tickets
  UNION ALL SELECT (SELECT min(priority) FROM tickets WHERE priority > partitions.pk) FROM partitions WHERE pk IS NOT NULL
)
SELECT head.id, chosen.pk FROM (SELECT pk FROM partitions WHERE pk IS NOT NULL ORDER BY random() LIMIT 100) chosen
JOIN LATERAL (SELECT id FROM tickets WHERE priority = chosen.pk ORDER BY id LIMIT 1) head ON true ORDER BY chosen.pk;

-- test: a CTE with the name of its table
WITH tickets AS (SELECT id, state FROM tickets WHERE urgent) SELECT state, count(*) FROM tickets GROUP BY state;
