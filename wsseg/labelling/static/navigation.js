// Going from image to image, and keeping up with the server.

import { call, json, project } from "./api.js";
import { app, update } from "./app.js";
import { $, say } from "./dom.js";
import { outbox } from "./outbox.js";
import { Sheet } from "./sheet.js";
import { view } from "./view.js";

const POLL_MS = 1000;
const REDUCED_SIDE = 1600;
const KEPT = 4;
const QUEUES = ["next", "scoring", "untagged", "doubtful"]; // lists that an image leaves once it is dealt with

const pictures = new Map();
const drafts = new Map();
const visited = [];
let polls = 0;

function remembered(cache, id, fetchIt) {
  const found = cache.get(id) ?? fetchIt();
  cache.delete(id);
  cache.set(id, found);
  if (cache.size > KEPT) cache.delete(cache.keys().next().value);
  found.catch(() => cache.delete(id));
  return found;
}

/** Decoded, and also at a size that is quick to draw. */
const pictureOf = (id) =>
  remembered(pictures, id, async () => {
    const whole = await createImageBitmap(await (await call(`images/${id}/picture`)).blob());
    const ratio = REDUCED_SIDE / Math.max(whole.width, whole.height);
    if (ratio >= 1) return { whole, reduced: whole };
    const [resizeWidth, resizeHeight] = [whole.width, whole.height].map((side) => Math.ceil(side * ratio));
    return {
      whole,
      reduced: await createImageBitmap(whole, { resizeWidth, resizeHeight, resizeQuality: "medium" }),
    };
  });

const draftOf = (id) => remembered(drafts, id, () => json(`images/${id}/draft`, { query: modeQuery() }));

const modeQuery = () => (app.editing === "tags" ? { tags: 1 } : {});

/** After a round, the next images get its drafts. */
export const forgetDrafts = () => drafts.clear();

/** The image after the current one. The list may be a moment old, and still hold some that are dealt with. */
function following() {
  const ids = (app.server?.list ?? []).map((item) => item.id);
  const place = ids.indexOf(app.image);
  const isQueue = QUEUES.includes(app.list);
  const others = [...ids.slice(place + 1), ...(isQueue ? ids.slice(0, Math.max(0, place)) : [])];
  return others.find((id) => !(isQueue && dealtWith.has(id))) ?? null;
}

const dealtWith = new Set();

export async function open(id, { isGoingBack = false } = {}) {
  if (app.image && app.image !== id && !isGoingBack) visited.push(app.image);
  dealtWith.delete(id);
  update({ image: id, sheet: null, warning: null });
  const isCurrent = () => app.image === id && (app.sheet === null || app.sheet === sheet);
  const slow = setTimeout(() => isCurrent() && id && say($("curtain"), "Reading the image…"), 250);
  let sheet;
  if (!id) return view.show(null, null);
  try {
    if (outbox.holds(id)) await outbox.flush();
    const drafted = draftOf(id).catch((error) => ({ spans: [], fault: error.message }));
    const [stored, picture] = await Promise.all([json(`images/${id}`), pictureOf(id)]);
    if (!isCurrent()) return;
    sheet = new Sheet(stored, onStep);
    clearTimeout(slow);
    say($("curtain"), null);
    view.show(sheet, picture);
    update({ sheet });
    sheet.setDraft(await drafted);
    if (!isCurrent()) return;
    view.redraw();
    update({ warning: sheet.drafted.fault ? `The model gave no draft. ${sheet.drafted.fault}` : null });
    setTimeout(poll, 0);
  } catch (error) {
    if (isCurrent()) say($("curtain"), error.message);
    if (isCurrent() && error.status === 404) update({ image: null });
  } finally {
    clearTimeout(slow);
  }
}

function onStep() {
  view.redraw();
  update({ warning: null });
}

/** `isDealtWith`: the image is leaving its queue. */
export function forward(isDealtWith = false) {
  if (isDealtWith) dealtWith.add(app.image);
  const next = following();
  if (next || (isDealtWith && QUEUES.includes(app.list))) open(next);
}

export const canGoBack = () => visited.length > 0;

export function back() {
  if (canGoBack()) open(visited.pop(), { isGoingBack: true });
}

/** Shows another tab or list, from its first image. */
export function go(changes) {
  if (changes.mode) visited.length = 0;
  dealtWith.clear();
  forgetDrafts();
  view.show(null, null);
  update({
    search: "",
    ...changes,
    image: null,
    sheet: null,
    server: app.server && { ...app.server, list: null },
  });
  poll();
}

export async function poll() {
  const number = ++polls;
  const { list, search, image, sheet } = app;
  try {
    const server = await json("state", { query: { list, search, image, ...modeQuery() } });
    if (number !== polls) return;
    const isShown = image === app.image;
    update({ server: { ...server, prepared: isShown && server.prepared ? image : null }, fault: null });
    const next = following();
    if (!app.image && next) await open(next);
    else if (next && app.sheet?.drafted) await Promise.allSettled([pictureOf(next), draftOf(next)]);
    if (sheet && sheet.revision !== server.revision) await catchUp(sheet);
  } catch (error) {
    update({ fault: error.message });
  }
}

/** Takes in what another tab has saved, unless this one is changing the image. */
async function catchUp(sheet) {
  const { version } = sheet;
  const isIdle = () =>
    sheet === app.sheet && sheet.version === version && !outbox.size && !sheet.isBeingPainted;
  if (!isIdle()) return;
  const stored = await json(`images/${sheet.id}`);
  if (!isIdle()) return;
  sheet.load(stored);
  view.redraw();
  update();
}

export async function start() {
  await outbox.flush();
  document.title = `${project.labels} – wsseg-label`;
  open(app.image);
  for (;;) {
    await Promise.race([poll(), new Promise((resolve) => setTimeout(resolve, 5 * POLL_MS))]);
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}
