// What the parts of the page share. A part changes it through `update`, and draws itself in a `watch`.

const address = new URLSearchParams(location.hash.slice(1));

export const app = {
  /** "masks", "tags" or "results". */
  mode: address.get("mode") ?? "masks",
  /** The first two of those: the one that the editor is in, or was last. */
  editing: address.get("editing") ?? "masks",
  list: address.get("list") ?? "next",
  search: address.get("search") ?? "",
  /** The id of the image that is shown or on its way, and its Sheet once it is there. */
  image: address.get("image"),
  sheet: null,
  tool: "sam",
  /** The class that the tools draw, counted from 1. */
  value: 1,
  /** The server's latest answer to the poll, and why there was none. */
  server: null,
  fault: null,
  /** A warning in the place of the hint, until the next step. */
  warning: null,
};

const watchers = [];

export const watch = (draw) => watchers.push(draw);

export function update(changes = {}) {
  Object.assign(app, changes);
  for (const draw of watchers) draw();
  const { mode, editing, list, search, image } = app;
  const hash = `#${new URLSearchParams(Object.entries({ mode, editing, list, search, image }).filter(([, set]) => set))}`;
  if (hash !== location.hash) history.replaceState(null, "", hash); // so that a reload comes back here
}
