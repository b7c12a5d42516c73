// Put numbers, answers and verdicts into words.

import { DROPPED, UNDECIDED, UNSURE, review } from "./review.js";

/** What the audit did with a row, for each `action` of audit.csv. */
export const VERDICTS = {
  relabel: "Corrected by the audit",
  review: "Needs a look",
  fill: "Filled in by the audit",
  keep: "Not flagged",
};

/** Write a whole number as "1,234". */
export const grouped = (number) => number.toLocaleString("en");

/** Write a count with its noun, as "1 row" or "2 rows". */
export const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Write a chance from 0 to 1 as a percentage that never claims certainty. */
export function percent(chance) {
  if (chance < 0.005) return "<1%";
  if (chance >= 0.995) return ">99%";
  return `${Math.round(100 * chance)}%`;
}

/** Return a row's given label, with its candidates if it has several. */
export function givenLabel(row) {
  return row.given.map((index) => review.classes[index]).join(" or ") || "no label";
}

/** Say whether a row has a single label, and the audit suggests that same class. */
export const suggestsGivenLabel = (row) => row.given.length === 1 && row.given[0] === row.suggested;

/** Say what an answer does to a row, such as "kept as cat" or "dropped". */
export function outcome(row, answer) {
  if (answer === UNDECIDED) return "decision cleared";
  if (answer === UNSURE) return "marked unsure";
  if (answer === DROPPED) return "dropped";
  const name = review.classes[answer];
  if (row.given.length !== 1) return `labelled ${name}`;
  return row.given[0] === answer ? `kept as ${name}` : `changed to ${name}`;
}
