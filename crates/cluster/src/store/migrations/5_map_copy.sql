-- A copy of the home shard's row of shardwire.cluster, from which a router can start while the home shard is down.
CREATE TABLE IF NOT EXISTS shardwire.map_copy (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    revision bigint NOT NULL,
    document jsonb NOT NULL
);
