// The controls that decide the row on the screen, Undo, and the recovery from a failed save.

import { reasonToIgnore } from "./attention.js";
import { Combobox } from "./combobox.js";
import { byId } from "./dom.js";
import { DROPPED, UNDECIDED, UNSURE, review } from "./review.js";
import { likeliestFirst } from "./row.js";
import { discardUnsaved, save, undoingChange, unsavedChange } from "./saving.js";
import { showRowAfresh, showSavedChange, shownRow } from "./stage.js";
import { showNotice } from "./status.js";
import { enqueue } from "./tasks.js";
import { outcome, percent } from "./words.js";

/** Why nothing else can be decided after a failed save. */
export const UNSAVED_FIRST = "save or discard the unsaved decision first";

let picker;
let rowAtFirstLetter = null; // the row that was on the screen when the picker's text was begun

export function connectDecisions() {
  byId("unsure").value = UNSURE;
  byId("drop").value = DROPPED;
  byId("clear-decision").value = UNDECIDED;
  byId("answer").addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (button) decideBy(button, event);
  });

  picker = new Combobox(byId("picker"), {
    options: classOptions,
    onPick(option, event, wasTyped) {
      byId("stage").focus();
      const isForAnotherRow = wasTyped && rowAtFirstLetter !== shownRow();
      if (isForAnotherRow) ignore(event, "the row changed while you were typing");
      else decide(option.value, event);
    },
  });
  byId("picker").addEventListener("beforeinput", (event) => {
    if (!event.target.value) rowAtFirstLetter = shownRow();
  });

  byId("undo").addEventListener("click", undo);
  byId("retry").addEventListener("click", () => recover(() => commit(unsavedChange())));
  byId("discard").addEventListener("click", () => recover(discardUnsaved));
}

/** Open the list of all classes, for the reviewer to type a name. */
export function openPicker() {
  if (shownRow()) picker.open();
}

/**
 * Give the row on the screen a button's answer.
 * @param {HTMLButtonElement|undefined} button
 * @param {Event} event The click on it, or the press of its key.
 */
export function decideBy(button, event) {
  if (!shownRow()) ignore(event, "no row is open");
  else if (!button?.checkVisibility()) ignore(event, "no class has that key");
  else if (button.value === "") ignore(event, "there is no single label to keep");
  else decide(Number(button.value), event);
}

/** Take back the last decision. If it could not be saved, it is only discarded. */
export function undo() {
  enqueue(async () => {
    if (unsavedChange()) discardUnsaved();
    else if (undoingChange()) await commit(undoingChange());
    else showNotice("There is nothing to undo.");
  });
}

/** Save a `Change` (see saving.js), and show what follows. It must run as a task. */
export async function commit(change) {
  if (await save(change)) await showSavedChange(change);
  else if (!change.isGroup) await showRowAfresh(change.rows[0]);
}

/** Tell the reviewer why a key or a click did nothing. */
export function ignore(event, reason) {
  const key = event.key?.length === 1 ? event.key.toUpperCase() : event.key;
  showNotice(`${key ?? "Click"} ignored: ${reason}.`);
}

function decide(answer, event) {
  const row = shownRow();
  const unsaved = unsavedChange();
  // Another row's decision would push the failed one out of sight.
  const isBlocked = unsaved && (unsaved.isGroup || unsaved.rows[0] !== row.key);
  const reason = isBlocked ? UNSAVED_FIRST : reasonToIgnore(event);
  if (reason) return ignore(event, reason);

  showNotice("");
  const words = `${row.name} ${outcome(row, answer)}`;
  enqueue(() => commit({ rows: [row.key], answers: [answer], was: [row.answer], words }));
}

/** Queue a task that deals with a failed save. It is skipped if an earlier task has done so. */
function recover(task) {
  byId("stage").focus();
  enqueue(() => unsavedChange() && task());
}

function classOptions() {
  const row = shownRow();
  return likeliestFirst(row).map((index) => ({
    value: index,
    name: review.classes[index],
    note: percent(row.chances[index]),
  }));
}
