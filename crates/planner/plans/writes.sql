-- Writes that each shard makes by itself
UPDATE orders SET state = 'paid' WHERE id = 1
UPDATE orders SET state = 'paid'
DELETE FROM orders WHERE id IN (1, 2, 3) RETURNING total
UPDATE orders o SET total = price FROM items i WHERE i.order_id = o.id
DELETE FROM items i WHERE NOT EXISTS (SELECT FROM orders WHERE id = i.order_id)
INSERT INTO items SELECT id, 1 FROM orders
UPDATE open_orders SET customer = 2
-- What a write reads is brought to its target
UPDATE items SET price = weight FROM products p WHERE p.id = product
UPDATE items i SET price = total * weight FROM orders o, products p WHERE o.id = i.order_id AND p.id = product
DELETE FROM orders WHERE customer IN (SELECT id FROM customers WHERE name = 'Ann')
UPDATE orders SET total = (SELECT avg(price) FROM items)
UPDATE products p SET weight = (SELECT count(*) FROM reviews WHERE product = p.id)
UPDATE orders SET state = body FROM notes n WHERE n.customer = orders.customer
UPDATE notes SET body = name FROM customers c WHERE c.id = customer
INSERT INTO notes SELECT id, customer, 'none' FROM orders
MERGE INTO orders o USING customers c ON c.id = o.customer WHEN MATCHED THEN DELETE
-- Keys that are found at run time pick the shards
UPDATE orders SET state = 'taken' WHERE id IN (SELECT id FROM orders WHERE state = 'open' ORDER BY placed LIMIT 1 FOR UPDATE SKIP LOCKED)
UPDATE customers SET name = 'Ann' WHERE id = (SELECT customer FROM orders WHERE id = 1)
DELETE FROM customers c USING notes n WHERE c.id = n.customer
WITH paid AS (UPDATE orders SET state = 'paid' WHERE id = 1 RETURNING customer) UPDATE customers SET country = 1 WHERE id IN (SELECT customer FROM paid)
-- Rows are sent to the owners of their keys
INSERT INTO products VALUES (1, 'a'), (2, 'b'), (3, 'c')
INSERT INTO reviews SELECT customer, 1, 5 FROM orders
INSERT INTO reviews SELECT customer, 1, count(*) FROM orders GROUP BY 1
-- Reference tables
UPDATE countries SET label = 'x'
INSERT INTO countries SELECT id, title FROM products
-- A subquery that runs for each target row searches the moved rows
UPDATE orders o SET state = (SELECT name FROM customers WHERE id = o.customer)
UPDATE products p SET weight = (SELECT sum(price) FROM items i JOIN orders o ON o.id = i.order_id WHERE product = p.id)
UPDATE orders o SET placed = (SELECT max(placed) FROM orders WHERE placed < o.placed AND state = 'paid')
-- Postgres makes a join of this one
DELETE FROM customers c WHERE NOT EXISTS (SELECT FROM orders WHERE customer = c.id)

-- Once rows are moved for a write, so are the other tables that it reads, to give them all one snapshot
UPDATE orders o SET total = i.price FROM items i, notes n WHERE i.order_id = o.id AND n.id = i.product AND o.id IN (1, 2)
UPDATE customers c SET name = (SELECT label FROM countries WHERE id = c.country) WHERE id IN (SELECT customer FROM orders)
UPDATE notes SET body = (SELECT count(*) FROM orders) + (SELECT count(*) FROM notes)
