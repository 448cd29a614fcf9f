// Draws one scan's slices with their labels, removed pieces and differences.
"use strict";

const byId = id => document.getElementById(id);
const index = JSON.parse(byId("index").textContent);
const colours = new Map(index.colours);
const SCALE = 3; // Outlines are drawn this much finer than the scan's pixels.
const ONLY_HERE = [255, 60, 200], ONLY_THERE = [0, 225, 255], UNLIKE = [255, 230, 0];

/** Returns a picture's greys, with its width and height. */
async function decode(source) {
  if (!source) return null;
  const image = Object.assign(new Image(), { src: source });
  await image.decode();
  const { width, height } = image, context = new OffscreenCanvas(width, height).getContext("2d");
  context.drawImage(image, 0, 0);
  const rgba = context.getImageData(0, 0, width, height).data, greys = new Uint8Array(width * height);
  for (let i = 0; i < greys.length; i++) greys[i] = rgba[4 * i + 1];
  return { greys, width, height };
}

/** Returns what each stored grey becomes in a window of HU. */
function windowTable(low, high) {
  return Uint8ClampedArray.from({ length: 256 }, (_, grey) => {
    const next = index.greys.findIndex(([, own], i) => i && own >= grey);
    const [[hu0, grey0], [hu1, grey1]] = index.greys.slice(next - 1);
    return (255 * (hu0 + ((hu1 - hu0) * (grey - grey0)) / (grey1 - grey0) - low)) / (high - low);
  });
}

/** Returns a canvas whose pixels `colourAt(x, y)` gives as red, green, blue and alpha, or leaves clear. */
function painted(width, height, colourAt) {
  const image = new ImageData(width, height), canvas = new OffscreenCanvas(width, height);
  for (let y = 0, i = 0; y < height; y++)
    for (let x = 0; x < width; x++, i += 4) {
      const colour = colourAt(x, y);
      if (colour) image.data.set(colour, i);
    }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function paintedGreys(width, height, greyAt, table) {
  const greys = Array.from(table, grey => [grey, grey, grey, 255]);
  return painted(width, height, (x, y) => greys[greyAt(x, y)]);
}

/** Shows a whole picture on a canvas, stretched to a height. */
function showPicture(canvas, picture, table, height = picture.height) {
  Object.assign(canvas, { width: picture.width, height });
  const source = paintedGreys(picture.width, picture.height, (x, y) => picture.greys[y * picture.width + x], table);
  canvas.getContext("2d").drawImage(source, 0, 0, picture.width, height);
}

class Viewer {
  position = 0; // among the slices that the report holds
  zoom = 1;
  centre = [0.5, 0.5];

  static async open(number) {
    const viewer = Object.assign(new Viewer(), JSON.parse(byId(`pictures-${number}`).textContent));
    [viewer.scan, viewer.scout, ...viewer.labels] = await Promise.all([viewer.scan, viewer.scout, ...viewer.labels].map(decode));
    for (const kernel of viewer.kernels) kernel.crops = await Promise.all(kernel.crops.map(decode));
    return viewer;
  }

  get slice() {
    return this.slices[this.position];
  }

  /** Goes to a slice, or to the nearest one that the report holds. */
  goTo(slice) {
    const distances = this.slices.map(own => Math.abs(own - slice));
    this.position = distances.indexOf(Math.min(...distances));
  }

  step(by) {
    this.position = Math.max(0, Math.min(this.slices.length - 1, this.position + by));
  }

  move(zoom, right = 0, down = 0) {
    this.zoom = Math.max(1, Math.min(8, this.zoom * zoom));
    const half = 0.5 / this.zoom;
    this.centre = [right, down].map((shift, axis) => Math.max(half, Math.min(1 - half, this.centre[axis] - shift / this.zoom)));
  }

  /** Returns a function from a pixel of this slice to its value in a mosaic. */
  plane({ greys, width: stride }) {
    const [width, height] = this.size, columns = stride / width;
    const first = Math.floor(this.position / columns) * height * stride + (this.position % columns) * width;
    return (x, y) => greys[first + y * stride + x];
  }

  /** Draws a method's result. `against` is the number of the labels to show its difference from, if any. */
  draw({ method, result, organ, against, overlay, boxes, window }) {
    const [width, height, count] = this.size, canvas = byId("slice"), table = windowTable(...window);
    Object.assign(canvas, { width: width * SCALE, height: height * SCALE });
    const context = canvas.getContext("2d"), [left, top] = this.centre.map(share => share - 0.5 / this.zoom);
    context.scale(SCALE * this.zoom, SCALE * this.zoom);
    context.translate(-left * width, -top * height);
    if (this.scan) context.drawImage(paintedGreys(width, height, this.plane(this.scan), table), 0, 0);
    if (overlay) {
      const layer = against === null ? this.outlines(method, organ) : this.difference(method, against);
      context.imageSmoothingEnabled = false;
      context.drawImage(layer, 0, 0, width, height);
      context.lineWidth = 2.5 / SCALE / this.zoom;
      context.setLineDash([2, 1.2]);
      for (const piece of result.pieces) if (piece.slice === this.slice) this.trace(context, piece.outline, [255, 255, 255]);
    }
    for (const [name, [[x0, y0, z0], [x1, y1, z1]]] of boxes ? Object.entries(result.boxes) : [])
      if (z0 <= this.slice + 0.5 && this.slice + 0.5 <= z1) this.trace(context, [[x0, y0], [x1, y0], [x1, y1], [x0, y1]], colours.get(name));
    const scout = byId("scout");
    scout.hidden = !this.scout;
    if (!this.scout) return;
    showPicture(scout, this.scout, table, Math.ceil((count * this.spacing_mm[2]) / (2 * this.spacing_mm[0])));
    Object.assign(scout.getContext("2d"), { fillStyle: "#ffd43b" }).fillRect(0, (1 - (this.slice + 0.5) / count) * scout.height - 1, scout.width, 2);
  }

  trace(context, points, colour) {
    context.strokeStyle = `rgb(${colour})`;
    context.beginPath();
    for (const [x, y] of points) context.lineTo(x, y);
    context.closePath();
    context.stroke();
  }

  /** Outlines each organ, and tints the one in question. An evaluation's truth gets a white outline. */
  outlines(method, organ) {
    const [width, height] = this.size.map(size => size * SCALE), chosen = this.organs.indexOf(organ) + 1;
    const lines = this.organs.map(name => [...colours.get(name), 255]), tint = chosen && [...colours.get(organ), 55];
    const fine = plane => (x, y) => plane(Math.floor(x / SCALE), Math.floor(y / SCALE));
    const found = fine(this.plane(this.labels[method])), truth = index.truth && fine(this.plane(this.labels.at(-1)));
    const isEdge = (at, x, y, own, by) =>
      own && (at(x - by, y) !== own || at(x + by, y) !== own || at(x, y - by) !== own || at(x, y + by) !== own);
    const thickness = this.zoom < 2 ? SCALE : 1;
    return painted(width, height, (x, y) => {
      const own = found(x, y);
      if (isEdge(found, x, y, own, thickness)) return lines[own - 1];
      if (truth && isEdge(truth, x, y, truth(x, y), Math.ceil(thickness / 2))) return [255, 255, 255, 255];
      return own === chosen && tint;
    });
  }

  difference(method, against) {
    const here = this.plane(this.labels[method]), there = this.plane(this.labels[against]);
    return painted(this.size[0], this.size[1], (x, y) => {
      const a = here(x, y), b = there(x, y);
      if (a === b) return a && [...colours.get(this.organs[a - 1]), 35];
      return [...(a && b ? UNLIKE : a ? ONLY_HERE : ONLY_THERE), 210];
    });
  }
}
