-- Rows that lie together
SELECT line FROM orders o JOIN items i ON i.order_id = o.id WHERE o.id = 1
SELECT line FROM orders o JOIN items i ON i.order_id = o.id
SELECT line FROM orders o LEFT JOIN items i ON i.order_id = o.id
SELECT line FROM orders o FULL JOIN items i ON i.order_id = o.id
SELECT label FROM customers c LEFT JOIN countries k ON k.id = c.country
SELECT n FROM orders, generate_series(1, 3) g(n)
-- A small side is broadcast
SELECT title, price FROM items i JOIN products p ON p.id = i.product
SELECT title, price FROM items i LEFT JOIN products p ON p.id = i.product
SELECT title, price FROM products p RIGHT JOIN items i ON p.id = i.product
SELECT o.id FROM orders o JOIN customers c ON c.id = o.customer WHERE c.name = 'Ann'
SELECT o.id FROM orders o JOIN customers c ON c.id = o.customer WHERE c.id = 7
SELECT title FROM products p JOIN reviews r ON r.stars > p.weight
SELECT count(*) FROM products, customers
SELECT body FROM notes n JOIN orders o ON o.customer = n.customer
-- One side goes to the owners of the other's keys
SELECT name FROM orders o JOIN customers c ON c.id = o.customer WHERE o.id = 1
SELECT name FROM orders o JOIN customers c ON c.id = o.customer WHERE state = 'open'
SELECT name FROM orders o LEFT JOIN customers c ON c.id = o.customer WHERE state = 'open'
SELECT name, total FROM customers c LEFT JOIN orders o ON o.customer = c.id
SELECT name, total FROM customers c FULL JOIN orders o ON o.customer = c.id
SELECT name, total FROM (SELECT * FROM customers WHERE country = 1) c FULL JOIN orders o ON o.customer = c.id
SELECT name FROM notes n JOIN customers c ON c.id = n.customer
SELECT name FROM notes n LEFT JOIN customers c ON c.id = n.customer
SELECT title FROM countries k LEFT JOIN products p ON p.id = k.id
SELECT name FROM (VALUES (1), (2)) v(id) LEFT JOIN customers c USING (id)
-- Both sides are repartitioned or gathered
SELECT stars, price FROM items i FULL JOIN reviews r ON r.product = i.product
SELECT a.id, b.id FROM orders a JOIN orders b ON a.customer = b.customer
SELECT a.id, b.id FROM products a FULL JOIN products b ON a.weight = b.weight
-- A small preserved side looks up the other
SELECT label, name FROM countries k LEFT JOIN customers c ON c.country = k.id
SELECT name, total FROM customers c LEFT JOIN orders o ON o.customer = c.id WHERE name = 'Ann'
SELECT name, total FROM customers c LEFT JOIN orders o ON o.customer = c.id ORDER BY c.id LIMIT 10
SELECT o.id, name FROM orders o LEFT JOIN customers c ON c.id = o.customer ORDER BY o.placed LIMIT 10
-- Several joins
SELECT name, title FROM orders o, items i, customers c, products p WHERE i.order_id = o.id AND c.id = o.customer AND p.id = i.product
SELECT title FROM customers c JOIN countries k ON k.id = c.country JOIN orders o ON o.customer = c.id JOIN items i ON i.order_id = o.id JOIN products p ON p.id = i.product WHERE label = 'Peru'
SELECT stars FROM orders o JOIN customers c ON c.id = o.customer JOIN reviews r ON r.author = c.id WHERE state = 'open'
SELECT stars FROM orders o LEFT JOIN (customers c JOIN reviews r ON r.author = c.id) ON c.id = o.customer WHERE state = 'open'
SELECT 1 FROM products p, countries k, customers c WHERE p.weight < k.id AND k.id < c.country
-- Conditions are applied before rows move
SELECT o.id FROM orders o, customers c WHERE c.id = o.customer AND ((state = 'open' AND name = 'Ann') OR (state = 'paid' AND name = 'Bo'))
SELECT o.id FROM orders o, products p WHERE (state = 'open' AND weight < 5) OR (state = 'paid' AND 1 / weight > 0)
SELECT title FROM items i LEFT JOIN products p ON p.id = i.product AND weight > 1 AND price > 2 WHERE title IS NULL AND line = 1
SELECT * FROM (SELECT o.id, name FROM orders o JOIN customers c ON c.id = o.customer) named WHERE name = 'Ann'
SELECT o.id FROM orders o JOIN products p ON p.id = o.customer WHERE note_of(p.id) > 0
-- USING
SELECT * FROM orders JOIN customers USING (id)
SELECT id FROM orders JOIN products USING (id) WHERE id > 5
SELECT id, count(*) FROM orders FULL JOIN products USING (id) GROUP BY id
SELECT * FROM items NATURAL JOIN reviews
-- Whole rows
SELECT p FROM items i JOIN products p ON p.id = i.product
SELECT * FROM (SELECT a.id, b.id FROM orders a JOIN products b ON b.id = a.customer) twice ORDER BY 1 LIMIT 1
-- Queries whose FROM must stay as it is written
SELECT g FROM orders o JOIN customers c ON c.id = o.customer, generate_series(1, 2) g WHERE o.id = 1
SELECT j.line FROM (items i JOIN products p ON p.id = i.product) j
SELECT p, g FROM products p, reviews r, generate_series(1, 2) g WHERE stars = 5
SELECT o.xmin FROM orders o JOIN products p ON p.id = o.customer
DELETE FROM reviews WHERE ctid NOT IN (SELECT min(ctid) FROM reviews GROUP BY product)
