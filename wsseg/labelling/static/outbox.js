// Changes on their way to the server, in order. Until it has them they are also in the browser's storage,
// where the next page on this port finds them after a reload, or after the server was killed.

import { json, project } from "./api.js";

const PREFIX = `wsseg ${project.id} `;
const RETRY_MS = 1000;
const REFUSALS = [400, 404, 413]; // trying again would not help

const leftOver = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
const waiting = leftOver.sort().map((key) => JSON.parse(localStorage.getItem(key)));
let sending = null;
let count = 0;

export const outbox = {
  /** Why the first change cannot be saved, while that lasts. */
  fault: null,
  /** Called whenever that or `size` changes, with the reason if a change was refused. */
  onChange: () => {},

  get size() {
    return waiting.length;
  },

  holds: (image) => waiting.some((change) => change.image === image),

  /** `onSaved` gets the image's new revision. */
  add(image, body, onSaved) {
    const id = `${Date.now()} ${String(count++).padStart(9, "0")} ${Math.random()}`;
    waiting.push({ image, body: { ...body, id }, onSaved });
    try {
      localStorage.setItem(PREFIX + id, JSON.stringify(waiting.at(-1)));
    } catch {
      // The storage is full. Leaving the page still asks first.
    }
    this.flush();
  },

  /** Resolves once all is saved. */
  flush() {
    if (waiting.length) sending ??= sendAll();
    return sending;
  },
};

async function sendAll() {
  outbox.onChange();
  while (waiting.length) {
    const { image, body, onSaved } = waiting[0];
    const error = await json(`images/${image}/changes`, { body }).then(
      ({ revision }) => void onSaved?.(revision),
      (error) => error,
    );
    outbox.fault = error && !REFUSALS.includes(error.status) ? error.message : null;
    if (!outbox.fault) {
      waiting.shift();
      localStorage.removeItem(PREFIX + body.id);
    }
    outbox.onChange(outbox.fault ? null : error?.message);
    if (outbox.fault) await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
  sending = null;
}

addEventListener("beforeunload", (event) => {
  if (waiting.some(({ body }) => !localStorage.getItem(PREFIX + body.id)) || outbox.fault)
    event.preventDefault();
});
