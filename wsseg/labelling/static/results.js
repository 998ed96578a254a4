// The Results tab: each class's score over the rounds, and masks before and after.

import { showTab } from "./actions.js";
import { colour, json, project, url } from "./api.js";
import { app, watch } from "./app.js";
import { $, h, lazyImage, plural, refill } from "./dom.js";

const REFRESH_MS = 900;

let results = null;
let asked = 0;

function basis({ images, waiting, leftOut }) {
  if (!project.images.scoring)
    return "Not measured: this run holds no image out. Give the data a val split, and train again.";
  const { skipped } = app.server.counts;
  return [
    images
      ? `IoU with its 90% interval, on the same ${plural(images, "val image")} for every model. None of them is trained on.`
      : "Not measured yet. Scores come from val images that are drawn at random and never trained on.",
    waiting && `${plural(waiting, "prediction")} to go…`,
    leftOut && `Left out, as a model has trained on them or they cannot be read: ${leftOut}.`,
    skipped && `You skipped ${skipped}; if those were the hard ones, the scores are too high.`,
  ]
    .filter(Boolean)
    .join(" ");
}

function scoreCell(score, value) {
  if (score?.iou == null || !score.images) return h("td", { className: "unmeasured" }, score ? "–" : "…");
  const background = colour(value);
  const interval = h("i", {
    style: { background, left: `${score.low}%`, width: `${score.high - score.low}%` },
  });
  const scale = h(
    "span",
    { className: "scale" },
    interval,
    h("i", { style: { background, left: `${score.iou}%` } }),
  );
  return h("td", { title: score.text }, h("b", {}, score.iou.toFixed(0)), scale);
}

/** It is called better or worse only if its whole interval says so. */
function gainCell(gain) {
  if (!gain?.interval) return h("td");
  const [low, high] = gain.interval;
  const signed = (points) => `${points < -0.5 ? "−" : "+"}${Math.abs(points).toFixed(0)}`;
  const [verdict, className] =
    low > 0 ? ["better", "done"] : high < 0 ? ["worse", "warning"] : ["not clear", "unmeasured"];
  return h("td", { className }, `${verdict}: ${signed(gain.difference)} (${signed(low)} to ${signed(high)})`);
}

function scoreTable({ runs, gains }) {
  const latest = runs.findLast((run) => run.scores.length);
  const isMeasured = (index) => Boolean(latest?.scores[index].images);
  const headings = runs.map(({ title, masks }) =>
    h(
      "th",
      {},
      title,
      h("small", {}, masks === null ? "trained outside this page" : `with ${plural(masks, "mask")}`),
    ),
  );
  const rows = [...project.classes.keys()]
    .sort((a, b) => isMeasured(b) - isMeasured(a))
    .map((index) =>
      h(
        "tr",
        {},
        h(
          "th",
          { className: "ellipsis" },
          h("span", { className: "swatch", style: { background: colour(index + 1) } }),
          project.classes[index],
        ),
        ...runs.map((run) => scoreCell(run.scores[index], index + 1)),
        h("td", { className: isMeasured(index) ? "" : "unmeasured" }, latest?.scores[index].text),
        gainCell(gains[index]),
      ),
    );
  return [
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        h("th", {}, "Class"),
        ...headings,
        h("th", {}, "The latest model"),
        h("th", {}, gains.length > 0 && "Against the one before"),
      ),
    ),
    h("tbody", {}, ...rows),
  ];
}

function drawPairs() {
  const chosen = [...new Set([$("before").value, $("after").value])].map((key) =>
    results.runs.find((run) => run.key === key),
  );
  const figure = (caption, source) =>
    h("figure", {}, lazyImage(source), h("figcaption", { className: "ellipsis" }, caption));
  refill($("pairs"), [chosen.map((run) => run.key), results.compared], () =>
    results.compared.map(({ id, name, revision }) =>
      h(
        "article",
        {},
        h("bdi", { className: "ellipsis" }, name),
        h(
          "div",
          {},
          ...chosen.map((run) => figure(run.title, url(`images/${id}/runs/${run.key}`))),
          revision !== null && figure("True mask", url(`images/${id}/truth`, { revision })),
        ),
      ),
    ),
  );
}

function draw() {
  const { runs } = results;
  $("basis").textContent = basis(results);
  refill($("scores"), [runs, results.gains], () => scoreTable(results));
  $("label-more").hidden = !results.unscored;
  $("comparison").hidden = runs.length < 2 || !results.compared.length;
  for (const [select, preset] of [
    [$("before"), runs.at(-2)],
    [$("after"), runs.at(-1)],
  ]) {
    refill(
      select,
      runs.map((run) => run.key),
      () => runs.map((run) => h("option", { value: run.key, selected: run === preset }, run.title)),
    );
  }
  if (!$("comparison").hidden) drawPairs();
  refill($("ship"), results.ship, () => [results.ship]);
}

watch(async () => {
  if (app.mode !== "results" || !app.server || Date.now() - asked < REFRESH_MS) return;
  asked = Date.now();
  results = await json("results").catch(() => results); // The poll reports a fault.
  if (results) draw();
});

for (const select of [$("before"), $("after")]) {
  select.addEventListener("change", () => {
    select.blur();
    drawPairs();
  });
}
$("label-more").addEventListener("click", () => showTab("masks", "scoring"));
