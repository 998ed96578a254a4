// One image's mask and tags, with their history. Every step goes to the outbox as it is made.

import { project } from "./api.js";
import { outbox } from "./outbox.js";
import { UNTOUCHED, difference, paint, valuesIn } from "./spans.js";

const histories = new Map(); // by image, so that undo still works after going back

/** The user's `edits` lie over the model's `draft`. They stay apart until the user accepts the mask. */
export class Sheet {
  /** Counts the steps, so that an answer that was asked for before one can be told apart. */
  version = 0;
  #saved;
  #history;
  #classes = null;

  constructor(stored, onChange) {
    this.onChange = onChange;
    this.draft = new Uint8Array(stored.width * stored.height);
    this.drafted = null;
    if (!histories.has(stored.id)) histories.set(stored.id, { done: [], undone: [] });
    this.#history = histories.get(stored.id);
    this.load(stored);
  }

  /** Takes the server's state, which may hold another tab's changes. */
  load({ spans, ...facts }) {
    Object.assign(this, facts);
    this.edits = paint(new Uint8Array(this.draft.length).fill(UNTOUCHED), spans);
    this.#saved = this.edits.slice();
    this.#classes = null;
  }

  setDraft(drafted) {
    this.drafted = drafted;
    paint(this.draft, drafted.spans);
    this.#classes = null;
  }

  get isReady() {
    return this.drafted !== null || this.status === "done";
  }

  get canUndo() {
    return this.#history.done.length > 0;
  }

  get canRedo() {
    return this.#history.undone.length > 0;
  }

  /** The mask that is on the screen. */
  shown() {
    return paint(this.draft.slice(), this.#touched());
  }

  /** The names of the classes in it. */
  get classes() {
    if (!this.#classes) {
      const found = valuesIn(this.edits, this.draft);
      this.#classes = project.classes.filter((name, index) => found[index + 1]);
    }
    return this.#classes;
  }

  /** A finished mask says what its image shows, and the model proposes the tags of an image that has none. */
  get shownTags() {
    return this.tagsFollowMask || this.tags === null ? this.classes : this.tags;
  }

  get tagsFollowMask() {
    return this.status === "done" && this.kind !== "scoring";
  }

  /** Makes a step of what has changed in `edits`. `memo` comes back from undoing or redoing it. */
  commit({ status = this.status === "done" ? "done" : "open", memo } = {}) {
    const spans = difference(this.#saved, this.edits);
    if (!spans.length && status === this.status) return;
    const undo = { edit: { spans: difference(this.edits, this.#saved), status: this.status } };
    this.#step({ edit: { spans, status } }, undo, memo);
  }

  /** The server fills in the draft, so that it never covers another tab's strokes. */
  accept() {
    if (this.status === "done") return;
    const undo = { spans: [0, this.edits.length, UNTOUCHED, ...this.#touched()], status: this.status };
    this.#step({ edit: { accepted: this.drafted.spans, status: "done" } }, { edit: undo });
  }

  restart() {
    this.edits.fill(UNTOUCHED);
    this.commit({ status: "open" });
  }

  setTags(tags) {
    this.#step({ tags }, { tags: this.checked ? this.tags : null });
  }

  undo() {
    return this.#replay(this.#history.done, this.#history.undone, "undo");
  }

  redo() {
    return this.#replay(this.#history.undone, this.#history.done, "redo");
  }

  #touched() {
    return difference(new Uint8Array(this.edits.length).fill(UNTOUCHED), this.edits);
  }

  #replay(from, to, direction) {
    const step = from.pop();
    if (!step) return null;
    to.push(step);
    this.#apply(step[direction]);
    return step.memo?.[direction] ?? null;
  }

  #step(redo, undo, memo) {
    this.#history.done.push({ redo, undo, memo });
    this.#history.undone.length = 0;
    this.#apply(redo);
  }

  #apply({ edit, tags }) {
    // After a plain stroke there is nothing to fetch, unless another tab has changed the image too.
    const isStroke = edit?.status === "open" && this.status === "open";
    const onSaved = (revision) => isStroke && revision === this.revision + 1 && (this.revision = revision);
    if (edit) {
      if (edit.accepted) this.edits = this.shown();
      this.#saved.set(paint(this.edits, edit.spans ?? []));
      Object.assign(this, { status: edit.status, started: this.#touched().length > 0 });
      this.#classes = null;
    } else {
      this.checked = tags !== null;
      this.tags = tags ?? (this.kind === "joined" ? null : this.givenTags);
    }
    this.version++;
    outbox.add(this.id, edit ? { edit: { ...edit, draft: this.drafted?.run ?? null } } : { tags }, onSaved);
    this.onChange();
  }
}
