// The dialog that decides all filtered rows at once. It saves exactly the rows that it described.

import { rowQuery } from "./address.js";
import { get } from "./api.js";
import { reasonToIgnore, screenIsReady } from "./attention.js";
import { Combobox } from "./combobox.js";
import { UNSAVED_FIRST, commit, ignore } from "./decisions.js";
import { byId, table, text } from "./dom.js";
import { review } from "./review.js";
import { unsavedChange } from "./saving.js";
import { filterOptions, filterWords } from "./selection.js";
import { enqueue } from "./tasks.js";
import { counted, grouped } from "./words.js";

let classPicker;
let chosenClass = "";
let plan = null; // the server's `group_plan` that is on the screen
let latestRequest = null; // The answer to any earlier one is ignored.

export function connectGroup() {
  classPicker = new Combobox(byId("group-class"), {
    options: () => filterOptions("suggested"),
    onPick: (option) => chooseClass(option.value),
    onClear: () => chooseClass(""),
    picksOnTab: true,
  });
  byId("decide-group").addEventListener("click", (event) => {
    if (unsavedChange()) ignore(event, UNSAVED_FIRST);
    else enqueue(openDialog);
  });
  for (const radio of radios()) radio.addEventListener("change", preview);
  byId("group-confirm").addEventListener("click", confirmPlan);
}

const radios = () => [...document.getElementsByName("group")];

async function openDialog() {
  const { matching } = await get("sequence", rowQuery());
  for (const radio of radios()) radio.checked = false;
  chosenClass = "";
  classPicker.show("");
  byId("group-filters").textContent = filterWords(matching);
  preview();
  byId("group-dialog").showModal();
}

function chooseClass(value) {
  chosenClass = value;
  classPicker.show(review.classes[value] ?? "");
  radios().find((radio) => radio.value === "class").checked = true;
  preview();
}

/** Ask the server what the chosen decision would do, and show that. */
async function preview() {
  plan = null;
  latestRequest = null;
  byId("group-confirm").disabled = true;
  byId("group-confirm").textContent = "Decide";
  byId("group-effect").replaceChildren();

  const choice = radios().find((radio) => radio.checked)?.value ?? "";
  const decision = choice === "class" ? chosenClass : choice;
  if (decision === "") return;

  const request = get("group", { ...rowQuery(), decision });
  latestRequest = request;
  try {
    const newPlan = await request;
    if (request === latestRequest) showPlan(newPlan);
  } catch (error) {
    if (request !== latestRequest) return;
    byId("group-effect").replaceChildren(text("p.warning", error.message));
  }
}

function showPlan(newPlan) {
  plan = newPlan;
  const parts = [text("p.lead", `This will decide ${planWords(plan)}.`)];
  if (plan.skipped) {
    parts.push(
      text("p", `Left out, with no single label to keep: ${counted(plan.skipped, "row")}.`),
    );
  }
  if (plan.replaced) {
    parts.push(text("p.warning", `This replaces ${counted(plan.replaced, "earlier decision")}.`));
  }
  if (plan.rows.length) {
    const lines = plan.pairs.map(({ given, result, count }) => [given, result, grouped(count)]);
    if (plan.unlisted) lines.push(["others", "", grouped(plan.unlisted)]);
    parts.push(text("p.faint", "One Undo takes all back. The audit learns nothing from a group."));
    if (lines.length) parts.push(table(["Given label", "Becomes", "Rows"], lines));
  }
  byId("group-effect").replaceChildren(...parts);
  byId("group-confirm").textContent = `Decide ${counted(plan.rows.length, "row")}`;
  byId("group-confirm").disabled = !plan.rows.length;
  screenIsReady();
}

/** Sum up a plan, such as "12 rows: 9 changed, 3 kept". */
function planWords({ rows, outcomes }) {
  const occurring = Object.entries(outcomes).filter(([, count]) => count > 0);
  const parts = occurring.map(([name, count]) => `${grouped(count)} ${name}`);
  return `${counted(rows.length, "row")}: ${parts.join(", ") || "nothing to decide"}`;
}

function confirmPlan(event) {
  const reason = reasonToIgnore(event);
  if (reason) return ignore(event, reason);
  const { rows, answers, was } = plan;
  const change = { rows, answers, was, words: planWords(plan), isGroup: true };
  byId("group-dialog").close();
  enqueue(() => commit(change));
}
