// The header's figures, in the report's own words, and the state of the run's files.

import { get } from "./api.js";
import { byId } from "./dom.js";
import { counted, grouped } from "./words.js";

// The figures take all rows to compute, so they are asked for just after the next row is painted,
// while the reviewer is reading it.
const AFTER_SAVE_MS = 60;
// The server rewrites the run's files in the background. Until it has, the page asks again.
const WHILE_WRITING_MS = 3000;

let timer = 0;
let lastRefresh = Promise.resolve();
let isRefreshWaiting = false;

/** Refresh the figures after a delay, in place of any refresh that is planned. */
export function refreshFiguresSoon(delay = AFTER_SAVE_MS) {
  clearTimeout(timer);
  timer = setTimeout(refreshFigures, delay);
}

/** Refresh the figures. However slow they are, one request runs at a time and one more waits. */
export function refreshFigures() {
  if (isRefreshWaiting) return;
  isRefreshWaiting = true;
  lastRefresh = lastRefresh.then(() => {
    isRefreshWaiting = false;
    // A failure is ignored here. The footer reports it as soon as a row is saved or loaded.
    return get("figures").then(draw, () => {});
  });
}

function draw({ rows, decided, unlearned, noise, certainty, decisions, files }) {
  byId("progress").textContent = `${grouped(decided)} of ${grouped(rows)} decided`;
  byId("progress").title = decisions;
  byId("noise").textContent = noise;
  byId("noise").title = certainty;
  byId("certainty").textContent = certainty;

  byId("unlearned").textContent = grouped(unlearned);
  byId("unlearned").title = `${counted(unlearned, "decision")} not yet learned from`;
  byId("unlearned").hidden = !unlearned;

  const warning = `Your decisions are safe, but some files are out of date. ${files.cause}`;
  const trouble = files.state === "failed" ? warning : "";
  if (byId("file-trouble").textContent !== trouble) byId("file-trouble").textContent = trouble;
  if (files.state !== "current") refreshFiguresSoon(WHILE_WRITING_MS);
}
