CREATE TYPE mood AS ENUM ('calm', 'busy', 'angry');

-- Sharded by shard_key.
CREATE TABLE tickets (
    shard_key varchar NOT NULL,
    id int NOT NULL,
    title text COLLATE "en-US-x-icu",
    state text NOT NULL DEFAULT 'open',
    mood mood,
    priority int CHECK (priority >= 0),
    weight float8,
    price numeric(10, 2),
    opened timestamptz,
    due date,
    spent interval,
    urgent boolean,
    token uuid,
    extra jsonb,
    tags text[],
    parent_key varchar,
    parent_id int,
    shop bigint,
    region int,
    PRIMARY KEY (shard_key, id)
);
CREATE TABLE comments (
    ticket_id int NOT NULL,
    shard_key varchar NOT NULL,
    n int NOT NULL,
    author varchar(20),
    votes smallint,
    PRIMARY KEY (shard_key, ticket_id, n)
);

-- The colo "shops": shops by id, and whatever has shop_id.
CREATE TABLE shops (id bigint PRIMARY KEY, name text NOT NULL, region int, owner_key varchar);
CREATE TABLE orders (
    shop_id bigint NOT NULL,
    id int NOT NULL,
    total numeric(10, 2),
    quantity int,
    placed date,
    PRIMARY KEY (shop_id, id)
);

-- Sharded by device_id. It has one key and no primary key, so other shards are empty and rows repeat.
CREATE TABLE readings (device_id uuid NOT NULL, n int, level real);

-- A reference table.
CREATE TABLE regions (id int PRIMARY KEY, name text NOT NULL, tax numeric(4, 2));

-- An unsharded table.
CREATE TABLE notices (id int PRIMARY KEY, about_key varchar, body text);
