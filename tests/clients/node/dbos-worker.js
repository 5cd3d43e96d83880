// A DBOS worker that test_dbos_sharded.py drives: a JSON list on a line of stdin is a call, and gets a line in reply.
import { appendFileSync } from 'node:fs';
import process from 'node:process';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { DBOS } from '@dbos-inc/dbos-sdk';

const [systemDatabaseUrl, systemDatabaseSchemaName, executorID, log] = process.argv.slice(2);
const reply = (text) => process.stdout.write(`reply ${text}\n`);

async function work(workflowID) {
  appendFileSync(log, `start ${workflowID}\n`);
  await sleep(30);
  appendFileSync(log, `end ${workflowID}\n`);
}

const job = DBOS.registerWorkflow(() => DBOS.runStep(() => work(DBOS.workflowID), { name: 'work' }), { name: 'job' });
const parent = DBOS.registerWorkflow(() => job(), { name: 'parent' });

const calls = {
  run: (workflowID) => DBOS.withNextWorkflowID(workflowID, parent),
  register: (queue, limits) =>
    DBOS.registerQueue(queue, { ...limits, minPollingIntervalMs: 100, onConflict: 'always_update' }),
  enqueue: (queueName, workflowID, enqueueOptions) => DBOS.startWorkflow(job, { queueName, workflowID, enqueueOptions })(),
  send: (workflowID, key) => DBOS.send(workflowID, 'hello', undefined, key),
};

const name = 'client-test';
DBOS.setConfig({ name, systemDatabaseUrl, systemDatabaseSchemaName, executorID, applicationVersion: '1', logLevel: 'error' });
await DBOS.launch();
reply('ok');
for await (const line of createInterface({ input: process.stdin })) {
  const [call, ...parameters] = JSON.parse(line);
  reply(await calls[call](...parameters).then(() => 'ok', (error) => JSON.stringify(String(error))));
}
process.exit(0);
