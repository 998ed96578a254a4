// All that a key or a button does. The list of keys is made from this table.

import { project } from "./api.js";
import { app, update } from "./app.js";
import { $ } from "./dom.js";
import { back, canGoBack, forward, go } from "./navigation.js";
import { outbox } from "./outbox.js";
import { sam } from "./sam.js";
import { canChange, holdSpace } from "./tools.js";
import { view } from "./view.js";

const FIRST_LIST = { masks: "next", tags: "doubtful" };

const inMasks = () => app.mode === "masks";
const inEditor = () => app.mode !== "results";
const canDraw = () => inMasks() && canChange();

/** The Results tab leaves the editor as it is. */
export function showTab(mode, list) {
  if (mode === "results" || (mode === app.editing && !list)) return update({ mode });
  go({ mode, editing: mode, list: list ?? FIRST_LIST[mode] });
}

function choose(tool) {
  sam.resume();
  update({ tool, warning: null });
}

function nudge(slider, steps) {
  slider.stepUp(steps);
  slider.dispatchEvent(new Event("input"));
}

function hideMask(hidesMask) {
  view.hidesMask = hidesMask;
  view.redraw();
}

/** In Masks, the class to draw. In Tags, the tag to switch. */
export function pickClass(value) {
  if (inMasks()) {
    sam.resume();
    return update({ value, tool: ["eraser", "pan"].includes(app.tool) ? drawingTool() : app.tool });
  }
  if (!canChange()) return;
  if (app.sheet.tagsFollowMask)
    return update({ warning: "These tags follow the image's mask. Change that instead." });
  const [name, tags] = [project.classes[value - 1], app.sheet.shownTags];
  app.sheet.setTags(tags.includes(name) ? tags.filter((other) => other !== name) : [...tags, name]);
}

const drawingTool = () => (app.tool === "eraser" || app.server?.sam.fault ? "brush" : "sam");

/** The change of one tag that the other images suggest, while it is still open. */
export function suggestion() {
  const { doubt, shownTags, tagsFollowMask } = app.sheet ?? {};
  if (app.mode !== "tags" || !doubt || tagsFollowMask) return null;
  const name = project.classes[doubt.value - 1];
  return shownTags.includes(name) === (doubt.change === "remove") ? { ...doubt, name } : null;
}

/** How the mask contradicts the tags, in words. Accepting it is then likely a slip, and takes a second press. */
function contradiction({ classes, tags, kind, status }) {
  if (!tags || status === "done") return null;
  const missing = tags.filter((name) => !classes.includes(name));
  const extra = classes.filter((name) => !tags.includes(name));
  if (!missing.length && !extra.length) return null;
  return [
    missing.length && `Tagged but not drawn: ${missing.join(", ")}.`,
    extra.length && `Drawn but not tagged: ${extra.join(", ")}.`,
    `Accept again if the mask is right${kind === "scoring" ? "" : ", and the tags will follow it"}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

async function accept() {
  const { sheet } = app;
  await sam.settled();
  if (sheet !== app.sheet) return;
  if (inMasks()) {
    const warning = contradiction(sheet);
    if (warning && warning !== app.warning) return update({ warning });
    sheet.accept();
  } else if (!sheet.tagsFollowMask) {
    sheet.setTags(sheet.shownTags);
  }
  forward(true);
}

function skip() {
  const isSkipped = inMasks() && app.sheet?.status !== "done";
  if (isSkipped && app.sheet) app.sheet.commit({ status: "skipped" });
  else if (isSkipped) outbox.add(app.image, { edit: { status: "skipped" } }); // it could not be shown
  forward(isSkipped);
}

function follow() {
  pickClass(suggestion().value);
  forward(true);
}

function clearClass() {
  const { sheet } = app;
  sam.resume();
  sheet.shown().forEach((value, pixel) => value === app.value && (sheet.edits[pixel] = 0));
  sheet.commit();
}

function restart() {
  sam.resume();
  app.sheet.restart();
}

const toolAction = (tool, key, text, when = inMasks) => ({
  keys: [key],
  text,
  when,
  run: () => choose(tool),
  isOn: () => app.tool === tool,
});
const tabAction = (mode, key, text) => ({
  keys: [key],
  text,
  run: () => showTab(mode),
  isOn: () => app.mode === mode,
});

/**
 * By heading and name: `keys`, `text` for the list, `when` it is possible, and what to `run`.
 * `repeats` lets a held key go on; `release` makes it last only while the key is held.
 */
export const GROUPS = {
  Tools: {
    sam: toolAction(
      "sam",
      "S",
      "SAM: click an object, or drag a box round it",
      () => inMasks() && !app.server?.sam.fault,
    ),
    brush: toolAction("brush", "B", "Brush; Shift+click draws a straight line"),
    eraser: toolAction("eraser", "E", "Eraser"),
    fill: toolAction("fill", "F", "Fill a region, or a closed outline"),
    pan: toolAction("pan", "H", "Pan"),
    remove: { keys: ["Right-click", "Alt+click"], text: "Remove, with any tool" },
    smaller: {
      keys: ["["],
      text: "Smaller brush",
      when: inMasks,
      repeats: true,
      run: () => nudge($("size"), -1),
    },
    larger: {
      keys: ["]"],
      text: "Larger brush",
      when: inMasks,
      repeats: true,
      run: () => nudge($("size"), 1),
    },
    cycle: { keys: ["C"], text: "SAM's other readings of one click", when: canDraw, run: sam.cycle },
    finish: {
      keys: ["N", "Escape"],
      text: "Start SAM's next object",
      when: inMasks,
      run: () => choose(app.tool),
    },
  },
  Classes: {
    number: { keys: ["1…9", "10…254"], text: "Choose the class, or switch the tag" },
    find: {
      keys: ["/"],
      text: "Find a class by name, in a long list",
      when: () => inEditor() && !$("find-class").hidden,
      run: () => $("find-class").focus(),
    },
    clear: {
      keys: ["Delete", "Backspace"],
      text: "Erase all of the chosen class",
      when: canDraw,
      run: clearClass,
    },
  },
  Images: {
    accept: {
      keys: ["Enter"],
      text: "Accept the mask or the tags, and go on",
      when: () => inEditor() && canChange(),
      run: accept,
    },
    skip: { keys: ["X"], text: "Skip", when: () => inEditor() && app.image && !outbox.fault, run: skip },
    follow: {
      keys: ["Y"],
      text: "Change the tag as suggested, and go on",
      when: () => canChange() && suggestion(),
      run: follow,
    },
    back: { keys: ["ArrowLeft"], text: "Back", when: () => inEditor() && canGoBack(), run: back },
    forward: {
      keys: ["ArrowRight"],
      text: "Next, leaving this one for later",
      when: inEditor,
      run: () => forward(),
    },
    undo: {
      keys: ["Ctrl+Z"],
      text: "Undo",
      when: () => inEditor() && canChange() && app.sheet.canUndo,
      repeats: true,
      run: () => sam.resume(app.sheet.undo()),
    },
    redo: {
      keys: ["Ctrl+Shift+Z", "Ctrl+Y"],
      text: "Redo",
      when: () => inEditor() && canChange() && app.sheet.canRedo,
      repeats: true,
      run: () => sam.resume(app.sheet.redo()),
    },
    restart: {
      keys: ["O"],
      text: "Start over: take back this image's label",
      when: () => canDraw() && (app.sheet.started || app.sheet.status !== "open"),
      run: restart,
    },
  },
  View: {
    zoomIn: {
      keys: ["+", "="],
      text: "Zoom in; or turn the wheel",
      when: inEditor,
      repeats: true,
      run: () => view.zoom(1.5),
    },
    zoomOut: { keys: ["-"], text: "Zoom out", when: inEditor, repeats: true, run: () => view.zoom(1 / 1.5) },
    fit: { keys: ["Z"], text: "Fit the image", when: inEditor, run: () => view.fit() },
    drag: {
      keys: [" "],
      text: "Hold and drag to pan; or the middle button",
      when: inEditor,
      run: () => holdSpace(true),
      release: () => holdSpace(false),
    },
    peek: {
      keys: ["V"],
      text: "Hold to hide the mask",
      when: inEditor,
      run: () => hideMask(true),
      release: () => hideMask(false),
    },
    fainter: {
      keys: [","],
      text: "Fainter mask",
      when: inEditor,
      repeats: true,
      run: () => nudge($("opacity"), -1),
    },
    stronger: {
      keys: ["."],
      text: "Stronger mask",
      when: inEditor,
      repeats: true,
      run: () => nudge($("opacity"), 1),
    },
  },
  Tabs: {
    masks: tabAction("masks", "M", "Masks"),
    tags: tabAction("tags", "T", "Tags"),
    results: tabAction("results", "R", "Results"),
    help: { keys: ["?"], text: "This list", run: () => $("help").showModal() },
  },
};

export const ACTIONS = Object.assign({}, ...Object.values(GROUPS));

export const isPossible = (action) => Boolean(action.when?.() ?? !action.when);
