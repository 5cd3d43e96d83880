-- A view that shards compute is read as it is
SELECT * FROM open_orders WHERE id = 1
SELECT * FROM open_orders
SELECT count(*) FROM open_orders
SELECT name FROM open_orders o JOIN customers c ON c.id = o.customer
-- Any other is planned from its definition
SELECT * FROM states
SELECT * FROM states WHERE n > 1
SELECT n FROM states s(kind) WHERE kind = 'open'
SELECT s FROM states s
SELECT id, n FROM orders JOIN states USING (state)
SELECT * FROM named_orders
SELECT * FROM named_orders WHERE id = 1
SELECT * FROM named_orders WHERE name = 'Ann'
SELECT line FROM named_orders o JOIN items i ON i.order_id = o.id
-- Under its owner's rights, it holds none of the client's text
SELECT * FROM boss_totals WHERE total > 5
SELECT id FROM orders o, boss_totals b WHERE o.total > b.total / 2
