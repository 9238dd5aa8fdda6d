/* exported Badges */
// Draws the labels of shapes where they cover no print. badges.py does the same for Pillow, and explains the numbers.
const Badges = (() => {
  const LONGEST_LABEL = 40;
  const WORKING_SIDE = 1024;
  const PAPER_TOLERANCE = 12;
  const PRINT_CONTRAST_ON_PAPER = 28;
  const PRINT_CONTRAST_IN_PHOTO = 110;
  const MASK_SIDE = 128;
  const greyCopies = new WeakMap();

  function makeGreyCopy(picture) {
    const sides = [picture.naturalWidth ?? picture.width, picture.naturalHeight ?? picture.height];
    const scale = Math.min(1, WORKING_SIDE / Math.max(...sides));
    const [width, height] = sides.map((side) => Math.max(1, Math.round(side * scale)));
    const pen = Object.assign(document.createElement("canvas"), { width, height }).getContext("2d", { willReadFrequently: true });
    Object.assign(pen, { fillStyle: "#ffffff", imageSmoothingQuality: "high" }).fillRect(0, 0, width, height);
    pen.drawImage(picture, 0, 0, width, height);
    const { data } = pen.getImageData(0, 0, width, height);
    const levels = new Uint8Array(width * height);
    const counts = new Array(256).fill(0);
    for (let at = 0; at < levels.length; at++) {
      levels[at] = 0.299 * data[4 * at] + 0.587 * data[4 * at + 1] + 0.114 * data[4 * at + 2];
      counts[levels[at]]++;
    }
    const commonest = counts.indexOf(Math.max(...counts));
    const paperCount = counts.reduce((sum, count, level) => sum + (Math.abs(level - commonest) <= PAPER_TOLERANCE ? count : 0), 0);
    return { width, height, levels, printContrast: paperCount > levels.length / 2 ? PRINT_CONTRAST_ON_PAPER : PRINT_CONTRAST_IN_PHOTO };
  }

  // A playing video has none, since its labels would jump about.
  function getGreyCopy(picture) {
    if (!picture || picture instanceof HTMLVideoElement) return null;
    if (!greyCopies.has(picture)) greyCopies.set(picture, makeGreyCopy(picture));
    return greyCopies.get(picture);
  }

  // `box` and `pictureBox` are on the canvas.
  function coversPrint(box, picture, pictureBox) {
    const grey = getGreyCopy(picture);
    if (!grey) return false;
    const boxInCopy = box.map((at, side) => {
      const axis = side % 2;
      const share = (at - pictureBox[axis]) / (pictureBox[axis + 2] - pictureBox[axis]);
      return (side < 2 ? Math.floor : Math.ceil)(Math.max(0, Math.min(share, 1)) * (axis ? grey.height : grey.width));
    });
    return hasPrint(grey, boxInCopy);
  }

  function hasPrint({ width, height, levels, printContrast }, [left, top, right, bottom]) {
    let [darkest, lightest] = [255, 0];
    for (let row = Math.max(top, 0); row < Math.min(bottom, height); row++) {
      for (let column = Math.max(left, 0); column < Math.min(right, width); column++) {
        darkest = Math.min(darkest, levels[row * width + column]);
        lightest = Math.max(lightest, levels[row * width + column]);
      }
      if (lightest - darkest > printContrast) return true;
    }
    return false;
  }

  function makeMask(grey) {
    const reach = Math.ceil(Math.max(grey.width, grey.height) / MASK_SIDE / 2);
    const cell = 2 * reach;
    const [width, height] = [grey.width, grey.height].map((side) => Math.ceil(side / cell));
    const cells = new ImageData(width, height);
    for (let at = 0; at < width * height; at++) {
      const [left, top] = [(at % width) * cell, Math.floor(at / width) * cell];
      if (hasPrint(grey, [left - reach, top - reach, left + cell + reach, top + cell + reach])) cells.data[4 * at + 3] = 255;
    }
    const canvas = Object.assign(document.createElement("canvas"), { width, height });
    canvas.getContext("2d").putImageData(cells, 0, 0);
    return { canvas, usedPart: [0, 0, grey.width / cell, grey.height / cell] };
  }

  // Return a `canvas` that is opaque on and near print, and its `usedPart`, which matches the picture. It may be null.
  function findPrint(picture) {
    const grey = getGreyCopy(picture);
    return grey && (grey.mask ??= makeMask(grey));
  }

  // Return the boxes in which a badge of this size may lie, the best first.
  function listPlaces({ box: [left, top, right, bottom], side }, width, height) {
    const [centreX, centreY] = [(left + right - width) / 2, (top + bottom - height) / 2];
    const inside = [[left, top], [right - width, top], [left, bottom - height], [right - width, bottom - height]];
    const corners = {
      inside,
      outside: [[left, top - height], [right - width, top - height], [right, top], [left - width, top], [left, bottom], [right - width, bottom], ...inside],
      beside: [[right, centreY], [left - width, centreY], [centreX, top - height], [centreX, bottom]],
    }[side];
    return corners.map(([x, y]) => [x, y, x + width, y + height]);
  }

  function moveInto(box, room) {
    const step = [0, 1].map((axis) => Math.max(room[axis] - box[axis], Math.min(0, room[axis + 2] - box[axis + 2])));
    return box.map((at, side) => at + step[side % 2]);
  }

  // Whether two boxes share more than an edge.
  const overlap = (one, other) => [0, 1].every((axis) => one[axis] + 1 < other[axis + 2] && other[axis] + 1 < one[axis + 2]);

  function shorten(text) {
    const letters = [...text];
    return letters.length > LONGEST_LABEL ? letters.slice(0, LONGEST_LABEL - 1).join("") + "…" : text;
  }

  // Each label has a `text`, a `colour`, its shape's `box`, and the `side` of that on which it goes. One that finds no
  // free place is left out, unless it `isWanted` because the user points at it.
  function draw(pen, labels, { picture, pictureBox, room, fontSize, isInspected }) {
    Object.assign(pen, { font: `600 ${fontSize}px system-ui, sans-serif`, textBaseline: "middle" });
    const isBlank = (place) => !coversPrint(place, picture, pictureBox);
    const paint = ({ text, colour }, [left, top, right, bottom]) => {
      Object.assign(pen, { fillStyle: colour }).fillRect(left, top, right - left, bottom - top);
      Object.assign(pen, { fillStyle: "#000000" }).fillText(text, left + fontSize * 0.35, top + (bottom - top) * 0.54);
    };
    const badges = labels.map((label) => {
      const text = shorten(label.text);
      const places = listPlaces(label, pen.measureText(text).width + fontSize * 0.7, fontSize * 1.35).map((place) => moveInto(place, room));
      return { ...label, text, places: places.filter((place) => label.side !== "beside" || !overlap(place, label.box)) };
    });
    // Crops' numbers that are scattered over different corners look untidy, so they wait until someone looks closely.
    const showsCropNumbers = isInspected || badges.every(({ side, places }) => side !== "inside" || isBlank(places[0]));

    const taken = [];
    const forced = [];
    for (const badge of badges.filter(({ side }) => showsCropNumbers || side !== "inside")) {
      const free = badge.places.find((place) => !taken.some((other) => overlap(place, other)) && isBlank(place));
      if (free) {
        taken.push(free);
        paint(badge, free);
      } else if (badge.isWanted && badge.places.length) {
        forced.push(badge);
      }
    }
    for (const badge of forced) paint(badge, badge.places[0]);
  }

  return { draw, findPrint };
})();
