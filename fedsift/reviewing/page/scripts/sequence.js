// The rows that passed the filters when they were last applied, in order.
//
// A row stays in the sequence once it is decided, so Previous retraces the reviewer's path. The
// server is asked only for single rows, and for those ahead of time.

import { get } from "./api.js";
import { element, text } from "./dom.js";
import { UNDECIDED } from "./review.js";

const ROWS_AHEAD = 2;
const MAX_CACHED_ROWS = 20;

export class Sequence {
  #requests = new Map(); // from a row's key to the promise of that row
  #decided; // the keys of the rows that have a decision

  /** Takes the server's `sequence`: the `keys` in order, and those that are `decided`. */
  constructor({ keys, decided }) {
    this.keys = keys;
    this.#decided = new Set(decided);
  }

  /** Return the row at an index. Any image is ready to be painted, as the element `picture`. */
  row(index) {
    const key = this.keys[index];
    if (!this.#requests.has(key)) {
      const request = loadRow(key);
      request.catch(() => this.#requests.delete(key));
      this.#requests.set(key, request);
    }
    if (this.#requests.size > MAX_CACHED_ROWS) {
      const [oldest] = this.#requests.keys();
      if (oldest !== key) this.#requests.delete(oldest);
    }
    return this.#requests.get(key);
  }

  /** Start to load the rows that follow an index. */
  loadAhead(index) {
    const last = Math.min(index + ROWS_AHEAD, this.keys.length - 1);
    for (let ahead = index + 1; ahead <= last; ahead++) this.row(ahead);
  }

  /** Have the row with this key loaded afresh when it is next needed. */
  forget(key) {
    this.#requests.delete(key);
  }

  /** Note that the row with this key has a new answer. */
  noteAnswer(key, answer) {
    this.forget(key);
    if (answer === UNDECIDED) this.#decided.delete(key);
    else this.#decided.add(key);
  }

  /** Return the index of the next undecided row, going round to skipped ones, or else -1. */
  nextUndecided(index) {
    for (let step = 1; step <= this.keys.length; step++) {
      const candidate = (index + step) % this.keys.length;
      if (!this.#decided.has(this.keys[candidate])) return candidate;
    }
    return -1;
  }
}

async function loadRow(key) {
  const row = await get(`rows/${key}`);
  if (row.has_image) {
    row.picture = element("img", { src: `rows/${key}/image`, alt: `The image of ${row.name}` });
    try {
      await row.picture.decode();
    } catch {
      row.picture = text("p.warning", "This row’s image could not be loaded.");
    }
  }
  return row;
}
