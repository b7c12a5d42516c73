// Requests to the review's server, whose routes are in fedsift/reviewing/endpoints.py.

const NO_ANSWER =
  "The review does not answer. If it was started again, use the new link that it printed.";
const SAVE_TIMEOUT_MS = 30_000;

/** A failed request. Its message is for the reviewer, and `status` is 0 if nothing answered. */
export class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Return the whole body of `fetch(url, options)`, or throw a `RequestError`. */
async function request(url, options, readBody = (response) => response.json()) {
  let refusal;
  try {
    const response = await fetch(url, options);
    if (response.ok) return await readBody(response);
    refusal = new RequestError(await response.text(), response.status);
  } catch {
    throw new RequestError(NO_ANSWER, 0);
  }
  throw refusal;
}

/** Return a path with those of the parameters in `query` that are not empty. */
function withQuery(path, query) {
  const filled = Object.entries(query).filter(([, value]) => value !== "");
  return filled.length ? `${path}?${new URLSearchParams(filled)}` : path;
}

/** Return the JSON at a path. `query` holds the parameters by name. */
export const get = (path, query = {}) => request(withQuery(path, query));

/** Return the file at a path, as a `Blob`. */
export const getFile = (path, query) => request(withQuery(path, query), {}, (file) => file.blob());

/** Have the audit learn from the decisions, and return the server's `Learned`. */
export const postLearn = () => request("learn", { method: "POST" });

/**
 * Store a `Change` (see saving.js). It is on disk when this returns.
 * @returns {boolean[]} Whether each row's earlier answer had been given to a group.
 */
export function postChange({ rows, answers, was, isGroup, isUndo, wasInGroup }) {
  const inGroup = isUndo ? wasInGroup : isGroup;
  return request("decisions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ rows, answers, was, in_group: inGroup }),
    signal: AbortSignal.timeout(SAVE_TIMEOUT_MS),
  });
}
