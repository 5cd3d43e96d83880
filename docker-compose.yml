# Three shards and a router, for trying things out.
#   docker compose up --wait        then: psql postgres://postgres:demo@127.0.0.1:6432/demo
#   docker compose run --rm tests   runs the integration tests on these shards
name: shardwire

x-shard: &shard
  image: postgres:18
  environment:
    # No port is published, so only this project's containers can reach a shard.
    POSTGRES_HOST_AUTH_METHOD: trust
    POSTGRES_DB: demo
  # The router needs the first setting, reshard the second, and the tests the rest.
  command: >-
    postgres
    -c max_prepared_transactions=100
    -c wal_level=logical
    -c max_connections=300
    -c shared_preload_libraries=pg_stat_statements
    -c pg_stat_statements.track_utility=off
  healthcheck:
    # Over TCP, since the image's first-start server listens on its socket alone.
    test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
    interval: 2s
    retries: 30

x-after-shards: &after-shards
  shard0: { condition: service_healthy }
  shard1: { condition: service_healthy }
  shard2: { condition: service_healthy }

services:
  shard0: *shard
  shard1: *shard
  shard2: *shard

  router:
    # The image has its own health check.
    build: { context: ., target: router }
    depends_on: *after-shards
    ports: ["127.0.0.1:6432:6432"]
    configs:
      - { source: router, target: /etc/shardwire.toml }

  tests:
    build: { context: ., target: tests }
    depends_on: *after-shards
    profiles: [tests]
    init: true
    environment:
      SHARDWIRE_TEST_SHARDS: >-
        postgres://postgres@shard0:5432/postgres,
        postgres://postgres@shard1:5432/postgres,
        postgres://postgres@shard2:5432/postgres

configs:
  router:
    content: |
      [server]
      listen = "0.0.0.0:6432"

      [[users]]
      name = "postgres"
      password = "demo"
      admin = true

      [[databases]]
      name = "demo"
      shards = ["postgres://postgres@shard0/demo", "postgres://postgres@shard1/demo", "postgres://postgres@shard2/demo"]

      [[sharded_tables]]
      database = "demo"
      column = "shard_key"
