// Show a row's evidence below it: its telling words or values, and the most similar rows.
// It is loaded after the row, and never holds up a decision.

import { get } from "./api.js";
import { byId, element, table, text } from "./dom.js";
import { thumbnail } from "./list.js";
import { review } from "./review.js";
import { givenLabel } from "./words.js";

// The evidence is not asked for when the reviewer leaves a row within this time.
const DELAY_MS = 100;

let wantedRow = null;
let lastLoad = Promise.resolve();

/** Replace the evidence by that for a row, once it has arrived. */
export function showEvidence(row) {
  wantedRow = row;
  byId("evidence").replaceChildren();
  // One request at a time: slow ones must not take all of the browser's connections.
  setTimeout(() => (lastLoad = lastLoad.then(() => load(row))), DELAY_MS);
}

async function load(row) {
  if (row !== wantedRow) return;
  let parts;
  try {
    const evidence = await get(`rows/${row.key}/evidence`);
    parts = [...signParts(evidence), ...similarParts(evidence.similar)];
  } catch {
    parts = [text("p.faint", "Similar rows could not be loaded.")];
  }
  if (row === wantedRow) byId("evidence").replaceChildren(...parts);
}

function signParts({ pair, signs }) {
  if (!signs.length) return [];
  const header = ["This row has", ...pair.map((index) => review.classes[index])];
  const rows = signs.map((sign) => {
    const name = element("span", {}, text("span.faint", `${sign.column} `), sign.value);
    return [name, ...sign.shares.map(shareBar)];
  });
  return [text("h3", "How common this row’s features are in each class"), table(header, rows)];
}

function shareBar(share) {
  const bar = text("span.share", `${Math.round(100 * share)}%`);
  bar.style.setProperty("--chance", share);
  return bar;
}

function similarParts(rows) {
  if (!rows.length) return [];
  const items = rows.map((row) => {
    const content = row.has_image ? thumbnail(row) : text("span.preview", row.preview);
    const isClassDecided = row.answer >= 0;
    const label = isClassDecided ? `${review.classes[row.answer]} (decided)` : givenLabel(row);
    return element("li", {}, content, element("span.tag", { title: label }, label));
  });
  const list = element(rows[0].has_image ? "ul.gallery" : "ul.similar", {}, ...items);
  return [text("h3", "Similar rows at this site, and their labels"), list];
}
