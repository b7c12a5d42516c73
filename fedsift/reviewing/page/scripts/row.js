// Draw one row, with the buttons that decide it. A button's answer is in its `value`.

import { byId, element, text } from "./dom.js";
import { fitNames, setName } from "./names.js";
import { UNDECIDED, review } from "./review.js";
import { VERDICTS, givenLabel, grouped, outcome, percent, suggestsGivenLabel } from "./words.js";

const NUMBER_KEYS = 9;
const MAX_SHORT_CELL_LENGTH = 40; // A longer cell is shown as a passage of text.
const CONTENT_PADDING = 12; // pixels

/**
 * Draw a row.
 * @param {object} row The server's `RowViews.view`, with any image as the element `picture`.
 * @param {number} index Its position in the sequence, from 0.
 * @param {number} total The sequence's length.
 */
export function drawRow(row, index, total) {
  byId("row-id").textContent = row.name;
  byId("row-origin").textContent = row.origin;
  byId("row-id").parentElement.title = `${row.name} ${row.origin}`;
  byId("position").textContent = `${grouped(index + 1)} of ${grouped(total)}`;
  drawContent(row);
  drawVerdict(row);
  drawLabels(row);
  drawClasses(row);
  fitNames();

  const labels = `Given: ${givenLabel(row)}. Suggested: ${review.classes[row.suggested]}.`;
  byId("announcement").textContent = `${row.name}. ${row.preview} ${labels}`;
}

/** Return the indices of all classes, the likeliest for this row first. */
export function likeliestFirst(row) {
  return [...row.chances.keys()].sort((a, b) => row.chances[b] - row.chances[a]);
}

/** The image comes first, then texts, and then the short cells in a grid. */
function drawContent(row) {
  const isPassage = (cell) => cell.is_text || cell.text.length > MAX_SHORT_CELL_LENGTH;
  const passages = row.cells.filter(isPassage);
  const shortCells = row.cells.filter((cell) => !isPassage(cell));

  const parts = [];
  if (row.picture) parts.push(element("div.picture", {}, row.picture));
  if (passages.length) parts.push(element("dl.passages", {}, ...passages.map(cellEntry)));
  if (shortCells.length) parts.push(element("dl.cells", {}, ...shortCells.map(cellEntry)));
  byId("content").replaceChildren(...parts);
  byId("reading").scrollTop = 0;
}

/** Keep the names fitted to their buttons, and say when part of the row lies below the view. */
export function watchRowSize() {
  addEventListener("resize", fitNames);

  const reading = byId("reading");
  const update = () => {
    const hiddenHeight = byId("content").offsetHeight - reading.clientHeight - reading.scrollTop;
    byId("more").hidden = hiddenHeight <= CONTENT_PADDING;
  };
  reading.addEventListener("scroll", update);
  const observer = new ResizeObserver(update);
  observer.observe(reading);
  observer.observe(byId("content"));
}

function cellEntry(cell) {
  const value = cell.text ? element("dd", { dir: "auto" }, cell.text) : text("dd.faint", "empty");
  const name = element("dt", { title: cell.column }, cell.column);
  return element(cell.is_text ? "div.prose" : "div", {}, name, value);
}

function drawVerdict(row) {
  const isDecided = row.answer !== UNDECIDED;
  const words = isDecided ? `Decided: ${outcome(row, row.answer)}` : verdictWords(row);
  byId("verdict-text").textContent = words;
  byId("verdict-text").title = words;
  byId("verdict").dataset.kind = isDecided ? "decided" : row.action;
  byId("clear-decision").hidden = !isDecided;
}

/** Say why a row that looks right is asked about. */
function verdictWords(row) {
  const verdict = VERDICTS[row.action];
  return row.action === "keep" ? `${verdict}: a spot check` : verdict;
}

function drawLabels(row) {
  const hasOneLabel = row.given.length === 1;
  setName(byId("given"), givenLabel(row));
  byId("keep").value = hasOneLabel ? row.given[0] : "";
  byId("keep").ariaDisabled = String(!hasOneLabel);
  byId("suspicion").textContent = hasOneLabel
    ? `${percent(row.suspicion)} chance wrong`
    : "choose one class";

  setName(byId("suggested"), review.classes[row.suggested]);
  byId("accept").value = row.suggested;
  const agrees = suggestsGivenLabel(row);
  byId("confidence").textContent = agrees
    ? "the same as given"
    : `${percent(row.chances[row.suggested])} chance right`;
  byId("labels").classList.toggle("disputed", !agrees);
}

/** Up to nine classes keep their keys from row to row. Of more, the likeliest get them. */
function drawClasses(row) {
  const isRanked = review.classes.length > NUMBER_KEYS;
  const shown = isRanked ? likeliestFirst(row).slice(0, NUMBER_KEYS) : [...review.classes.keys()];
  const container = byId("classes");
  container.classList.toggle("ranked", isRanked);
  // The buttons are made once, so that the one in use keeps the focus.
  if (!container.children.length) container.append(...shown.map((_, at) => classButton(at + 1)));

  shown.forEach((classIndex, position) => {
    const button = container.children[position];
    const chance = row.chances[classIndex];
    button.value = classIndex;
    button.style.setProperty("--chance", chance);
    setName(button.querySelector(".name"), review.classes[classIndex]);
    button.querySelector(".chance").textContent = percent(chance);
  });
}

function classButton(number) {
  const parts = [text("kbd", String(number)), text("span.name", ""), text("span.chance", "")];
  return element("button", { ariaKeyShortcuts: String(number) }, ...parts);
}
