// Masks are flat Uint8Arrays. Spans are a flat list of start, length and value for each run of pixels.

export const UNTOUCHED = 255;

export function eachSpan(spans, visit) {
  for (let i = 0; i < spans.length; i += 3) visit(spans[i], spans[i] + spans[i + 1], spans[i + 2]);
}

/** Writes the spans' own values, or else `value`. */
export function paint(mask, spans, value) {
  eachSpan(spans, (start, end, own) => mask.fill(value ?? own, start, end));
  return mask;
}

/** Four pixels at a time, to pass quickly over what is alike in a large image. */
const words = (mask) => new Int32Array(mask.buffer, 0, mask.length >> 2);

/** The spans that turn `from` into `to`. */
export function difference(from, to) {
  const spans = [];
  const [fromWords, toWords] = [words(from), words(to)];
  for (let i = 0; i < to.length; i++) {
    if (i % 4 === 0) {
      let word = i / 4;
      while (word < toWords.length && fromWords[word] === toWords[word]) word++;
      i = 4 * word;
    }
    if (from[i] === to[i]) continue;
    const start = i;
    while (i + 1 < to.length && to[i + 1] === to[start] && from[i + 1] !== to[start]) i++;
    spans.push(start, i + 1 - start, to[start]);
  }
  return spans;
}

/** For each value, whether it shows where `edits` lie over `draft`. */
export function valuesIn(edits, draft) {
  const found = new Uint8Array(256);
  const note = (start, end) => {
    for (let i = start; i < end; i++) found[edits[i] === UNTOUCHED ? draft[i] : edits[i]] = 1;
  };
  const [over, under] = [words(edits), words(draft)];
  for (let word = 0; word < over.length; word++) {
    if (!word || over[word] !== over[word - 1] || under[word] !== under[word - 1])
      note(4 * word, 4 * word + 4);
  }
  note(4 * over.length, edits.length);
  return found;
}

/** The pixels whose centres lie within `radius` of the line from `a` to `b`. */
export function stroke(a, b, radius, width, height) {
  const steps = Math.ceil(Math.hypot(b.x - a.x, b.y - a.y) / Math.max(0.5, radius / 4)) || 1;
  const reach = Math.max(radius, Math.SQRT1_2); // the thinnest brush still marks the pixel under it
  const spans = [];
  for (let step = 0; step <= steps; step++) {
    const x = a.x + ((b.x - a.x) * step) / steps;
    const y = a.y + ((b.y - a.y) * step) / steps;
    const last = Math.min(height - 1, y + reach - 0.5);
    for (let row = Math.max(0, Math.ceil(y - reach - 0.5)); row <= last; row++) {
      const half = Math.sqrt(reach ** 2 - (row + 0.5 - y) ** 2);
      const left = Math.max(0, Math.ceil(x - half - 0.5));
      const right = Math.min(width - 1, Math.floor(x + half - 0.5));
      if (right >= left) spans.push(row * width + left, right + 1 - left, 1);
    }
  }
  return spans;
}

/** The region of one value round the pixel `seed`. Classes join at corners, and so enclose the background. */
export function regionAt(mask, width, seed) {
  const value = mask[seed];
  const corner = value ? 1 : 0;
  const seen = new Uint8Array(mask.length);
  const spans = [];
  for (const seeds = [seed]; seeds.length;) {
    let start = seeds.pop();
    if (seen[start]) continue;
    const row = start - (start % width);
    let end = start;
    while (start > row && mask[start - 1] === value) start--;
    while (end < row + width && mask[end] === value) end++;
    seen.fill(1, start, end);
    spans.push(start, end - start, 1);
    const [first, last] = [Math.max(row, start - corner), Math.min(row + width, end + corner)];
    for (const offset of [-width, width]) {
      for (let i = first + offset; i < last + offset; i++) {
        if (mask[i] === value && !seen[i] && (i === first + offset || mask[i - 1] !== value)) seeds.push(i);
      }
    }
  }
  return spans;
}

/** [x0, y0, x1, y1] round the spans. */
export function extent(spans, width) {
  const box = [Infinity, Infinity, -Infinity, -Infinity];
  eachSpan(spans, (start, end) => {
    const [top, bottom] = [Math.floor(start / width), Math.floor((end - 1) / width)];
    box[0] = Math.min(box[0], top === bottom ? start % width : 0);
    box[1] = Math.min(box[1], top);
    box[2] = Math.max(box[2], top === bottom ? end - top * width : width);
    box[3] = Math.max(box[3], bottom + 1);
  });
  return box;
}
