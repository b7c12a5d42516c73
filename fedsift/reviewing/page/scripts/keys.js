// The keyboard's commands, and where the focus rests. Typing is never taken for a command.

import { endTyping, isTyping, noteTyping } from "./attention.js";
import { decideBy, ignore, openPicker, undo } from "./decisions.js";
import { byId } from "./dom.js";
import { step } from "./stage.js";
import { noteRowUncovered } from "./tasks.js";

const COMMANDS = new Map([
  ["k", (event) => decideBy(byId("keep"), event)],
  ["a", (event) => decideBy(byId("accept"), event)],
  ["u", (event) => decideBy(byId("unsure"), event)],
  ["d", (event) => decideBy(byId("drop"), event)],
  ["c", openPicker],
  ["z", undo],
  ["/", () => byId("search").focus()],
  ["?", () => byId("help-dialog").showModal()],
]);
for (let number = 1; number <= 9; number++) {
  COMMANDS.set(String(number), (event) => decideBy(byId("classes").children[number - 1], event));
}

const DIRECTIONS = { ArrowLeft: -1, ArrowRight: 1 };
const SCROLLS = { ArrowUp: -60, ArrowDown: 60 }; // pixels

export function connectKeys() {
  document.addEventListener("keydown", onKey);
  document.addEventListener("click", releaseClickedButton, { capture: true });
  for (const dialog of document.querySelectorAll("dialog")) {
    dialog.addEventListener("close", () => {
      byId("stage").focus();
      noteRowUncovered();
    });
  }
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const isInField = event.target.matches("input, select");
  const isInDialog = Boolean(document.querySelector("dialog[open]"));

  if (event.key === "Enter") {
    if (event.repeat) event.preventDefault(); // A held Enter would click a button over and over.
    endTyping();
  } else if (event.key === "Escape") {
    endTyping();
    if (!isInDialog && !event.defaultPrevented) byId("stage").focus();
  } else if (isInField || isInDialog) {
    if (event.key.length === 1 || event.key === "Backspace" || event.isComposing) noteTyping(event);
  } else if (event.key in DIRECTIONS && !event.shiftKey) {
    if (!event.repeat) step(DIRECTIONS[event.key]);
  } else if (event.key in SCROLLS) {
    event.preventDefault();
    byId(byId("list").hidden ? "reading" : "listed").scrollBy(0, SCROLLS[event.key]);
  } else if (event.key.length === 1) {
    onCharacter(event);
  }
}

/** Handle a character that was typed outside all fields and dialogs. */
function onCharacter(event) {
  const command = COMMANDS.get(event.key.toLowerCase());
  if (event.key === " " && !isTyping(event)) return; // It scrolls, or presses a focused button.
  const isAwayFromRow = event.target.closest("header") || !byId("filters").hidden;

  if (isTyping(event) || !command) {
    event.preventDefault();
    noteTyping(event);
    if (command) ignore(event, "you seem to be typing");
  } else if (event.repeat) {
    ignore(event, "the key was held down");
  } else if (isAwayFromRow && /\w/.test(event.key)) {
    // The reviewer may have tabbed past the field that they meant to type in.
    noteTyping(event);
    ignore(event, "press Esc to return to the row");
  } else {
    event.preventDefault();
    command(event);
  }
}

/**
 * Take the focus off a clicked button, so that Space and Enter cannot repeat it. A dialog and the
 * panel of filters place the focus themselves.
 */
function releaseClickedButton(event) {
  const isByPointer = event.detail > 0;
  const button = event.target.closest("button");
  if (isByPointer && button && !button.closest("dialog, #toggle-filters")) byId("stage").focus();
}
