// The header and its banners: what is saved, and how the round is going.

import { showTab } from "./actions.js";
import { call, project } from "./api.js";
import { app, update, watch } from "./app.js";
import { $, h, plural, refill, say } from "./dom.js";
import { forgetDrafts, poll } from "./navigation.js";
import { outbox } from "./outbox.js";

const ADVISED_MASKS = 10; // from here on, the button invites a round

const dismissed = new Set();
let refusal = null;
let lastFinished;

async function order(method) {
  try {
    await outbox.flush();
    await call("round", { method });
    refusal = null;
  } catch (error) {
    refusal = error.message;
  }
  poll();
}

/** The most pressing news that has not been dismissed. */
function news({ round, sam }) {
  const about = round && `Round ${round.number}`;
  const log = () => h("details", {}, h("summary", {}, `The end of ${round.path}`), h("pre", {}, round.log));
  const seeResults = () => h("button", { onclick: () => showTab("results") }, "See the results");
  return [
    refusal && { text: refusal, isBad: true },
    round?.state === "failed" && { text: `${about} failed. ${round.cause}`, isBad: true, log },
    round?.state === "cancelled" && { text: `${about} was cancelled. Your labels are kept.`, isPlain: true },
    round?.state === "finished" && {
      text: `${about} is trained, and drafts the next images.`,
      button: seeResults,
      isResult: true,
    },
    app.mode === "masks" &&
      sam.fault && {
        text: `SAM is off; the brush, the eraser and Fill work without it. ${sam.fault}`,
        isPlain: true,
      },
  ].find((one) => one && !dismissed.has(one.text));
}

function drawNews() {
  let latest = news(app.server);
  if (latest?.isResult && app.mode === "results") {
    dismissed.add(latest.text);
    latest = news(app.server);
  }
  Object.assign($("outcome"), {
    hidden: !latest,
    className: `banner ${latest?.isBad ? "bad" : latest?.isPlain ? "plain" : ""}`,
  });
  if (!latest) return;
  const dismiss = () => {
    if (latest.text === refusal) refusal = null;
    else dismissed.add(latest.text);
    update();
  };
  refill($("outcome"), latest.text, () => [
    h("div", {}, latest.text, latest.log?.()),
    latest.button?.(),
    h("button", { onclick: dismiss }, "Dismiss"),
  ]);
}

function drawRound({ round, counts, newMasks }) {
  const isRunning = ["running", "cancelling"].includes(round?.state);
  $("round").hidden = $("cancel").hidden = !isRunning;
  $("cancel").disabled = round?.state === "cancelling";
  Object.assign($("train"), {
    hidden: isRunning,
    disabled: !(counts.masks || counts.tags),
    className: newMasks >= ADVISED_MASKS ? "primary" : "",
    title:
      counts.masks || counts.tags
        ? "Train a new model on these labels, while you go on"
        : "Accept a mask or check a tag first",
  });
  const advice =
    newMasks < ADVISED_MASKS
      ? `Accept about ${plural(ADVISED_MASKS - Math.max(0, newMasks), "more mask")}, then train again.`
      : `${newMasks} new masks: a good time to train again.`;
  say(
    $("advice"),
    isRunning
      ? "Go on while it trains. New labels count in the next round."
      : `${advice} Scores come from the images for scoring.`,
  );
  if (isRunning) {
    $("round-line").textContent = $("round").title =
      `Round ${round.number} · ${round.state === "cancelling" ? "Stopping" : round.line}`;
    if (round.share === null) $("round-share").removeAttribute("value");
    else $("round-share").value = round.share;
  }
  if (round?.state === "finished" && round.number !== lastFinished) {
    lastFinished = round.number;
    forgetDrafts();
  }
}

watch(() => {
  const state = outbox.fault ? "stuck" : outbox.size ? "saving" : "saved";
  $("saving").dataset.state = state;
  $("saving").textContent = { stuck: "Not saved", saving: "Saving…", saved: "✓ Saved" }[state];
  $("saving").title = `Every change goes straight to ${project.labels}`;
  const kept =
    "Your last change is kept in this browser, and is saved as soon as a server on this port takes it.";
  say($("trouble"), outbox.fault ? `${outbox.fault} ${kept}` : app.fault);
  if (!app.server) return;
  const { masks, scoring, tags } = app.server.counts;
  $("counts").textContent = [
    `${plural(masks, "mask")} to train on`,
    `${scoring} for scoring`,
    tags && `tags of ${plural(tags, "image")} checked`,
  ]
    .filter(Boolean)
    .join(" · ");
  drawRound(app.server);
  drawNews();
});

outbox.onChange = (refused) => {
  if (refused) refusal = `A change was not saved. ${refused}`;
  if (refused && app.sheet) app.sheet.revision = null; // so that the next poll shows what is stored
  update();
  if (!outbox.size) poll();
};
$("train").addEventListener("click", () => order("POST"));
$("cancel").addEventListener("click", () => order("DELETE"));
