-- Groups that lie on one shard
SELECT order_id, sum(price) FROM items GROUP BY order_id
SELECT order_id, array_agg(line) FROM items GROUP BY 1 HAVING count(*) > 2 ORDER BY 1 LIMIT 5
SELECT o.*, count(*) FROM orders o JOIN items i ON i.order_id = o.id GROUP BY o.id
SELECT order_id, product, count(*) FROM items GROUP BY order_id, ROLLUP (product)
-- Partial aggregates
SELECT count(*) FROM orders
SELECT count(customer), min(placed), max(total) FROM orders
SELECT sum(line), avg(line), sum(price), avg(price) FROM items
SELECT avg(weight), stddev(weight) FROM products
SELECT variance(stars) FROM reviews
SELECT bool_and(total > 0), count(*) FILTER (WHERE state = 'open') FROM orders
SELECT 1 FROM orders HAVING true
SELECT placed, sum(total) FROM orders GROUP BY placed
SELECT placed, sum(total) FROM orders GROUP BY 1 HAVING sum(total) > 5 ORDER BY 2 DESC LIMIT 3
SELECT lower(title), count(*) FROM products GROUP BY LOWER(products.title)
SELECT length(lower(title)) AS n FROM products GROUP BY lower(title) ORDER BY n
SELECT 5, count(*) FROM products GROUP BY 1
SELECT label, count(*) FROM customers c JOIN countries k ON k.id = country GROUP BY label
SELECT placed, state, grouping(state), count(*) FROM orders GROUP BY ROLLUP (placed, state)
SELECT placed, state, count(*) FROM orders GROUP BY GROUPING SETS ((placed, state), (state), ())
SELECT placed, sum(sum(total)) OVER (ORDER BY placed) FROM orders GROUP BY placed
-- Many groups are spread over the shards
SELECT customer, sum(total) FROM orders GROUP BY customer
SELECT customer, sum(total) FROM orders GROUP BY customer ORDER BY 2 DESC LIMIT 10
SELECT customer, sum(total) FROM orders WHERE state = 'open' GROUP BY customer
SELECT customer, array_agg(id ORDER BY id) FROM orders GROUP BY customer
SELECT n, count(*) FROM (SELECT count(*) AS n FROM orders GROUP BY customer) counts GROUP BY n
-- Aggregates of distinct values
SELECT count(DISTINCT order_id) FROM items
SELECT count(DISTINCT product) FROM items
SELECT placed, count(DISTINCT customer), sum(total) FROM orders GROUP BY placed
SELECT string_agg(DISTINCT state, ',' ORDER BY state) FROM orders
SELECT count(DISTINCT 1 / stars) FILTER (WHERE stars <> 0) FROM reviews
-- Aggregates that take all their rows
SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY total) FROM orders
SELECT jsonb_agg(p) FROM products p
SELECT sum(random()) FROM products
SELECT (SELECT max(weight) FROM countries LIMIT 1) FROM products
-- Partial aggregates below a join
SELECT c.id, count(o.id) FROM customers c LEFT JOIN orders o ON o.customer = c.id GROUP BY c.id
SELECT c.id, count(*) FROM customers c LEFT JOIN orders o ON o.customer = c.id GROUP BY c.id
SELECT c.country, sum(o.total) FROM customers c LEFT JOIN orders o ON o.customer = c.id GROUP BY c.country
SELECT c.country, sum(1 / o.total) FROM customers c LEFT JOIN orders o ON o.customer = c.id GROUP BY c.country
-- Columns that a grouped primary key makes legal
SELECT c.name, count(*) FROM customers c JOIN orders o ON o.customer = c.id GROUP BY c.id
SELECT p.*, sum(price) FROM products p JOIN items i ON i.product = p.id GROUP BY p.id
SELECT jsonb_agg(i.line), p FROM products p JOIN items i ON i.product = p.id GROUP BY p.id
