CREATE VIEW open_tickets AS SELECT shard_key, id, title, priority, region FROM tickets WHERE state = 'open';
CREATE VIEW key_totals AS SELECT shard_key, count(*) AS tickets, max(price) AS price FROM tickets GROUP BY shard_key;
CREATE VIEW region_totals AS SELECT region, count(*) AS tickets, min(due) AS due FROM tickets GROUP BY region;
CREATE VIEW dear_tickets AS
  WITH priced AS (SELECT shard_key, id, price FROM tickets) SELECT * FROM priced WHERE price > (SELECT avg(price) FROM priced);
CREATE VIEW first_open AS
  SELECT shard_key, id, tickets FROM open_tickets JOIN region_totals USING (region) ORDER BY id, shard_key LIMIT 12;

CREATE TABLE visits (shard_key varchar NOT NULL, ticket_id int, day date NOT NULL) PARTITION BY RANGE (day);
CREATE TABLE early_visits PARTITION OF visits FOR VALUES FROM (MINVALUE) TO ('2024-02-10');
CREATE TABLE late_visits PARTITION OF visits DEFAULT;

CREATE FUNCTION halved(bigint) RETURNS bigint IMMUTABLE LANGUAGE sql AS 'SELECT $1 / 2';
CREATE FUNCTION add_square(bigint, bigint) RETURNS bigint IMMUTABLE STRICT LANGUAGE sql AS 'SELECT $1 + $2 * $2';
CREATE AGGREGATE sum_of_squares(bigint) (SFUNC = add_square, STYPE = bigint, INITCOND = '0');
