// DBOS for TypeScript, unmodified and sharded by the preset, with the router as its system database.
import assert from 'node:assert/strict';
import { spawnSync } from 'node:child_process';
import { once } from 'node:events';
import process from 'node:process';
import { after, before, test } from 'node:test';
import { DBOS } from '@dbos-inc/dbos-sdk';
import { conversation, countTo, double, launch, quadruple, tick, ticks, twoTokens } from './dbos-app.js';

let killed;

// A first process creates the schema and dies in a workflow. Then this one launches.
before(async () => {
  killed = spawnSync(process.execPath, [`${import.meta.dirname}/dbos-app.js`], { timeout: 120_000 });
  assert.equal(killed.signal, 'SIGKILL', `${killed.stdout}${killed.stderr}`);
  await launch();
});
after(() => DBOS.shutdown());

test('a killed workflow is recovered without repeating its step', async () => {
  assert.deepEqual(await DBOS.getResult('interrupted'), [killed.pid, process.pid]);
});

test('a workflow runs its steps once', async () => {
  const tokens = await DBOS.withNextWorkflowID('once', twoTokens);
  assert.deepEqual(await DBOS.withNextWorkflowID('once', twoTokens), tokens);
  const steps = await DBOS.listWorkflowSteps('once');
  assert.deepEqual(steps.map((step) => step.output), tokens);
});

test('child workflows', async () => {
  assert.equal(await quadruple(3), 12);
});

test('a queue with limits', async () => {
  await DBOS.registerQueue('limited', { globalConcurrency: 2, rateLimit: { limitPerPeriod: 100, periodSec: 1 } });
  const handles = await Promise.all([0, 1, 2, 3].map((n) => DBOS.startWorkflow(double, { queueName: 'limited' })(n)));
  assert.deepEqual(await Promise.all(handles.map((handle) => handle.getResult())), [0, 2, 4, 6]);
});

test('events and messages', async () => {
  const handle = await DBOS.startWorkflow(conversation)();
  assert.equal(await DBOS.getEvent(handle.workflowID, 'question'), 'name?');
  await DBOS.send(handle.workflowID, 'Ada', 'answer');
  assert.equal(await handle.getResult(), 'Ada');
});

test('streams', async () => {
  const handle = await DBOS.startWorkflow(countTo)(3);
  const numbers = [];
  for await (const n of DBOS.readStream(handle.workflowID, 'numbers')) {
    numbers.push(n);
  }
  assert.deepEqual(numbers, [1, 2, 3]);
});

test('schedules', async () => {
  const ticked = once(ticks, 'tick');
  await DBOS.createSchedule({ scheduleName: 'often', workflowFn: tick, schedule: '* * * * * *', context: 'hello' });
  assert.deepEqual(await ticked, ['hello']);
  await DBOS.deleteSchedule('often');
  assert.deepEqual(await DBOS.listSchedules(), []);
});

test('cancel and resume', async () => {
  await DBOS.registerQueue('stalled', { rateLimit: { limitPerPeriod: 0, periodSec: 3600 } });
  const handle = await DBOS.startWorkflow(double, { queueName: 'stalled' })(21);
  const queued = await DBOS.listQueuedWorkflows({ queueName: 'stalled' });
  assert.deepEqual(queued.map((workflow) => workflow.workflowID), [handle.workflowID]);
  await DBOS.cancelWorkflow(handle.workflowID);
  assert.equal((await handle.getStatus()).status, 'CANCELLED');
  await DBOS.registerQueue('moving');
  const resumed = await DBOS.resumeWorkflow(handle.workflowID, { queueName: 'moving' });
  assert.equal(await resumed.getResult(), 42);
});

test('a fork keeps earlier steps and runs later ones again', async () => {
  const [first, second] = await DBOS.withNextWorkflowID('original', twoTokens);
  const forked = await (await DBOS.forkWorkflow('original', 1)).getResult();
  assert.equal(forked[0], first);
  assert.notEqual(forked[1], second);
});

test('listing in pages', async () => {
  for (let n = 0; n < 5; n++) {
    await DBOS.withNextWorkflowID(`listed-${n}`, () => double(n));
  }
  const page = await DBOS.listWorkflows({ workflow_id_prefix: 'listed-', sortDesc: true, offset: 1, limit: 3 });
  assert.deepEqual(page.map((workflow) => workflow.output), [6, 4, 2]);
});
