// The SAM tool. Clicks improve the current object, until a box or a click elsewhere starts the next.

import { json } from "./api.js";
import { app, update, watch } from "./app.js";
import { $, setAttributes } from "./dom.js";
import { UNTOUCHED, difference, eachSpan, extent, paint, regionAt } from "./spans.js";
import { view } from "./view.js";

const NEARBY = 0.25; // of an object's long side: a click this close to it still belongs to it
const SETTLE_MS = 600;

/**
 * Its prompts (`value`, `clicks`, `box`, `view`, `choice`), SAM's `region`, and the spans that `revert` it.
 * An object of value 0 erases, but only `within` the region that was clicked on.
 */
let object = null;
let queue = Promise.resolve(); // so that quick clicks are answered in turn
let sharpening = null;
let isAsking = false;
let settling;
const areas = new Map(); // of each class's latest object

export const hasReadings = (prompts) => prompts?.clicks.length === 1 && !prompts.box;

export const sam = {
  get object() {
    return object?.sheet === app.sheet ? object : null;
  },

  get isSharpening() {
    return sharpening !== null && sharpening === this.object;
  },

  /** Resolves once the prompts so far are on the screen. */
  settled: () => queue,

  /** Ends the current object, or takes up one that undo brings back. */
  resume(other = null) {
    object = other;
    drawPrompts();
  },

  click(point, isOn) {
    const click = [point.x, point.y, Number(isOn)];
    enqueue((current, sheet) => {
      const pixel = Math.floor(point.y) * sheet.width + Math.floor(point.x);
      if (current?.value && (isOn ? isNear(current, point) : covers(current.region, pixel))) {
        return { ...current, clicks: [...current.clicks, click] };
      }
      if (isOn) return { value: app.value, clicks: [click] };
      const shown = sheet.shown();
      if (!shown[pixel]) return update({ warning: "Nothing is drawn there to remove." });
      return { value: 0, clicks: [[point.x, point.y, 1]], within: regionAt(shown, sheet.width, pixel) };
    });
  },

  box(box) {
    enqueue(() => ({ value: app.value, clicks: [], box }));
  },

  /** A lone click may mean a part or the whole. */
  cycle() {
    enqueue((current) => hasReadings(current) && { ...current, choice: current.choice + 1 });
  },

  /** Once a zoomed view rests, SAM encodes it, which gives finer outlines. */
  onViewMoved() {
    drawPrompts();
    clearTimeout(settling);
    settling = setTimeout(() => {
      if (app.mode !== "masks" || app.tool !== "sam" || !app.sheet || view.isFitted) return;
      askCloser(app.sheet, { view: view.visible() }).catch(() => {});
    }, SETTLE_MS);
  },
};

function enqueue(promptsFor) {
  const { sheet } = app;
  const seen = view.visible();
  queue = queue
    .then(async () => {
      const prompts = sheet === app.sheet && promptsFor(sam.object, sheet);
      if (!prompts) return;
      const next = {
        choice: 0,
        revert: [],
        view: seen,
        usualArea: areas.get(prompts.value),
        ...prompts,
        sheet,
      };
      const { version } = sheet;
      isAsking = true;
      drawPrompts(next);
      const answer = await ask(sheet, next);
      if (sheet !== app.sheet) return;
      apply(sheet.version === version ? next : { ...next, revert: [] }, answer);
      if (answer.closer) sharpen(object);
    })
    .catch((error) => update({ warning: error.message }))
    .finally(() => {
      isAsking = false;
      drawPrompts();
    });
}

function ask(sheet, { value, clicks, box, view, usualArea, choice }, closer = false) {
  const body = { value, clicks, box, view, usual_area: usualArea, choice, closer, draft: sheet.drafted?.run };
  return json(`images/${sheet.id}/outline`, { body });
}

let closerQueue = Promise.resolve();
let latestCloser;

/** Takes seconds on a CPU, so only one is under way, and one that a later one has overtaken is dropped. */
function askCloser(sheet, prompts) {
  latestCloser = prompts;
  const answer = closerQueue.then(() =>
    prompts === latestCloser && sheet === app.sheet ? ask(sheet, prompts, true) : null,
  );
  closerQueue = answer.catch(() => {});
  return answer;
}

/** Replaces a small object's first outline by a finer one, unless the user has gone on. */
async function sharpen(coarse) {
  const { sheet } = coarse;
  const { version } = sheet;
  sharpening = coarse;
  update();
  const answer = await askCloser(sheet, coarse).catch(() => null);
  if (sharpening === coarse) sharpening = null;
  update();
  if (answer && sam.object === coarse && sheet.version === version && !sheet.isBeingPainted)
    apply(coarse, answer);
}

function apply(next, { region, superseded }) {
  const { sheet } = next;
  const { edits } = sheet;
  const base = paint(edits, next.revert).slice();
  eachSpan(superseded, (start, end) => {
    for (let i = start; i < end; i++) if (edits[i] === UNTOUCHED) edits[i] = 0;
  });
  if (next.within) {
    const allowed = paint(new Uint8Array(edits.length), next.within);
    eachSpan(region, (start, end) => {
      for (let i = start; i < end; i++) if (allowed[i]) edits[i] = 0;
    });
  } else {
    paint(edits, region, next.value);
  }
  let area = 0;
  eachSpan(region, (start, end) => (area += end - start));
  if (next.value && area) areas.set(next.value, area);
  const before = sam.object;
  object = { ...next, region, revert: difference(edits, base) };
  sheet.commit({ memo: { undo: before, redo: object } });
  update();
}

function covers(spans, pixel) {
  let found = false;
  eachSpan(spans, (start, end) => (found ||= start <= pixel && pixel < end));
  return found;
}

function isNear({ region, sheet }, { x, y }) {
  const [x0, y0, x1, y1] = extent(region, sheet.width);
  const margin = NEARBY * Math.max(x1 - x0, y1 - y0);
  return x > x0 - margin && x < x1 + margin && y > y0 - margin && y < y1 + margin;
}

function shape(tag, attributes) {
  return setAttributes(document.createElementNS($("marks").namespaceURI, tag), attributes);
}

function drawPrompts(shown = sam.object) {
  const marks = (shown?.clicks ?? []).map(([x, y, isOn]) => {
    const at = view.toStage(x, y);
    return shape("circle", { cx: at.x, cy: at.y, r: 4, class: isOn && shown.value ? "" : "off" });
  });
  if (shown?.box) {
    const [x0, y0, x1, y1] = shown.box;
    marks.push(
      shape("rect", {
        ...view.toStage(x0, y0),
        width: (x1 - x0) * view.scale,
        height: (y1 - y0) * view.scale,
      }),
    );
  }
  $("prompts").replaceChildren(...marks);
}

watch(() => sam.object || isAsking || drawPrompts());
