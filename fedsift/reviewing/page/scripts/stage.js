// Choose what the middle of the page shows: one row, a page of the list, or why there is neither.
// The async functions here must run as tasks (see tasks.js).

import {
  NO_FILTERS,
  address,
  isFiltered,
  isList,
  readAddress,
  rowQuery,
  setAddress,
} from "./address.js";
import { get } from "./api.js";
import { byId, drawPager } from "./dom.js";
import { showEvidence } from "./evidence.js";
import { drawList } from "./list.js";
import { UNDECIDED } from "./review.js";
import { drawRow, watchRowSize } from "./row.js";
import { drawSelection } from "./selection.js";
import { Sequence } from "./sequence.js";
import { showLoadFailure, showNotice } from "./status.js";
import { enqueue } from "./tasks.js";

const LIST_ROWS = 50;

let sequence = new Sequence({ keys: [], decided: [] });
let index = 0; // of the row on the screen; one past the last when all are decided
let row = null;

/** Return the row that is on the screen, or null if the screen shows anything else. */
export const shownRow = () => row;

export function connectStage() {
  watchRowSize();
  readAddress(location.href);
  addEventListener("hashchange", (event) => followAddress(event.newURL));
  byId("previous").addEventListener("click", () => step(-1));
  byId("next").addEventListener("click", () => step(1));
  byId("as-row").addEventListener("click", () => changeAddress({ view: "" }));
  byId("as-list").addEventListener("click", () => changeAddress({ view: "list" }));
}

/** Show the address that the reviewer has gone to with Back or Forward, or has typed. */
function followAddress(url) {
  byId("stage").focus();
  enqueue(() => {
    readAddress(url);
    return reloadRows();
  });
}

/** Change some filters or the order, given by name, and start from the first row. */
export function changeFilters(changes) {
  changeAddress({ ...changes, row: "", start: "" });
}

/** Go to the next row (1) or the previous one (-1), without deciding. */
export function step(direction) {
  showNotice("");
  enqueue(async () => {
    if (isList()) return;
    const target = index + direction;
    if (target >= 0 && target < sequence.keys.length) await showRow(target);
    else showNotice(direction < 0 ? "There is no earlier row." : "There is no later row.");
  });
}

/** Apply the address's filters afresh, and show the row or the page of the list that it names. */
export async function reloadRows() {
  const include = isList() ? "" : address.row;
  const listing = await get("sequence", { ...rowQuery(), include });
  sequence = new Sequence(listing);
  drawSelection(listing.matching);

  if (!listing.keys.length) showEmpty();
  else if (isList()) await showList(Number(address.start));
  else if (include === "") await showRow(0);
  else await showRow(Math.max(listing.keys.indexOf(Number(include)), 0));
}

/** Show what follows from a `Change` (see saving.js) that has been saved. */
export async function showSavedChange(change) {
  if (change.isGroup || isList()) {
    setAddress({ row: "" });
    return reloadRows();
  }
  const [key] = change.rows;
  const [answer] = change.answers;
  sequence.noteAnswer(key, answer);

  const movesOn = row?.key === key && !change.isUndo && answer !== UNDECIDED;
  if (!movesOn) return showRowAfresh(key);
  // Where decided rows are shown too, the next row is simply the one that follows.
  if (address.show !== "") return showRow(Math.min(index + 1, sequence.keys.length - 1));

  const next = sequence.nextUndecided(index);
  if (next >= 0) return showRow(next);
  index = sequence.keys.length;
  showEmpty();
}

/** Show the row with this key as the server has it now, even if it does not pass the filters. */
export async function showRowAfresh(key) {
  sequence.forget(key);
  const position = sequence.keys.indexOf(key);
  if (position >= 0 && !isList()) return showRow(position);
  setAddress({ row: key, view: "" });
  return reloadRows();
}

function changeAddress(changes) {
  showNotice("");
  enqueue(() => {
    setAddress(changes);
    return reloadRows();
  });
}

async function showRow(position) {
  row = await sequence.row(position);
  index = position;
  setAddress({ row: row.key });
  showPanel("row");
  drawRow(row, index, sequence.keys.length);
  showEvidence(row);
  sequence.loadAhead(index);
}

async function showList(wantedStart) {
  const total = sequence.keys.length;
  const start = wantedStart < total ? wantedStart : 0;
  const keys = sequence.keys.slice(start, start + LIST_ROWS);
  const rows = await get("summaries", { keys: JSON.stringify(keys) });
  row = null;
  setAddress({ start: start || "" });
  showPanel("list");
  drawList(rows, (key) => changeAddress({ view: "", row: key, order: rowQuery().order }));
  drawPager(byId("list-pager"), { start, size: LIST_ROWS, total }, (first) => {
    enqueue(() => showList(first));
  });
}

function showEmpty() {
  row = null;
  setAddress({ row: "" });
  const { title, button, changes } = emptyScreen();
  byId("empty-title").textContent = title;
  byId("way-on").textContent = button;
  byId("way-on").onclick = () => changeFilters(changes);
  byId("announcement").textContent = title;
  showPanel("empty");
}

/** Return why there is no row to show, and a button with the settings that it changes. */
function emptyScreen() {
  const allRows = { show: "all", view: "list" };
  if (!isFiltered()) {
    return { title: "Every row is decided", button: "List all rows", changes: allRows };
  }
  const toQueue = { button: "Back to the queue", changes: { ...NO_FILTERS, order: "", view: "" } };
  if (sequence.keys.length) return { title: "All these rows are decided", ...toQueue };
  if (address.show === "all") return { title: "No row matches", ...toQueue };

  const title = `No ${address.show || "undecided"} row matches`;
  return { title, button: "Look among all rows", changes: allRows };
}

/** Show one of the three panels. If that hides the focused control, the stage takes the focus. */
function showPanel(shown) {
  for (const name of ["row", "list", "empty"]) {
    if (name !== shown && byId(name).contains(document.activeElement)) byId("stage").focus();
    byId(name).hidden = name !== shown;
  }
  showLoadFailure("");
}
