// The review page starts here. It asks for the classes and sites, and then connects its parts.
//
// To follow a decision, read keys.js, attention.js, decisions.js and saving.js, in that order.
// stage.js chooses which rows are on the screen, and row.js, evidence.js and list.js draw them.
// group.js, learn.js and download.js are a dialog each. filters.js changes the settings that
// address.js holds, and selection.js shows them. tasks.js runs all of this in order.

import { get } from "./api.js";
import { connectDecisions } from "./decisions.js";
import { byId } from "./dom.js";
import { connectDownload } from "./download.js";
import { refreshFigures } from "./figures.js";
import { connectFilters } from "./filters.js";
import { connectGroup } from "./group.js";
import { connectKeys } from "./keys.js";
import { connectLearn } from "./learn.js";
import { review } from "./review.js";
import { restoreSaves } from "./saving.js";
import { connectStage, reloadRows } from "./stage.js";
import { enqueue } from "./tasks.js";

enqueue(async () => {
  Object.assign(review, await get("review"));
  connectStage();
  connectFilters();
  connectDecisions();
  connectGroup();
  connectLearn();
  connectDownload();
  connectKeys();
  byId("help").addEventListener("click", () => byId("help-dialog").showModal());
  addEventListener("focus", refreshFigures); // Another tab may have decided rows meanwhile.

  restoreSaves();
  await reloadRows();
  if (document.activeElement === document.body) byId("stage").focus();
  refreshFigures();
});
