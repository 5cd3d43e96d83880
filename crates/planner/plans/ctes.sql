-- CTEs that shards compute
WITH big AS (SELECT * FROM orders WHERE total > 9) SELECT id FROM big
WITH big AS (SELECT * FROM orders WHERE total > 9) SELECT count(*) FROM big
WITH big AS MATERIALIZED (SELECT * FROM orders) SELECT count(*) FROM big a JOIN big b USING (id)
WITH big AS (SELECT * FROM orders) SELECT name FROM big JOIN customers c ON c.id = customer WHERE state = 'open'
WITH big AS (SELECT id FROM orders) SELECT count(*) FROM items WHERE order_id IN (TABLE big)
WITH orders AS (SELECT id FROM customers) SELECT count(*) FROM orders, public.orders o WHERE o.customer = orders.id
WITH a AS (SELECT id FROM orders), b(n) AS (SELECT id FROM a) SELECT max(n) FROM b
WITH unread AS (SELECT count(*) FROM items), also AS (TABLE unread) SELECT count(*) FROM orders
-- A CTE is planned once, however often it is read
WITH sums AS (SELECT placed, sum(total) AS total FROM orders GROUP BY 1) SELECT * FROM sums WHERE total = (SELECT max(total) FROM sums)
WITH sums AS (SELECT placed, sum(total) AS total FROM orders GROUP BY 1) SELECT id FROM orders o JOIN sums s USING (placed) WHERE o.total > (SELECT avg(total) FROM sums)
WITH page AS (SELECT id FROM orders ORDER BY id LIMIT 5) SELECT line FROM page JOIN items ON order_id = id
WITH page AS (SELECT id FROM orders ORDER BY id LIMIT 5) SELECT * FROM page a, page b
WITH sorted AS (SELECT id FROM products ORDER BY id) SELECT array_agg(id) FROM sorted
WITH drawn AS (SELECT random() AS r) SELECT id FROM orders, drawn WHERE total > r
WITH drawn AS (SELECT random() AS r) SELECT id, (TABLE drawn) FROM orders, drawn
WITH drawn AS (SELECT id, random() AS r FROM products) SELECT id FROM drawn WHERE r = (SELECT max(r) FROM drawn)
-- A CTE that uses an outer row stays in its subquery
SELECT (WITH own AS (SELECT total FROM orders WHERE customer = c.id) SELECT sum(total) FROM own) FROM customers c WHERE c.id = 7
-- Recursion runs on one shard
WITH RECURSIVE up AS (SELECT id, customer FROM orders WHERE id = 1 UNION SELECT o.id, o.customer FROM orders o JOIN up ON o.id = up.customer) SELECT * FROM up
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 5) SELECT title FROM n JOIN products ON id = i
WITH RECURSIVE a AS (SELECT * FROM b), b AS (SELECT count(*) AS n FROM orders) SELECT n FROM a
-- A recursion that steps from one value to the next moves each value once
WITH RECURSIVE s AS (SELECT min(customer) AS c FROM orders WHERE state = 'open' UNION ALL SELECT (SELECT min(customer) FROM orders WHERE state = 'open' AND customer > s.c) FROM s WHERE c IS NOT NULL) SELECT c FROM s
