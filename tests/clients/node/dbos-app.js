// A DBOS application. Run as a program, it is killed between the two steps of a workflow.
import { randomUUID } from 'node:crypto';
import { EventEmitter } from 'node:events';
import process from 'node:process';
import { DBOS } from '@dbos-inc/dbos-sdk';

const isProgram = process.argv[1] === import.meta.filename;
const workflow = (name, body) => DBOS.registerWorkflow(body, { name });
const freshToken = () => DBOS.runStep(async () => randomUUID(), { name: 'freshToken' });
const processId = () => DBOS.runStep(async () => process.pid, { name: 'processId' });

export const ticks = new EventEmitter();

export async function launch() {
  DBOS.setConfig({ name: 'client-test', systemDatabaseUrl: process.env.DATABASE_URL, applicationVersion: '1' });
  await DBOS.launch();
}

export const twoTokens = workflow('twoTokens', async () => [await freshToken(), await freshToken()]);
export const double = workflow('double', async (n) => 2 * n);
export const quadruple = workflow('quadruple', async (n) => double(await double(n)));
export const tick = workflow('tick', async (_when, context) => void ticks.emit('tick', context));

export const conversation = workflow('conversation', async () => {
  await DBOS.setEvent('question', 'name?');
  return DBOS.recv('answer', 60);
});

export const countTo = workflow('countTo', async (last) => {
  for (let n = 1; n <= last; n++) {
    await DBOS.writeStream('numbers', n);
  }
  await DBOS.closeStream('numbers');
});

const interrupted = workflow('interrupted', async () => {
  const first = await processId();
  if (isProgram) {
    process.kill(first, 'SIGKILL');
  }
  return [first, await processId()];
});

if (isProgram) {
  await launch();
  await DBOS.withNextWorkflowID('interrupted', interrupted);
}
