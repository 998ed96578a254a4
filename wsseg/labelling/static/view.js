// The stage: zoom, pan and drawing. The mask is sampled for each screen pixel, so a frame costs the same
// for any size of image, and outlines stay one pixel wide.

import { project } from "./api.js";
import { $ } from "./dom.js";
import { UNTOUCHED } from "./spans.js";

const MARGIN = 10;
const MAX_SCALE = 64;
const CRISP_SCALE = 4; // from here on, pixels are drawn as squares
const stage = $("stage");

export const view = {
  scale: 1,
  left: 0,
  top: 0,
  isFitted: true,
  hidesMask: false,
  sheet: null,
  picture: null,
  /** Called after each zoom or pan. */
  onMove: () => {},

  show(sheet, picture) {
    Object.assign(this, { sheet, picture });
    this.fit();
  },

  fit() {
    if (this.sheet) {
      const { width, height } = this.sheet;
      this.scale = fittingScale(this.sheet);
      this.left = (stage.clientWidth - width * this.scale) / 2;
      this.top = (stage.clientHeight - height * this.scale) / 2;
    }
    moved(true);
  },

  /** The point of the stage at `x`, `y` stays where it is. */
  zoom(factor, x = stage.clientWidth / 2, y = stage.clientHeight / 2) {
    if (!this.sheet) return;
    const fitting = fittingScale(this.sheet);
    if (this.scale * factor <= fitting) return this.fit();
    const ratio = Math.min(Math.max(MAX_SCALE, fitting) / this.scale, factor);
    this.scale *= ratio;
    this.pan((x - this.left) * (1 - ratio), (y - this.top) * (1 - ratio));
  },

  /** The image never leaves the middle of the stage. */
  pan(right, down) {
    if (!this.sheet) return;
    const within = (start, length, middle) => Math.min(middle, Math.max(middle - length * this.scale, start));
    this.left = within(this.left + right, this.sheet.width, stage.clientWidth / 2);
    this.top = within(this.top + down, this.sheet.height, stage.clientHeight / 2);
    moved(false);
  },

  toImage: (x, y) => ({ x: (x - view.left) / view.scale, y: (y - view.top) / view.scale }),
  toStage: (x, y) => ({ x: view.left + x * view.scale, y: view.top + y * view.scale }),

  /** [x0, y0, x1, y1]: the part of the image that is on the stage. */
  visible() {
    const [a, b] = [this.toImage(0, 0), this.toImage(stage.clientWidth, stage.clientHeight)];
    return [
      Math.max(0, a.x),
      Math.max(0, a.y),
      Math.min(this.sheet.width, b.x),
      Math.min(this.sheet.height, b.y),
    ];
  },

  redraw() {
    frame ??= requestAnimationFrame(() => {
      frame = null;
      if (pictureIsStale) drawPicture();
      drawMask();
    });
  },
};

let frame = null;
let pictureIsStale = true;

function fittingScale({ width, height }) {
  return Math.min((stage.clientWidth - 2 * MARGIN) / width, (stage.clientHeight - 2 * MARGIN) / height);
}

function moved(isFitted) {
  view.isFitted = isFitted;
  pictureIsStale = true;
  $("zoom").textContent = `${Math.round(100 * view.scale)}%`;
  view.redraw();
  view.onMove();
}

function cleared(canvas, density) {
  canvas.width = stage.clientWidth * density;
  canvas.height = stage.clientHeight * density;
  return canvas.getContext("2d");
}

function drawPicture() {
  pictureIsStale = false;
  const context = cleared($("picture"), devicePixelRatio);
  if (!view.sheet) return;
  const [width, height] = [view.sheet.width * view.scale, view.sheet.height * view.scale];
  const { whole, reduced } = view.picture;
  context.scale(devicePixelRatio, devicePixelRatio);
  context.imageSmoothingEnabled = view.isFitted || view.scale < CRISP_SCALE;
  context.drawImage(
    width * devicePixelRatio > reduced.width ? whole : reduced,
    view.left,
    view.top,
    width,
    height,
  );
}

/** For each of `count` screen pixels in a line, the image's pixel under it, or -1. */
function sampled(count, start, length) {
  return Int32Array.from({ length: count }, (_, i) => {
    const pixel = Math.floor((i + 0.5 - start) / view.scale);
    return pixel >= 0 && pixel < length ? pixel : -1;
  });
}

function palette(alpha) {
  return new Uint32Array(Uint8Array.from(project.colours.flatMap((rgb) => [...rgb, alpha])).buffer);
}

function drawMask() {
  const context = cleared($("overlay"), 1);
  const { width, height } = context.canvas;
  if (!view.sheet || view.hidesMask || !width || !height) return;
  const { edits, draft } = view.sheet;
  const [columns, rows] = [
    sampled(width, view.left, view.sheet.width),
    sampled(height, view.top, view.sheet.height),
  ];
  const values = new Uint8Array(width * height);
  for (let y = 0; y < height; y++) {
    const row = rows[y] * view.sheet.width;
    for (let x = 0; x < width && row >= 0; x++) {
      const i = row + columns[x];
      if (columns[x] >= 0) values[y * width + x] = edits[i] === UNTOUCHED ? draft[i] : edits[i];
    }
  }
  const image = context.createImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  const [inside, edge] = [palette(255 * $("opacity").value), palette(255)];
  for (let i = 0; i < values.length; i++) {
    const value = values[i];
    if (!value) continue;
    const isInside = values[i - 1] === value && values[i + 1] === value;
    pixels[i] = (isInside && values[i - width] === value && values[i + width] === value ? inside : edge)[
      value
    ];
  }
  context.putImageData(image, 0, 0);
}

function applyFilters() {
  $("picture").style.filter =
    `brightness(${2 ** $("brightness").value}) contrast(${2 ** $("contrast").value})`;
}

new ResizeObserver(() => stage.clientWidth && (view.isFitted ? view.fit() : view.pan(0, 0))).observe(stage);
$("opacity").addEventListener("input", () => view.redraw());
$("brightness").addEventListener("input", applyFilters);
$("contrast").addEventListener("input", applyFilters);
