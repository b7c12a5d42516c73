// Whatever saves a decision or changes the screen is a task. Tasks run one at a time, in order.
// So Z, pressed while a decision is still being saved, undoes that decision.

import { RequestError } from "./api.js";
import { screenIsChanging, screenIsReady } from "./attention.js";
import { byId } from "./dom.js";
import { showLoadFailure } from "./status.js";

let lastTask = Promise.resolve();
let waitingCount = 0;

/** Run an async function after those that are already waiting. */
export function enqueue(task) {
  waitingCount += 1;
  screenIsChanging();
  byId("stage").ariaBusy = "true";
  lastTask = lastTask.then(task).catch(report).finally(finishTask);
}

/** Note that a dialog or the filters no longer cover the row, which must be seen anew. */
export function noteRowUncovered() {
  enqueue(() => {});
}

function report(error) {
  if (error instanceof RequestError) showLoadFailure(error.message);
  else reportError(error);
}

function finishTask() {
  waitingCount -= 1;
  if (waitingCount === 0) {
    screenIsReady();
    byId("stage").ariaBusy = "false";
  }
}
