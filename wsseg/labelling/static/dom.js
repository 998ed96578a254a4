// Building the page. Text only ever becomes text nodes, so no name can become markup.

export const $ = (id) => document.getElementById(id);

/** An element. `properties` are set on it, but for `style` and those with a hyphen, which are attributes. */
export function h(tag, { style = {}, ...properties } = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element.style, style);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  element.append(...children.filter(Boolean));
  return element;
}

export function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** Shows `text` in an element that is hidden without one. */
export function say(element, text) {
  element.textContent = text ?? "";
  element.hidden = !text;
}

const lastShown = new WeakMap();

/** Rebuilds an element only if `data` has changed, so that polling costs no click, focus or selection. */
export function refill(element, data, build) {
  const key = JSON.stringify(data);
  if (lastShown.get(element) === key) return;
  lastShown.set(element, key);
  element.replaceChildren(...build().filter(Boolean));
}

export const plural = (count, word) => `${count.toLocaleString("en")} ${word}${count === 1 ? "" : "s"}`;

let loading = Promise.resolve();
const sources = new WeakMap();
const watcher = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    watcher.unobserve(target);
    loading = loading.then(() => {
      target.src = sources.get(target);
      return target.decode().catch(() => {});
    });
  }
});

/** Such images load when in view, one at a time: they must leave connections and cores for the work. */
export function lazyImage(source) {
  const image = h("img", { alt: "" });
  sources.set(image, source);
  watcher.observe(image);
  return image;
}
