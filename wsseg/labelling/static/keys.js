// Binds the keyboard and the buttons to the actions, and lists the keys.

import { ACTIONS, GROUPS, isPossible, pickClass } from "./actions.js";
import { project } from "./api.js";
import { app, watch } from "./app.js";
import { $, h } from "./dom.js";

const NEXT_DIGIT_MS = 500;
const LABELS = { " ": "Space", ArrowLeft: "←", ArrowRight: "→", Escape: "Esc" };

const byKey = new Map(Object.values(ACTIONS).flatMap((action) => action.keys.map((key) => [key, action])));
const keyCap = (key) => h("kbd", {}, LABELS[key] ?? key);

function nameOf(event) {
  const key = event.key.length === 1 ? event.key.toUpperCase() : event.key;
  const isCommand = (event.ctrlKey && !event.altKey) || event.metaKey; // AltGr comes as Ctrl with Alt
  return isCommand ? `Ctrl+${event.shiftKey ? "Shift+" : ""}${key}` : key;
}

let digits = "";
let timer;

function endNumber() {
  clearTimeout(timer);
  const value = Number(digits);
  digits = "";
  if (value >= 1 && value <= project.classes.length) pickClass(value);
}

/** Waits for another digit only if a class's number could go on. */
function typeDigit(digit) {
  clearTimeout(timer);
  digits += digit;
  if (10 * Number(digits) > project.classes.length) endNumber();
  else timer = setTimeout(endNumber, NEXT_DIGIT_MS);
}

addEventListener("keydown", (event) => {
  const name = nameOf(event);
  const takesKey = event.target.matches("button, summary")
    ? ["Enter", " "].includes(name)
    : event.target.matches("input, select");
  if (takesKey || $("help").open || (event.altKey && name.startsWith("Arrow"))) return;
  if (/^\d$/.test(name)) return app.mode !== "results" && !event.repeat && typeDigit(name);
  const action = byKey.get(name);
  if (!action?.run) return;
  endNumber();
  if (!isPossible(action)) return;
  event.preventDefault();
  // A held Enter must not accept images that nobody has seen.
  if (!event.repeat || action.repeats) action.run();
});
addEventListener("keyup", (event) => byKey.get(nameOf(event))?.release?.());
addEventListener("blur", () => Object.values(ACTIONS).forEach((action) => action.release?.()));
addEventListener("pointerdown", endNumber, { capture: true });

// A control that was used with the pointer must not keep the keys for itself.
addEventListener("click", (event) => {
  if (event.detail && document.activeElement.matches("button, [type=range]")) document.activeElement.blur();
});

const buttons = [...document.querySelectorAll("[data-action]")].map((button) => [
  button,
  ACTIONS[button.dataset.action],
]);
for (const [button, action] of buttons) {
  button.title = `${action.text} (${LABELS[action.keys[0]] ?? action.keys[0]})`;
  button.addEventListener("click", () => action.run());
  if (!button.matches(".plain")) button.append(keyCap(action.keys[0]));
}

watch(() => {
  for (const [button, action] of buttons) {
    button.disabled = !isPossible(action);
    if (action.isOn) button.setAttribute("aria-pressed", action.isOn());
  }
});

for (const [heading, actions] of Object.entries(GROUPS)) {
  const rows = Object.values(actions).map(({ keys, text }) =>
    h("p", {}, h("span", {}, ...keys.flatMap((key) => [keyCap(key), " "])), text),
  );
  $("keys").append(h("section", {}, h("h3", {}, heading), ...rows));
}
