FROM rust:1-bookworm AS source
WORKDIR /shardwire
COPY . .

# Tests that crash or reconfigure a server start their own, so this image has Postgres too.
FROM source AS tests
RUN apt-get update && apt-get install -y --no-install-recommends postgresql && rm -rf /var/lib/apt/lists/*
RUN scripts/test --no-run
CMD ["scripts/test", "--test", "integration"]

FROM source AS build
RUN cargo build --release --locked

FROM debian:bookworm-slim AS router
# postgresql-client brings pg_isready, for the health check.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates postgresql-client \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /shardwire/target/release/shardwire /usr/local/bin/
USER nobody
EXPOSE 6432
HEALTHCHECK --interval=2s --retries=30 CMD ["pg_isready", "--host=127.0.0.1", "--port=6432", "--username=postgres"]
ENTRYPOINT ["shardwire"]
CMD ["serve", "--config", "/etc/shardwire.toml"]
