// What the reviewer's keys and buttons do. A decision counts once the server has stored it.

import { $, count, drawFigures, drawList, drawRow, make } from "./draw.js";

const [WAITING, UNSURE, DROPPED] = [-1, -2, -3];
const PAGE_ROWS = 50;
const NUMBERED_CLASSES = 9;

const history = []; // the decisions that can be undone
let classes = null;
let row = null; // the one on the screen
let listing = false;
let start = 0; // among the rows that pass the filters
let busy = false;

async function request(path, body) {
  const options = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => {
    throw new Error("The review does not answer. It may have ended; saved decisions are safe.");
  });
  if (response.ok) return response;
  throw Object.assign(new Error(await response.text()), { status: response.status });
}

const ask = async (path, body) => (await request(path, body)).json();
const pathOf = ({ at, place }) => `rows/${at}/${place}`;
const filters = () => Object.fromEntries(new FormData($("filters")));

function say(text, className = "") {
  Object.assign($("message"), { textContent: text, className });
}

// One thing at a time, so that a key can never land on a row that has not been shown.
async function act(work) {
  if (busy) return;
  document.body.ariaBusy = busy = true;
  try {
    say("");
    await work();
  } catch (error) {
    say(error.message, "error");
  } finally {
    document.body.ariaBusy = busy = false;
    $("undo").disabled = !history.length;
  }
}

async function show(wanted) {
  const chosen = filters();
  const query = new URLSearchParams({ ...chosen, start, count: listing ? PAGE_ROWS : 1 });
  const state = await ask(`rows?${query}`);
  if (!classes) offer(state);
  wanted ??= listing ? null : state.rows[0];
  row = wanted ? await ask(pathOf(wanted)) : null;
  drawFigures(state);
  if (row) drawRow(row, classes);
  else drawList(state, start, (picked) => act(() => open(picked, state.rows.indexOf(picked))));
  $("row").hidden = !row;
  $("list").hidden = !listing || !state.rows.length;
  $("empty").hidden = Boolean(row || state.rows.length);
  $("as-list").ariaPressed = listing;
  $("as-row").ariaPressed = !listing;
  const narrowed = chosen.original || chosen.suggested || chosen.action;
  $("unsampled").hidden = !narrowed && chosen.order === "ask";
}

function open(picked, index) {
  listing = false;
  start = filters().show === "waiting" ? 0 : start + index;
  return show(picked);
}

function restart(asList = listing) {
  [listing, start] = [asList, 0];
  return show();
}

function turn(pages) {
  start += pages * PAGE_ROWS;
  return show();
}

function offer(state) {
  classes = state.classes;
  const options = (names) => names.map((name) => new Option(name, name));
  const fields = $("filters").elements;
  fields.site.append(...options(state.sites));
  fields.site.parentElement.hidden = state.sites.length < 2;
  for (const list of [fields.original, fields.suggested, $("class-names")]) {
    list.append(...options(classes));
  }
  classes.slice(0, NUMBERED_CLASSES).forEach((name, number) => {
    const button = make("button", {}, make("kbd", {}, number + 1), " ", name);
    button.dataset.key = number + 1;
    button.onclick = () => decide(number);
    $("classes").append(button);
  });
}

async function store(target, answer, was) {
  try {
    await ask(pathOf(target), { answer, was });
  } catch (error) {
    if (error.status === 409) await open(target, 0);
    error.message = `Not saved. ${error.message}`;
    throw error;
  }
}

function decide(answer) {
  return act(async () => {
    const decided = row;
    await store(decided, answer, decided.answer);
    history.push({ decided, answer, start });
    const word = classes[answer] ?? { [UNSURE]: "unsure", [DROPPED]: "dropped" }[answer];
    $("saved").textContent = `Saved: row ${decided.row} is ${word ?? "waiting"}.`;
    if (answer === WAITING) return show(decided);
    if (filters().show !== "waiting") start += 1;
    return show();
  });
}

async function undo() {
  const last = history.at(-1);
  await store(last.decided, last.decided.answer, last.answer).catch((error) => {
    if (error.status === 409) history.pop();
    throw error;
  });
  history.pop();
  $("saved").textContent = `Undone: row ${last.decided.row}.`;
  [listing, start] = [false, last.start];
  await show(last.decided);
}

async function learn() {
  say("Learning…");
  const { taught } = await ask("learn", {});
  await restart();
  say(
    taught ?
      `${count(taught)} decisions taught the audit. The waiting rows have new suggestions.`
    : "The queue is new, but it takes ten decisions on labelled rows to teach the audit.",
  );
}

async function download() {
  const response = await request("corrected");
  const name = response.headers.get("Content-Disposition").split('"')[1];
  make("a", { href: URL.createObjectURL(await response.blob()), download: name }).click();
}

function chooseTyped(event) {
  event.preventDefault();
  const typed = $("class").value.trim().toLowerCase();
  const having = (test) => classes.filter((name) => test(name.toLowerCase()));
  const exact = having((name) => name === typed);
  const found = exact.length ? exact : having((name) => name.includes(typed));
  if (found.length !== 1) return say("That is not the name of one class.", "error");
  $("other").reset();
  $("class").blur();
  decide(classes.indexOf(found[0]));
}

function press(event) {
  if (event.key === "Escape") return event.target.blur();
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select")) return;
  const key = event.key.toLowerCase();
  if (key === "c" && row) {
    event.preventDefault();
    return $("class").focus();
  }
  const buttons = [...document.querySelectorAll("[data-key]")];
  buttons.find((button) => button.dataset.key === key && button.offsetParent)?.click();
}

const clicks = {
  keep: () => decide(classes.indexOf(row.original)),
  accept: () => decide(classes.indexOf(row.suggested)),
  unsure: () => decide(UNSURE),
  drop: () => decide(DROPPED),
  clear: () => decide(WAITING),
  undo: () => act(undo),
  learn: () => act(learn),
  download: () => act(download),
  "as-row": () => act(() => restart(false)),
  "as-list": () => act(() => restart(true)),
  earlier: () => act(() => turn(-1)),
  later: () => act(() => turn(1)),
};
for (const [id, onclick] of Object.entries(clicks)) $(id).onclick = onclick;
$("other").onsubmit = chooseTyped;
$("filters").onchange = (event) => {
  event.target.blur(); // else the next key would change the filter again
  act(restart);
};
document.onkeydown = press;
act(show);
