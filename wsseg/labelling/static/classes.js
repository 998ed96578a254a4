// The classes on the right: the one to draw, the image's tags, and each one's score.

import { pickClass } from "./actions.js";
import { colour, project } from "./api.js";
import { app, update, watch } from "./app.js";
import { $, h, refill } from "./dom.js";

const LONG_LIST = 10; // from here on, it can be searched, and the image's own classes come first
const search = $("find-class");
search.hidden = project.classes.length < LONG_LIST;

function mark(name) {
  const { sheet } = app;
  if (!sheet?.isReady) return null;
  const isTag = sheet.shownTags.includes(name);
  if (app.mode === "tags") {
    if (sheet.kind === "joined") return isTag ? [sheet.tags ? "✓ tag" : "proposed", "done"] : null;
    if (isTag !== sheet.givenTags.includes(name)) return [isTag ? "✓ added" : "removed", "warning"];
    return isTag ? ["✓ tag", "done"] : null;
  }
  if (sheet.classes.includes(name)) return isTag ? ["✓ drawn", "done"] : ["not tagged", "warning"];
  return isTag ? ["not drawn", "warning"] : null;
}

function listed() {
  const words = search.value.trim().toLowerCase();
  const rows = project.classes
    .map((name, index) => ({ name, value: index + 1, mark: mark(name), score: app.server?.scores[index] }))
    .filter(({ name }) => name.toLowerCase().includes(words));
  for (const row of rows)
    row.isCurrent =
      app.mode === "masks" ? row.value === app.value : Boolean(app.sheet?.shownTags.includes(row.name));
  const isOwn = (row) => row.mark || app.sheet?.tags?.includes(row.name);
  const rank = (row) =>
    words ? row.name.toLowerCase() !== words : project.classes.length >= LONG_LIST && !isOwn(row);
  return rows.sort((a, b) => rank(a) - rank(b));
}

function row({ name, value, mark, score, isCurrent }) {
  if (app.mode === "tags" && app.sheet?.isReady) mark ??= ["no", ""];
  return h(
    "li",
    {},
    h(
      "button",
      { title: name, "aria-current": isCurrent, onclick: () => pickClass(value) },
      h("kbd", {}, String(value)),
      h(
        "div",
        {},
        h(
          "div",
          { className: "title" },
          h("span", { className: "swatch", style: { background: colour(value) } }),
          h("bdi", { className: "ellipsis" }, name),
          mark && h("span", { className: `mark ${mark[1]}` }, mark[0]),
        ),
        app.mode === "masks" && h("small", {}, score ?? "\u00a0"),
      ),
    ),
  );
}

let lastSheet;
let lastPlace;

watch(() => {
  const { sheet } = app;
  if (app.mode === "results" || (app.image && !sheet && lastSheet)) return; // Nothing jumps between two images.
  if (sheet && sheet !== lastSheet) {
    lastSheet = sheet;
    $("classes").scrollTop = 0;
    // The class to draw is most likely one of the image's tags.
    if (sheet.tags?.length && !sheet.tags.includes(project.classes[app.value - 1])) {
      app.value = project.classes.indexOf(sheet.tags[0]) + 1;
    }
  }
  $("classes-title").textContent = app.mode === "masks" ? "Class to draw" : "Tags of this image";
  const rows = listed();
  refill($("classes"), [app.mode, rows], () => rows.map(row));
  // In a long list, a class moves to the top once it is drawn.
  const place = `${app.value} ${app.mode === "masks" && rows.findIndex((row) => row.isCurrent)}`;
  if (place !== lastPlace)
    $("classes").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
  lastPlace = place;
});

search.addEventListener("input", () => update());
search.addEventListener("keydown", ({ key }) => {
  if (!["Enter", "Escape"].includes(key)) return;
  const [first] = listed();
  const isChosen = key === "Enter" && first && search.value;
  search.value = "";
  search.blur();
  if (isChosen) pickClass(first.value);
  update();
});
