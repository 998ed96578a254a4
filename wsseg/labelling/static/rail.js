// The list of images on the left.

import { project, url } from "./api.js";
import { app, watch } from "./app.js";
import { $, h, lazyImage, plural, refill, say } from "./dom.js";
import { go, open } from "./navigation.js";

const TITLES = {
  masks: { next: "Next", scoring: "Scoring", untagged: "New", done: "Done" },
  tags: { doubtful: "Doubtful", untagged: "New", checked: "Checked" },
};
const EMPTY = {
  next: "No image is left to label.",
  scoring: "No val image is left to label.",
  untagged: "No new image is left.",
  done: "No mask yet. Those that you accept, begin or skip are listed here.",
  doubtful: "No tags are waiting.",
  checked: "No tags have been checked yet.",
  search: "No training image has such a name.",
};

const rows = new Map(); // by image, so that a thumbnail loads once

function standing({ kind, status, started, tags, doubt, checked }) {
  if (app.mode === "tags" && doubt && !checked)
    return [`${doubt.change} ${project.classes[doubt.value - 1]}?`, ""];
  if (app.mode === "masks") {
    if (status === "done") return [kind === "scoring" ? "✓ for scoring" : "✓ done", "done"];
    if (status === "skipped") return ["skipped", ""];
    if (started) return ["begun", "started"];
    if (kind === "scoring") return ["for scoring", "scoring"];
  }
  return [tags ? tags.join(", ") || "no tags" : "new", ""];
}

function row(item) {
  if (!rows.has(item.id)) {
    const name = h("div", { className: "ellipsis" }, item.name.split("/").at(-1));
    const picture = lazyImage(url(`images/${item.id}/thumbnail`));
    const onclick = () => item.id !== app.image && open(item.id);
    rows.set(
      item.id,
      h("li", {}, h("button", { title: item.name, onclick }, picture, h("div", {}, name, h("small")))),
    );
  }
  const element = rows.get(item.id);
  const [text, kind] = standing(item);
  element.querySelector("small").replaceChildren(h("div", { className: `ellipsis ${kind}` }, text));
  element.firstChild.setAttribute("aria-current", item.id === app.image);
  return element;
}

function note() {
  const [compared, all] = [app.server?.compared ?? 0, project.images.train];
  if (!["next", "doubtful"].includes(app.list) || compared >= all) return null;
  return compared
    ? `Ranked on ${compared.toLocaleString("en")} of ${plural(all, "image")}.`
    : "Ranking the images…";
}

watch(() => {
  if (app.mode === "results") return;
  const titles = Object.entries(TITLES[app.mode]).filter(
    ([list]) => list !== "untagged" || project.images.joined,
  );
  refill($("lists"), [app.mode, app.list], () =>
    titles.map(([list, title]) =>
      h("button", { "aria-pressed": list === app.list, onclick: () => go({ list }) }, title),
    ),
  );
  if (document.activeElement !== $("find-image")) $("find-image").value = app.search;

  const listed = (app.server?.list ?? []).map((item) => (item.id === app.sheet?.id ? app.sheet : item));
  const items = app.sheet && !listed.includes(app.sheet) ? [app.sheet, ...listed] : listed;
  refill($("images"), [app.image, items.map((item) => [item.id, standing(item)])], () => items.map(row));
  say($("rail-note"), note());
  const isComparing = app.list === "doubtful" && !app.server?.compared && project.images.train > 1;
  if (!app.image) say($("curtain"), app.server?.list && (isComparing ? note() : EMPTY[app.list]));
});

$("find-image").addEventListener("input", ({ target }) => {
  go({ list: target.value ? "search" : Object.keys(TITLES[app.mode])[0], search: target.value });
});
$("find-image").addEventListener(
  "keydown",
  ({ key, target }) => ["Enter", "Escape"].includes(key) && target.blur(),
);
