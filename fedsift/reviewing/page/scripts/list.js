// Draw a page of the list of rows.

import { byId, element, text } from "./dom.js";
import { UNDECIDED, review } from "./review.js";
import { VERDICTS, givenLabel, outcome, percent, suggestsGivenLabel } from "./words.js";

/**
 * Draw the list.
 * @param {object[]} rows The server's `RowViews.summary` of each row.
 * @param {(key: number) => void} open Is called with the key of a row that the reviewer picks.
 */
export function drawList(rows, open) {
  const items = rows.map((row) => {
    const button = element("button", { onclick: () => open(row.key) }, ...rowParts(row));
    return element("li", {}, button);
  });
  byId("listed").replaceChildren(...items);
  byId("listed").scrollTop = 0;
}

/** Return a small image of a row. */
export function thumbnail(row) {
  const alt = row.name;
  return element("img.thumbnail", { loading: "lazy", alt, src: `rows/${row.key}/image?side=192` });
}

function rowParts(row) {
  const name = element("span.who", {}, text("b", row.name), " ", text("span.faint", row.origin));
  const content = row.has_image ? thumbnail(row) : text("span.preview", row.preview);

  const labels = element("span.labels", {}, text("span.tag", givenLabel(row)));
  if (!suggestsGivenLabel(row)) {
    const arrow = element("span", { role: "img", ariaLabel: "suggested:" }, " → ");
    labels.append(arrow, text("span.tag.suggested", review.classes[row.suggested]));
  }

  return [name, content, labels, element("span.state.faint", {}, ...stateParts(row))];
}

function stateParts(row) {
  if (row.answer !== UNDECIDED) {
    return [text("span.decided", `Decided: ${outcome(row, row.answer)}`)];
  }
  const parts = [text("span", VERDICTS[row.action])];
  if (row.given.length === 1) parts.push(text("span", `${percent(row.suspicion)} chance wrong`));
  return parts;
}
