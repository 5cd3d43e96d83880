-- Created on every shard. Users' roles reach the table only through the function, and only with the secret.
CREATE TABLE IF NOT EXISTS shardwire.decisions (id text COLLATE "C" PRIMARY KEY);

CREATE OR REPLACE FUNCTION shardwire.decide(secret text, transaction_id text) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM shardwire.demand_secret(secret);
    INSERT INTO shardwire.decisions VALUES (transaction_id);
END $$;

GRANT EXECUTE ON FUNCTION shardwire.decide(text, text) TO PUBLIC;
