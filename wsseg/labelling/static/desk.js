// The words round the image: what it is, and what to do with it.

import { suggestion } from "./actions.js";
import { app, watch } from "./app.js";
import { $, say } from "./dom.js";
import { hasReadings, sam } from "./sam.js";

const LIKELY_RIGHT = 0.1; // doubt
const HINTS = {
  sam: "Click an object, or drag a box round it. Right-click removes.",
  brush: "Drag to paint, right-drag to erase. [ and ] set the size.",
  eraser: "Drag to erase. [ and ] set the size.",
  fill: "Click a region to give it the class. Right-click removes it.",
  pan: "Drag to pan, and turn the wheel to zoom.",
};

function about(sheet) {
  if (app.mode === "tags") {
    const change = suggestion();
    if (!change) return [sheet.tags === null ? "New image: the model proposes these tags." : ""];
    const claim = change.change === "add" ? `shows ${change.name}` : `does not show ${change.name}`;
    const chance = `the chance that it ${claim} is ${Math.round(100 * change.doubt)}%.`;
    if (change.doubt < LIKELY_RIGHT) return [`Probably right: ${chance}`];
    return [`Judging by the other images, ${chance}`, "warning"];
  }
  if (sheet.status === "done")
    return [sheet.kind === "scoring" ? "Done, and kept for scoring." : "Done.", "done"];
  if (sheet.kind === "scoring")
    return ["Drawn at random for scoring, so it has no draft: draw all of it.", "scoring"];
  return [sheet.drafted?.title ? `Draft by the model “${sheet.drafted.title}”` : ""];
}

function hint({ sheet, server, tool }) {
  if (!sheet) return "";
  if (app.mode === "tags") return "Switch tags with their numbers, or on the right.";
  if (sheet.kind === "scoring" && !sheet.tags.length && !sheet.started)
    return "This image has no tags. If it shows nothing, accept it as it is.";
  if (tool !== "sam" || !server) return HINTS[tool];
  if (!sam.object?.value) return HINTS.sam;
  return `Click to add to it, right-click to take away.${hasReadings(sam.object) ? " C: another reading." : ""} N: next object.`;
}

function busy({ mode, sheet, server, tool }) {
  if (!sheet) return null;
  if (!sheet.isReady) return "Drafting the mask…";
  if (mode !== "masks" || tool !== "sam" || !server) return null;
  if (!server.sam.ready) return "Loading SAM…";
  if (sam.isSharpening) return "Sharpening the outline…";
  return server.prepared === sheet.id || sam.object ? null : "Preparing SAM…";
}

watch(() => {
  const { sheet } = app;
  if (app.tool === "sam" && app.server?.sam.fault) app.tool = "brush";
  if (sheet || !app.image) {
    const [text, className = ""] = sheet ? about(sheet) : [""];
    $("name").textContent = $("name").title = sheet?.name ?? "";
    Object.assign($("about"), { textContent: text, title: text, className });
  }
  Object.assign($("hint"), {
    textContent: app.warning ?? hint(app),
    className: app.warning ? "warning" : "",
  });
  say($("busy"), busy(app));
  const change = suggestion();
  $("follow").hidden = !change;
  if (change)
    $("follow").firstChild.textContent = `${change.change === "add" ? "Add" : "Remove"} ${change.name}`;
  $("accept").firstChild.textContent = app.mode === "tags" ? "Tags are right" : "Accept";
});
