// Save decisions, and remember them for Undo. One that failed is held until it is saved or
// discarded. Both survive a reload.

import { postChange } from "./api.js";
import { byId } from "./dom.js";
import { refreshFiguresSoon } from "./figures.js";
import { recall, remember } from "./memory.js";
import { showSaveFailure, showSaveState } from "./status.js";

/**
 * @typedef {object} Change New answers for one row or for a group.
 * @property {number[]} rows The rows' keys.
 * @property {number[]} answers Their new answers.
 * @property {number[]} was The answers that the reviewer saw. The server refuses if they differ.
 * @property {string} words What the change does, such as "S0415 dropped".
 * @property {boolean} [isGroup] Whether it was made for a group, which may have only one row.
 * @property {boolean[]} [wasInGroup] Once it is saved: which of the old answers were a group's.
 * @property {boolean} [isUndo] Whether it takes back the last change.
 */

const CONFLICT = 409;

let savedChanges = []; // oldest first; null for one that the tab could not remember
let failure = null; // {change, reason, isConflict}

/** Return the change that could not be saved, if there is one. */
export const unsavedChange = () => failure?.change;

/** Return the change that takes back the last saved one, if there is one. */
export function undoingChange() {
  const last = savedChanges.at(-1);
  if (!last) return undefined;
  return { ...last, answers: last.was, was: last.answers, isUndo: true };
}

/** Send a `Change` to the server, show what came of it, and return whether it was saved. */
export async function save(change) {
  // While a failure is shown, it stays until the new attempt has succeeded.
  if (!failure) showSaveState("Saving…");
  let wasInGroup;
  try {
    wasInGroup = await postChange(change);
  } catch (error) {
    failure = { change, reason: error.message, isConflict: error.status === CONFLICT };
    // A change that somebody else has overruled can never be undone, and would block earlier ones.
    if (change.isUndo && failure.isConflict) savedChanges.pop();
    showFailure();
    rememberState();
    return false;
  }

  failure = null;
  if (change.isUndo) {
    savedChanges.pop();
  } else {
    savedChanges.push({ ...change, wasInGroup });
    remember(`change ${savedChanges.length - 1}`, savedChanges.at(-1));
  }
  showSaveState(`${change.isUndo ? "Undone" : "Saved"}: ${change.words}`);
  rememberState();
  refreshFiguresSoon();
  return true;
}

/** Give up the change that could not be saved. */
export function discardUnsaved() {
  if (!failure) return;
  showSaveState(`Discarded: ${describe(failure.change)}`);
  failure = null;
  rememberState();
}

/** Take up what this tab remembered before a reload. */
export function restoreSaves() {
  const length = recall("change count");
  savedChanges = Array.from({ length }, (_, index) => recall(`change ${index}`));
  failure = recall("failure");
  if (failure) showFailure();
  enableUndo();
}

const describe = (change) => (change.isUndo ? `undo of “${change.words}”` : change.words);

function showFailure() {
  showSaveFailure(`Not saved: ${describe(failure.change)}. ${failure.reason}`, !failure.isConflict);
}

function enableUndo() {
  byId("undo").disabled = !savedChanges.at(-1) && !failure;
}

function rememberState() {
  remember("change count", savedChanges.length);
  remember("failure", failure);
  enableUndo();
}
