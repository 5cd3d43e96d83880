-- Every table has shard_key, so all of a workflow's rows lie on one shard.
CREATE SCHEMA IF NOT EXISTS flow;

CREATE TABLE IF NOT EXISTS flow.status (
    shard_key varchar NOT NULL,
    workflow_id text NOT NULL,
    name text NOT NULL,
    state text NOT NULL CHECK (state IN ('enqueued', 'running', 'done', 'cancelled')),
    queue text,
    queue_partition text,
    worker text,
    parent_key varchar,
    parent_id text,
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    dequeued_at timestamptz,
    PRIMARY KEY (shard_key, workflow_id)
);
CREATE INDEX IF NOT EXISTS status_by_age ON flow.status (created_at);
CREATE INDEX IF NOT EXISTS status_by_queue ON flow.status (queue, state, shard_key) WHERE queue IS NOT NULL;

CREATE TABLE IF NOT EXISTS flow.inputs (
    shard_key varchar NOT NULL,
    workflow_id text NOT NULL,
    input text NOT NULL,
    PRIMARY KEY (shard_key, workflow_id),
    FOREIGN KEY (shard_key, workflow_id) REFERENCES flow.status ON DELETE CASCADE
);

CREATE TABLE IF NOT EXISTS flow.outputs (
    shard_key varchar NOT NULL,
    workflow_id text NOT NULL,
    output text NOT NULL,
    PRIMARY KEY (shard_key, workflow_id),
    FOREIGN KEY (shard_key, workflow_id) REFERENCES flow.status ON DELETE CASCADE
);

CREATE TABLE IF NOT EXISTS flow.steps (
    shard_key varchar NOT NULL,
    workflow_id text NOT NULL,
    step int NOT NULL,
    output text NOT NULL,
    PRIMARY KEY (shard_key, workflow_id, step),
    FOREIGN KEY (shard_key, workflow_id) REFERENCES flow.status ON DELETE CASCADE
);

CREATE TABLE IF NOT EXISTS flow.events (
    shard_key varchar NOT NULL,
    workflow_id text NOT NULL,
    name text NOT NULL,
    value text NOT NULL,
    PRIMARY KEY (shard_key, workflow_id, name),
    FOREIGN KEY (shard_key, workflow_id) REFERENCES flow.status ON DELETE CASCADE
);

CREATE TABLE IF NOT EXISTS flow.messages (
    shard_key varchar NOT NULL,
    workflow_id text NOT NULL,
    position bigserial,
    topic text NOT NULL,
    body text NOT NULL,
    PRIMARY KEY (shard_key, workflow_id, position),
    FOREIGN KEY (shard_key, workflow_id) REFERENCES flow.status ON DELETE CASCADE
);

CREATE TABLE IF NOT EXISTS flow.streams (
    shard_key varchar NOT NULL,
    workflow_id text NOT NULL,
    name text NOT NULL,
    position int NOT NULL,
    value text NOT NULL,
    PRIMARY KEY (shard_key, workflow_id, name, position),
    FOREIGN KEY (shard_key, workflow_id) REFERENCES flow.status ON DELETE CASCADE
);

-- One row for each queue that a key uses. A worker locks it while it checks that key's limits.
CREATE TABLE IF NOT EXISTS flow.queues (
    shard_key varchar NOT NULL,
    queue text NOT NULL,
    PRIMARY KEY (shard_key, queue)
);

CREATE TABLE IF NOT EXISTS flow.schedules (
    shard_key varchar NOT NULL,
    name text NOT NULL,
    queue text NOT NULL,
    period interval NOT NULL,
    next_at timestamptz NOT NULL DEFAULT now(),
    runs int NOT NULL DEFAULT 0,
    PRIMARY KEY (shard_key, name)
);

-- A trigger fires on the shard of its row, and the router listens on every shard.
CREATE OR REPLACE FUNCTION flow.wake() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('flow', NEW.shard_key || '/' || NEW.workflow_id);
    RETURN NULL;
END
$$;
CREATE OR REPLACE TRIGGER wake AFTER INSERT ON flow.messages FOR EACH ROW EXECUTE FUNCTION flow.wake();
CREATE OR REPLACE TRIGGER wake AFTER INSERT OR UPDATE ON flow.events FOR EACH ROW EXECUTE FUNCTION flow.wake();
