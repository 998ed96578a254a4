// The pointer on the stage. A tool takes the press, and returns what to do with the rest of the gesture.

import { app, update, watch } from "./app.js";
import { $, setAttributes } from "./dom.js";
import { outbox } from "./outbox.js";
import { sam } from "./sam.js";
import { paint, regionAt, stroke } from "./spans.js";
import { view } from "./view.js";

const LEAST_DRAG = 5; // screen pixels: less is a click
const stage = $("stage");

let gesture = null;
let pointer = null;
let lastPainted = null;
let holdsSpace = false;

/** Nothing is drawn that could not be saved. */
export const canChange = () => Boolean(app.sheet?.isReady) && !outbox.fault && !gesture?.isDrawing;

export function holdSpace(isDown) {
  holdsSpace = isDown;
  drawCursor();
}

const tool = () => (holdsSpace || app.mode === "tags" ? "pan" : app.tool);

/** In screen pixels, so that zooming in makes the brush finer. */
const brushRadius = () => 2 ** ($("size").value / 2);

const isInside = ({ x, y }) => x >= 0 && y >= 0 && x < app.sheet.width && y < app.sheet.height;

function pan(start) {
  let last = start;
  return {
    move(at) {
      view.pan(at.x - last.x, at.y - last.y);
      last = at;
    },
  };
}

function brush(start, removes, event) {
  const { sheet } = app;
  if (!(event.shiftKey && lastPainted?.sheet === sheet)) lastPainted = view.toImage(start.x, start.y);
  const move = (at) => {
    const point = view.toImage(at.x, at.y);
    const spans = stroke(lastPainted, point, brushRadius() / view.scale, sheet.width, sheet.height);
    paint(sheet.edits, spans, removes ? 0 : app.value);
    lastPainted = { ...point, sheet };
    view.redraw();
  };
  sam.resume();
  sheet.isBeingPainted = true;
  move(start);
  return {
    isDrawing: true,
    move,
    end() {
      sheet.isBeingPainted = false;
      sheet.commit();
    },
  };
}

function fill(start, removes) {
  const { sheet } = app;
  const point = view.toImage(start.x, start.y);
  if (!isInside(point)) return null;
  sam.resume();
  const region = regionAt(
    sheet.shown(),
    sheet.width,
    Math.floor(point.y) * sheet.width + Math.floor(point.x),
  );
  paint(sheet.edits, region, removes ? 0 : app.value);
  sheet.commit();
  return null;
}

function prompt(start, removes, event) {
  const { sheet } = app;
  const corners = (at) => [
    Math.min(start.x, at.x),
    Math.min(start.y, at.y),
    Math.max(start.x, at.x),
    Math.max(start.y, at.y),
  ];
  return {
    move(at) {
      const [x, y, right, bottom] = corners(at);
      if (!removes) setAttributes($("band"), { x, y, width: right - x, height: bottom - y });
    },
    end(at) {
      setAttributes($("band"), { width: 0, height: 0 });
      if (sheet !== app.sheet) return;
      const [left, top, right, bottom] = corners(at);
      const [a, b] = [view.toImage(left, top), view.toImage(right, bottom)];
      if (removes || Math.max(right - left, bottom - top) < LEAST_DRAG) {
        const point = view.toImage(start.x, start.y);
        if (isInside(point)) sam.click(point, !(removes || event.shiftKey));
        return;
      }
      const box = [
        Math.max(0, a.x),
        Math.max(0, a.y),
        Math.min(sheet.width, b.x),
        Math.min(sheet.height, b.y),
      ];
      if (box[0] <= box[2] && box[1] <= box[3]) sam.box(box);
    },
  };
}

const TOOLS = { sam: prompt, brush, eraser: (start, removes, event) => brush(start, true, event), fill };

function onStage(event) {
  const { left, top } = stage.getBoundingClientRect();
  return { x: event.clientX - left, y: event.clientY - top };
}

function drawCursor() {
  stage.dataset.tool = tool();
  const isRound = pointer && app.sheet && ["brush", "eraser"].includes(tool());
  setAttributes($("cursor"), isRound ? { cx: pointer.x, cy: pointer.y, r: brushRadius() } : { r: 0 });
}

function endGesture(event) {
  const ended = gesture;
  gesture = null;
  ended?.end?.(onStage(event));
  if (ended) update();
}

stage.addEventListener("pointerdown", (event) => {
  if (gesture || !app.sheet) return;
  document.activeElement.blur();
  stage.setPointerCapture(event.pointerId);
  if (event.button === 1 || tool() === "pan") gesture = pan(onStage(event));
  else if (canChange()) gesture = TOOLS[tool()](onStage(event), event.button === 2 || event.altKey, event);
});
stage.addEventListener("pointermove", (event) => {
  pointer = onStage(event);
  gesture?.move(pointer);
  drawCursor();
});
stage.addEventListener("pointerup", endGesture);
stage.addEventListener("pointercancel", endGesture);
stage.addEventListener("pointerleave", () => {
  pointer = null;
  drawCursor();
});
stage.addEventListener("contextmenu", (event) => event.preventDefault());
stage.addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    const { x, y } = onStage(event);
    // A pinch on a trackpad comes as small steps with Ctrl.
    const steps = event.deltaY * (event.deltaMode ? 30 : event.ctrlKey ? 5 : 1);
    view.zoom(2 ** (-Math.max(-120, Math.min(120, steps)) / 300), x, y);
  },
  { passive: false },
);
$("size").addEventListener("input", drawCursor);
view.onMove = sam.onViewMoved;
watch(drawCursor);
