// Fit the names of classes into their buttons. A name that is too long loses its middle, because
// long names often differ only at the end, as in "…, left eye" and "…, right eye".

import { breakable, element, text } from "./dom.js";

const targets = new Set();

/** Give an element of limited height a name, for `fitNames` to draw. Its tooltip has all of it. */
export function setName(target, name) {
  targets.add(target);
  target.title = name;
}

/** Draw as much of each name as its element has room for. */
export function fitNames() {
  for (const target of targets) target.replaceChildren(...breakable(target.title));
  for (const target of [...targets].filter(overflows)) shorten(target);
}

// Tall letters may stick out by a pixel or two, which hides no line.
const overflows = (target) => target.scrollHeight > target.clientHeight + 4;

/** Find by bisection how many characters can stay at each end. */
function shorten(target) {
  const characters = [...target.title];
  let fitting = 1;
  let tooMany = Math.ceil(characters.length / 2);
  while (tooMany - fitting > 1) {
    const count = Math.floor((fitting + tooMany) / 2);
    drawEnds(target, characters, count);
    if (overflows(target)) tooMany = count;
    else fitting = count;
  }
  drawEnds(target, characters, fitting);
}

/** Show `count` characters at each end. A screen reader still gets those between. */
function drawEnds(target, characters, count) {
  const start = characters.slice(0, count).join("");
  const middle = characters.slice(count, -count).join("");
  const end = characters.slice(-count).join("");
  const gap = element("span.gap", {}, text("span.unseen", middle));
  target.replaceChildren(...breakable(start), gap, ...breakable(end));
}
