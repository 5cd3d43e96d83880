-- Subqueries that each shard answers for its own rows
SELECT id FROM orders o WHERE EXISTS (SELECT FROM items WHERE order_id = o.id)
SELECT id FROM orders WHERE id IN (SELECT order_id FROM items)
SELECT id, (SELECT sum(price) FROM items WHERE order_id = o.id) FROM orders o ORDER BY id LIMIT 3
SELECT name, (SELECT label FROM countries WHERE id = country) FROM customers
SELECT line FROM orders o, LATERAL (SELECT line FROM items WHERE order_id = o.id ORDER BY price LIMIT 1) i
SELECT name FROM orders o JOIN customers c ON c.id = o.customer WHERE state = 'open' AND NOT EXISTS (SELECT FROM items WHERE order_id = o.id)
-- Subqueries that are answered once
SELECT id FROM orders WHERE total > (SELECT avg(total) FROM orders)
SELECT id FROM orders WHERE customer IN (SELECT id FROM customers WHERE name = 'Ann')
SELECT id FROM orders WHERE customer NOT IN (SELECT author FROM reviews)
SELECT name FROM customers WHERE id IN (SELECT customer FROM orders WHERE state = 'open')
SELECT name FROM customers WHERE id = (SELECT customer FROM orders WHERE id = 1)
SELECT name FROM customers WHERE id IN (SELECT customer FROM notes)
SELECT id FROM orders WHERE total > ALL (SELECT price FROM items WHERE product = 1)
SELECT id FROM products WHERE EXISTS (SELECT * FROM orders WHERE state = 'lost')
SELECT (SELECT count(*) FROM orders), (SELECT count(*) FROM customers)
SELECT ARRAY(SELECT id FROM products ORDER BY id)
SELECT body FROM notes WHERE customer IN (SELECT id FROM customers)
SELECT placed FROM orders GROUP BY placed HAVING sum(total) > (SELECT max(price) FROM items)
SELECT id, (SELECT random()) FROM products
SELECT * FROM (VALUES ((SELECT count(*) FROM orders)), (0)) v
-- Look-ups by the key
SELECT id, (SELECT name FROM customers WHERE id = o.customer) FROM orders o
SELECT id, (SELECT name FROM customers WHERE id = o.customer) FROM orders o ORDER BY id LIMIT 10
SELECT id FROM orders o WHERE EXISTS (SELECT FROM reviews WHERE author = o.customer)
SELECT body, (SELECT count(*) FROM reviews WHERE author = n.customer) FROM notes n
-- Look-ups on every shard
SELECT name FROM customers c WHERE NOT EXISTS (SELECT * FROM orders WHERE customer = c.id)
SELECT name, (SELECT count(*) FROM orders WHERE customer = c.id) FROM customers c
SELECT name, (SELECT count(*) FROM orders WHERE customer = c.id) FROM customers c WHERE name = 'Ann'
SELECT name, (SELECT max(placed) FROM orders WHERE customer = c.id) FROM customers c
SELECT name, (SELECT id FROM orders WHERE customer = c.id ORDER BY placed DESC LIMIT 1) FROM customers c
SELECT name, (SELECT jsonb_agg(o) FROM orders o WHERE customer = c.id) FROM customers c WHERE name = 'Ann'
SELECT name, ARRAY(SELECT id FROM orders WHERE customer = c.id ORDER BY id) FROM customers c WHERE c.id = 7
SELECT id FROM products p WHERE weight > (SELECT avg(weight) FROM products WHERE id < p.id)
SELECT id FROM products p WHERE 5 IN (SELECT stars FROM reviews WHERE product = p.id)
SELECT title, (SELECT sum(price) FROM items WHERE product = p.id), (SELECT avg(stars) FROM reviews WHERE product = p.id) FROM products p
SELECT title FROM products p WHERE EXISTS (SELECT FROM reviews r JOIN orders o ON o.customer = r.author WHERE r.product = p.id)
SELECT country, (SELECT count(*) FROM products WHERE weight > country) FROM customers GROUP BY country
SELECT (SELECT name FROM customers WHERE country = s.id LIMIT 1) FROM (SELECT id FROM products ORDER BY id LIMIT 5) s
SELECT name, (SELECT jsonb_agg(t) FROM (SELECT id FROM orders WHERE customer = c.id ORDER BY id LIMIT 3) t) FROM customers c WHERE c.id = 7
SELECT id FROM customers c WHERE EXISTS (SELECT FROM orders WHERE customer = c.id UNION ALL SELECT FROM products WHERE weight = c.id)
-- LATERAL
SELECT name, o.id FROM customers c, LATERAL (SELECT id FROM orders WHERE customer = c.id ORDER BY placed LIMIT 2) o
SELECT name, o.n FROM customers c LEFT JOIN LATERAL (SELECT count(*) AS n FROM orders WHERE customer = c.id) o ON true ORDER BY c.id LIMIT 5
SELECT label, c.id FROM countries k CROSS JOIN LATERAL (SELECT id FROM customers WHERE country = k.id LIMIT 1) c
SELECT n FROM items i JOIN products p ON p.id = i.product, generate_series(1, line) g(n)
-- What Postgres may skip for some rows is not looked up if it could fail
SELECT CASE WHEN stars > 0 THEN (SELECT title FROM products WHERE id = r.product) END FROM reviews r
SELECT CASE WHEN stars > 0 THEN (SELECT title FROM products WHERE id = 10 / r.stars) END FROM reviews r
-- Subqueries of unsharded tables run beside those
SELECT name, (SELECT count(*) FROM notes WHERE customer = c.id) FROM customers c
SELECT note_of(country) FROM customers
