-- Rows that need no order
SELECT id FROM orders
SELECT * FROM orders WHERE id IN (1, 2, 3)
SELECT id, now() FROM orders
SELECT id FROM orders LIMIT 5
SELECT id FROM orders OFFSET 5
SELECT id FROM orders LIMIT NULL
TABLE products
-- Orders that the router knows
SELECT id FROM orders ORDER BY id
SELECT state FROM orders ORDER BY total DESC, id LIMIT 10 OFFSET 20
SELECT * FROM products ORDER BY weight DESC NULLS LAST LIMIT 3
SELECT id, total FROM orders ORDER BY 2, 1 FETCH FIRST ROW ONLY
SELECT id AS total FROM orders ORDER BY total
SELECT total * 2 FROM orders ORDER BY total * 2 LIMIT 1
SELECT id FROM orders ORDER BY random() LIMIT 1
SELECT o.id, i.line FROM orders o JOIN items i ON i.order_id = o.id ORDER BY price LIMIT 5
-- Orders and limits that Postgres must finish
SELECT name FROM customers ORDER BY tags LIMIT 5
SELECT name FROM customers ORDER BY tags
SELECT id FROM orders ORDER BY total USING > LIMIT 5
SELECT id FROM orders ORDER BY total FETCH FIRST 3 ROWS WITH TIES
SELECT id FROM orders ORDER BY id LIMIT 2 + 3 OFFSET 1 + 1
SELECT id FROM orders ORDER BY id LIMIT (SELECT count(*) FROM notes)
SELECT ROW(id, state) FROM orders ORDER BY total USING >
-- DISTINCT
SELECT DISTINCT id, state FROM orders
SELECT DISTINCT state FROM orders
SELECT DISTINCT state FROM orders ORDER BY state LIMIT 3
SELECT DISTINCT ON (order_id) line FROM items ORDER BY order_id, price
SELECT DISTINCT ON (customer) id FROM orders ORDER BY customer, placed DESC
SELECT DISTINCT ON (customer) generate_series(1, 2) FROM orders
-- Windows
SELECT rank() OVER (PARTITION BY order_id ORDER BY price) FROM items
SELECT row_number() OVER (ORDER BY total) FROM orders
SELECT rank() OVER (PARTITION BY customer ORDER BY total) FROM orders
SELECT rank() OVER (PARTITION BY customer ORDER BY total) FROM orders WHERE state = 'open'
SELECT lag(total) OVER w FROM orders WINDOW w AS (PARTITION BY placed ORDER BY id) ORDER BY id LIMIT 5
-- Set operations
SELECT id FROM orders UNION ALL SELECT id FROM customers
SELECT id FROM orders UNION ALL SELECT id FROM customers ORDER BY id LIMIT 5
SELECT id FROM orders UNION SELECT order_id FROM items
SELECT id FROM orders EXCEPT SELECT order_id FROM items ORDER BY 1 LIMIT 5
SELECT customer FROM orders UNION SELECT id FROM customers
SELECT customer FROM orders INTERSECT ALL SELECT author FROM reviews
SELECT customer, NULL FROM orders UNION SELECT customer, id FROM notes
SELECT id FROM products UNION ALL SELECT id FROM countries
(SELECT id FROM orders ORDER BY id LIMIT 2) UNION ALL (SELECT id FROM customers ORDER BY id LIMIT 2)
-- Subqueries whose order is seen
SELECT * FROM (SELECT id FROM orders ORDER BY id DESC) sorted LIMIT 1
SELECT count(*) FROM (SELECT id FROM orders ORDER BY id) sorted
SELECT array_agg(id) FROM (SELECT id FROM products ORDER BY id) sorted
