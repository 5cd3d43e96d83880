// node-postgres, through its own pool.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import process from 'node:process';
import { after, before, test } from 'node:test';
import pg from 'pg';

const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL, max: 4 });
const notes = Array.from({ length: 20 }, (_, n) => ({ shard_key: `key${n}`, n, extra: { n } }));

before(async () => {
  await pool.query('CREATE TABLE node_notes (shard_key varchar PRIMARY KEY, n int, extra jsonb)');
  await Promise.all(notes.map((note) => pool.query('INSERT INTO node_notes VALUES ($1, $2, $3)', Object.values(note))));
});
after(() => pool.end());

test('a named statement reads by key', async () => {
  const read = { name: 'read', text: 'SELECT * FROM node_notes WHERE shard_key = $1' };
  for (const note of notes) {
    assert.deepEqual((await pool.query(read, [note.shard_key])).rows, [note]);
  }
});

test('a list comes in order', async () => {
  const { rows } = await pool.query('SELECT * FROM node_notes ORDER BY n LIMIT $1 OFFSET $2', [5, 3]);
  assert.deepEqual(rows, notes.slice(3, 8));
});

test('a transaction rolls back on every shard', async () => {
  const client = await pool.connect();
  try {
    await client.query('BEGIN');
    assert.equal((await client.query('DELETE FROM node_notes')).rowCount, notes.length);
    await client.query('ROLLBACK');
  } finally {
    client.release();
  }
  assert.deepEqual((await pool.query('SELECT count(*)::int FROM node_notes')).rows, [{ count: notes.length }]);
});

test('an idle listener hears a notification', async () => {
  const listener = await pool.connect();
  try {
    await listener.query('LISTEN news');
    const [[heard]] = await Promise.all([once(listener, 'notification'), pool.query("NOTIFY news, 'hello'")]);
    assert.equal(heard.payload, 'hello');
  } finally {
    listener.release();
  }
});
