-- Locked rows that lie together
SELECT id FROM orders FOR UPDATE
SELECT id FROM orders ORDER BY id FOR SHARE NOWAIT
SELECT id FROM orders LIMIT 5 FOR UPDATE SKIP LOCKED
SELECT id FROM orders ORDER BY placed LIMIT 5 OFFSET 1 FOR NO KEY UPDATE SKIP LOCKED
SELECT id FROM customers ORDER BY tags LIMIT 5 FOR UPDATE
SELECT id FROM orders ORDER BY id LIMIT 2 + 3 FOR UPDATE
SELECT line FROM orders o JOIN items i ON i.order_id = o.id ORDER BY line LIMIT 1 FOR UPDATE OF o FOR KEY SHARE OF i
WITH next AS (SELECT id FROM orders ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED) SELECT line FROM next JOIN items ON order_id = id
-- A locked table stays where it is
SELECT price FROM items i JOIN products p ON p.id = i.product FOR UPDATE OF i
SELECT price FROM items i JOIN products p ON p.id = i.product FOR UPDATE OF p
SELECT name FROM orders o JOIN customers c ON c.id = o.customer WHERE state = 'open' ORDER BY o.id LIMIT 1 FOR UPDATE OF o SKIP LOCKED
SELECT name FROM orders o LEFT JOIN customers c ON c.id = o.customer WHERE o.id = 1 FOR UPDATE OF o
SELECT body FROM notes n JOIN customers c ON c.id = n.customer FOR UPDATE OF n
SELECT id FROM products p WHERE EXISTS (SELECT FROM reviews WHERE product = p.id) FOR UPDATE
-- The join runs once for each locked table
SELECT name FROM orders o JOIN customers c ON c.id = o.customer WHERE o.id = 1 FOR UPDATE
SELECT name FROM orders o JOIN customers c ON c.id = o.customer WHERE o.id = 1 LIMIT 21 FOR UPDATE
SELECT body, label FROM notes n JOIN customers c ON c.id = n.customer JOIN countries k ON k.id = country FOR SHARE
-- A view is merged into the query that locks it
SELECT * FROM named_orders FOR UPDATE
-- Refused
SELECT name FROM orders o JOIN customers c ON c.id = o.customer LIMIT 1 FOR UPDATE SKIP LOCKED
