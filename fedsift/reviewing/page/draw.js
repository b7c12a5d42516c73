// Puts the server's values on the page. Users' text only ever becomes text nodes.

export const $ = (id) => document.getElementById(id);
export const count = (number) => number.toLocaleString("en");

const LONG_CELL = 30;
const FEW_CELLS = 6;

// A probability is never shown as a certainty.
const chance = (p) => (p > 0.99 ? "over 99%" : p < 0.01 ? "under 1%" : `${Math.round(100 * p)}%`);
const share = (part) => `${(100 * part).toFixed(part && part < 0.1 ? 1 : 0)}%`;
const label = (name) => name || "no label";

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function write(texts) {
  for (const [id, text] of Object.entries(texts)) $(id).textContent = text;
}

function table(header, rows) {
  const line = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
  const head = header ? [line("th", header)] : [];
  return make("table", {}, ...head, ...rows.map((cells) => line("td", cells)));
}

function picture(at, place) {
  return make("img", { src: `rows/${at}/${place}/image`, alt: "The image cannot be read" });
}

function glimpse(at, row) {
  return row.image ? picture(at, row.place) : row.preview;
}

export function drawFigures({ total, decided, changed, unlearned, noise, coming, finds }) {
  write({
    progress: `${count(decided)} of ${count(total)} decided, ${count(changed)} changed`,
    unlearned: unlearned ? `${count(unlearned)} new` : "",
    "noise-name": noise.name,
    noise: noise.words,
    finds:
      !coming ? "Nothing: every row is decided"
      : finds === null ? "Unknown until some rows are reviewed"
      : `About ${Math.round(finds)} wrong in the queue's next ${coming}`,
  });
  Object.assign($("done"), { max: total, value: decided });
  $("scale").hidden = noise.estimate === null;
  $("interval").className = noise.high === null ? "open" : "";
  $("interval").style.left = `${100 * noise.low}%`;
  $("interval").style.right = `${100 * (1 - (noise.high ?? 1))}%`;
  $("estimate").style.left = `${100 * noise.estimate}%`;
}

export function drawRow(row, classes) {
  const single = classes.includes(row.original);
  write({
    where: [row.site, row.file, `row ${row.row}`].filter(Boolean).join(" · "),
    given: label(row.original),
    suspicion: single ? `${chance(row.suspicion)} likely to be wrong` : "",
    suggested: row.suggested,
    confidence: `${chance(row.confidence)} likely to be right`,
    decision: row.decision,
  });
  $("suggested").className = row.suggested === row.original ? "" : "differs";
  $("row").className = row.image || row.cells.length > FEW_CELLS ? "tall" : "";
  $("decided").hidden = !row.decision;
  $("keep").disabled = !single;
  $("picture").replaceChildren(row.image ? picture(row.at, row.place) : "");
  $("cells").replaceChildren(
    ...row.cells.flatMap(([name, text]) => {
      const className = text.length > LONG_CELL ? "long" : "";
      return [make("dt", { className }, name), make("dd", { className, dir: "auto" }, text)];
    }),
  );
  const similar = row.similar.map((other) => [
    make("b", {}, label(other.label), other.decided ? " (decided)" : ""),
    glimpse(row.at, other),
  ]);
  $("similar").replaceChildren(table(null, similar));
  const signs = row.signs.map((sign) => [sign.column, sign.value, ...sign.shares.map(share)]);
  $("signs").hidden = !signs.length;
  $("signs").replaceChildren(
    make("h2", {}, "What this row has, and how many rows of each class share it"),
    table(["", "", ...row.pair], signs),
  );
}

export function drawList({ rows, matching }, start, open) {
  const header = ["Site", "Row", "Content", "Given", "Suggested", "Wrong", "Verdict", "Decision"];
  const cells = rows.map((row) => [
    ...[row.site, row.row, glimpse(row.at, row), label(row.original), row.suggested],
    ...[share(row.suspicion), row.action, row.decision],
  ]);
  const listed = table(header, cells);
  rows.forEach((row, index) => {
    const onkeydown = (event) => event.key === "Enter" && open(row);
    Object.assign(listed.rows[index + 1], { tabIndex: 0, onclick: () => open(row), onkeydown });
  });
  $("listed").replaceChildren(listed);
  write({ range: `${count(start + 1)} to ${count(start + rows.length)} of ${count(matching)}` });
  $("earlier").disabled = !start;
  $("later").disabled = start + rows.length >= matching;
}
