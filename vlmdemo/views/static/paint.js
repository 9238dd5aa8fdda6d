// Draws a scene (see scene.py) on a canvas. `view` says where and when:
// { x(), y(): original to canvas; unit: a line's width; zoom, time, frame, group; isOn(layer); lit: a set of marks; pointed: a mark; isInspected; load(url) }
const Paint = (() => {
  const FINEST_CELL = 7; // pixels; denser token lines would hide the picture
  const FADING_OVER_PRINT = 0.75; // the share of their opacity that a layout's lines lose where they cross print
  const sheet = document.createElement("canvas"); // holds those lines until they have been faded

  const address = (source, number) => (typeof source === "string" ? source.replace("{}", number) : source?.[number]);
  const shows = (shape, time) => !shape.span || (shape.span[0] <= time && time < shape.span[1]);
  const spots = (points, view) => points.map(([x, y]) => [view.x(x), view.y(y)]);

  // The drawing's top left corner, which padding may put before the picture's.
  const origin = (drawn) => drawn.origin ?? [0, 0];

  // The x() and y() of a view in which the whole drawing has this size and top left corner.
  function fit(drawn, size, corner = [0, 0]) {
    const [x, y] = size.map((side, axis) => (at) => corner[axis] + ((at - origin(drawn)[axis]) * side) / drawn.canvas[axis]);
    return { x, y };
  }

  function rectangle(shape, view, inset = 0) {
    const [[left, top], [right, bottom]] = spots(shape.points, view);
    return [left + inset, top + inset, Math.max(0, right - left - 2 * inset), Math.max(0, bottom - top - 2 * inset)];
  }

  // A dark edge keeps a light colour visible on any picture.
  function stroke(pen, colour, width, edged = true) {
    if (edged) Object.assign(pen, { strokeStyle: "#000000a0", lineWidth: width * 1.7 }).stroke();
    Object.assign(pen, { strokeStyle: colour, lineWidth: width }).stroke();
  }

  function image(pen, picture, place, view) {
    const magnified = (place[2] * pen.getTransform().a) / (picture.naturalWidth || picture.videoWidth);
    // Pixels stay pixels once zoomed in: smoothing would hide what was lost.
    Object.assign(pen, { imageSmoothingEnabled: !(view.zoom > 1) || magnified < 2, imageSmoothingQuality: "high" });
    pen.drawImage(picture, ...place);
  }

  // The points of a track up to a time, ending where its object is then.
  function passed({ points, times }, time) {
    const next = times.findIndex((each) => each > time);
    if (next <= 0) return next ? points : [];
    const part = (time - times[next - 1]) / (times[next] - times[next - 1]);
    return [...points.slice(0, next), points[next].map((end, axis) => end * part + points[next - 1][axis] * (1 - part))];
  }

  const toBox = ([left, top, width, height]) => [left, top, left + width, top + height];

  // One that can have a label returns its box, and the side of that on which the label goes.
  const kinds = {
    picture(pen, shape, view) {
      const picture = view.load(address(shape.source, shape.offset + shape.stride * view.frame));
      if (picture) image(pen, picture, rectangle(shape, view), view);
      else Object.assign(pen, { fillStyle: "#8793a5" }).fillRect(...rectangle(shape, view)); // never pass for it
    },
    grid(pen, shape, view, colour, layer) {
      const [xs, ys] = [shape.xs.map(view.x), shape.ys.map(view.y)];
      const strong = Math.min((xs.at(-1) - xs[0]) / (xs.length - 1), (ys.at(-1) - ys[0]) / (ys.length - 1)) >= FINEST_CELL;
      for (const x of xs.slice(1, -1)) pen.moveTo(x, ys[0]), pen.lineTo(x, ys.at(-1));
      for (const y of ys.slice(1, -1)) pen.moveTo(xs[0], y), pen.lineTo(xs.at(-1), y);
      const width = view.unit * (layer.overview ? 0.8 : 0.4);
      stroke(pen, strong ? "#00000038" : "#00000014", width * 2, false);
      stroke(pen, colour + (strong ? "a0" : "38"), width, false);
    },
    cells(pen, shape, view, colour, layer) {
      const fine = pen.getTransform().a; // on whole device pixels, or seams would show
      const [xs, ys] = [shape.xs.map(view.x), shape.ys.map(view.y)].map((edges) => edges.map((at) => Math.round(at * fine) / fine));
      [...shape.values[view.group]].forEach((digit, at) => {
        const [row, column] = [Math.floor(at / (xs.length - 1)), at % (xs.length - 1)];
        pen.fillStyle = layer.ramp[parseInt(digit, 36)];
        pen.fillRect(xs[column], ys[row], xs[column + 1] - xs[column], ys[row + 1] - ys[row]);
      });
    },
    labels() {},
    area(pen, shape, view, colour) {
      Object.assign(pen, { fillStyle: colour + "38" }).fillRect(...rectangle(shape, view));
    },
    shade(pen, shape, view, colour) {
      Object.assign(pen, { fillStyle: colour + "b0" }).fillRect(...rectangle(shape, view));
    },
    hatch(pen, shape, view, colour) {
      const [left, top, width, height] = rectangle(shape, view);
      const [right, bottom, step] = [Math.min(left + width, pen.canvas.width), Math.min(top + height, pen.canvas.height), 5 * view.unit * Math.min(view.zoom ?? 1, 4)];
      for (let total = Math.ceil((Math.max(left, 0) + Math.max(top, 0)) / step) * step; total < right + bottom; total += step) {
        const [start, end] = [Math.max(left, total - bottom), Math.min(right, total - top)]; // the line x + y = total
        if (start < end) pen.moveTo(start, total - start), pen.lineTo(end, total - end);
      }
      stroke(pen, colour, view.unit * 0.7, false);
    },
    box(pen, shape, view, colour, layer, width) {
      const place = rectangle(shape, view, (shape.inset ?? 0) * view.unit);
      pen.rect(...place);
      stroke(pen, colour, width, !shape.inset);
      return { box: toBox(place), side: shape.inset ? "inside" : "outside" };
    },
    polygon(pen, shape, view, colour, layer, width) {
      const outline = spots(shape.points, view);
      for (const corner of outline) pen.lineTo(...corner);
      pen.closePath();
      Object.assign(pen, { fillStyle: colour + "30" }).fill();
      stroke(pen, colour, width);
      const top = outline.reduce((highest, corner) => (corner[1] < highest[1] ? corner : highest));
      return { box: [...top, ...top], side: "outside" };
    },
    point(pen, shape, view, colour, layer, width) {
      const [[x, y], radius] = [spots(shape.points, view).at(-1), 1.3 * width + 1.2 * view.unit];
      pen.arc(x, y, radius, 0, 2 * Math.PI);
      Object.assign(pen, { fillStyle: colour }).fill();
      stroke(pen, "#000000", view.unit * 0.7, false);
      const reach = radius + view.unit;
      return { box: [x - reach, y - reach, x + reach, y + reach], side: "beside" };
    },
    track(pen, shape, view, colour, layer, width) {
      const points = passed(shape, view.time);
      for (const spot of spots(points, view)) pen.lineTo(...spot);
      stroke(pen, colour, width);
      pen.beginPath();
      if (shows(shape, view.time)) return kinds.point(pen, { points: [shape.points[0], ...points] }, view, colour, layer, width);
    },
  };

  const corners = (box) => ({ points: [box.slice(0, 2), box.slice(2)] });

  function dimAround(pen, box, whole, view) {
    pen.beginPath();
    for (const each of [whole, rectangle(corners(box), view)]) pen.rect(...each);
    Object.assign(pen, { fillStyle: "#0f172a80" }).fill("evenodd");
  }

  function handles(pen, box, view) {
    const [left, top, width, height] = rectangle(corners(box), view);
    pen.beginPath();
    pen.rect(left, top, width, height);
    for (const x of [left, left + width]) for (const y of [top, top + height]) pen.rect(x - 1.5 * view.unit, y - 1.5 * view.unit, 3 * view.unit, 3 * view.unit);
    stroke(pen, "#ffffff", view.unit);
  }

  // Have `draw` draw with a pen of its own, and put that on the canvas so that the print shows through.
  function fadeOverPrint(pen, print, picturePlace, draw) {
    const sheetPen = Object.assign(sheet, { width: pen.canvas.width, height: pen.canvas.height }).getContext("2d");
    Object.assign(sheetPen, { lineJoin: pen.lineJoin }).setTransform(pen.getTransform());
    draw(sheetPen);
    Object.assign(sheetPen, { globalAlpha: FADING_OVER_PRINT, globalCompositeOperation: "destination-out" });
    sheetPen.drawImage(print.canvas, ...print.usedPart, ...picturePlace);
    pen.save();
    Object.assign(pen, { globalAlpha: 1 }).resetTransform();
    pen.drawImage(sheet, 0, 0);
    pen.restore();
  }

  // Split the layers into runs, each of which either shows the layout or does not.
  function groupByLayout(layers) {
    const runs = [];
    for (const layer of layers) {
      if (runs.length && Boolean(runs.at(-1)[0].layout) === Boolean(layer.layout)) runs.at(-1).push(layer);
      else runs.push([layer]);
    }
    return runs;
  }

  function scene(pen, drawn, picture, view) {
    const farCorner = origin(drawn).map((start, axis) => start + drawn.canvas[axis]);
    view = { ...view, drawing: rectangle({ points: [origin(drawn), farCorner] }, view) };
    Object.assign(pen, { fillStyle: picture ? "#ffffff" : "#8793a530", lineJoin: "round" }).fillRect(...view.drawing);
    const picturePlace = rectangle({ points: [[0, 0], drawn.size] }, view);
    if (picture) image(pen, picture, picturePlace, view);
    if (drawn.region?.box) dimAround(pen, drawn.region.box, view.drawing, view);
    // Whoever zooms in is judging the print, so the layout's lines fade and its numbers go.
    const faded = Math.max(0.25, (drawn.document ? 0.45 : 1) / (view.zoom ?? 1));
    const [labels, labelled] = [[], !drawn.layers.some((layer) => layer.swatch === "labels" && !view.isOn(layer))];
    const drawLayer = (pen, layer) => {
      for (const shape of layer.shapes.filter((each) => each.kind === "track" || shows(each, view.time))) {
        const [colour, lit] = [shape.colour ?? layer.colour, view.lit.has(shape.mark)];
        const isWanted = lit || (shape.mark !== undefined && shape.mark === view.pointed);
        const opacity = view.lit.size && shape.mark !== undefined && !lit ? 0.25 : 1;
        Object.assign(pen, { globalAlpha: layer.layout ? faded : opacity }).beginPath();
        const spot = kinds[shape.kind](pen, shape, view, colour, layer, view.unit * (lit ? 2.1 : layer.weight ?? (layer.marks ? 1.4 : 1)));
        if (spot && shape.label && opacity === 1 && !(layer.layout && view.zoom >= 2) && !view.bare && (labelled || isWanted || !layer.marks)) labels.push({ text: shape.label, colour, isWanted, ...spot });
      }
    };
    for (const layers of groupByLayout(drawn.layers.filter(view.isOn))) {
      const draw = (pen) => layers.forEach((layer) => drawLayer(pen, layer));
      // On a document's page, the lines are faint all over. Fading them more would lose them in its dense print.
      const print = layers[0].layout && !drawn.document && pen.canvas.width && pen.canvas.height && Badges.findPrint(picture);
      if (print) fadeOverPrint(pen, print, picturePlace, draw);
      else draw(pen);
    }
    pen.globalAlpha = 1;
    if (labels.length) Badges.draw(pen, labels, { picture, pictureBox: toBox(picturePlace), room: toBox(view.drawing), fontSize: 5.5 * view.unit, isInspected: view.isInspected });
  }

  const droppedOf = (drawn) => drawn.layers.find((layer) => layer.dropped)?.shapes[0].values;
  const kept = (digits) => digits.replaceAll("1", "").length;
  const groupCost = (drawn, group) => (droppedOf(drawn) ? kept(droppedOf(drawn)[group]) : drawn.groupTokens);

  // The visual tokens that cover a spot, the crops' first. One that was pruned has no number.
  function tokensAt(drawn, [x, y], group) {
    const dropped = droppedOf(drawn);
    const grids = drawn.layers.flatMap((layer) => layer.shapes.filter((shape) => shape.kind === "grid"));
    return grids.flatMap(({ xs, ys, first, name }) => {
      const [column, row] = [xs.findIndex((edge) => edge > x) - 1, ys.findIndex((edge) => edge > y) - 1];
      if (column < 0 || row < 0) return [];
      const within = first + row * (xs.length - 1) + column;
      const before = dropped ? kept(dropped.slice(0, group).join("") + dropped[group].slice(0, within)) : group * drawn.groupTokens + within;
      const number = dropped?.[group][within] === "1" ? null : before + 1;
      return [{ name, number, points: [[xs[column], ys[row]], [xs[column + 1], ys[row + 1]]] }];
    });
  }

  function outlineTokens(pen, tokens, view) {
    tokens.forEach((token, at) => {
      pen.beginPath();
      pen.rect(...rectangle(token, view));
      pen.setLineDash(at ? [2 * view.unit, 2 * view.unit] : []);
      stroke(pen, "#000000", view.unit * (at ? 1.3 : 2), false);
      stroke(pen, "#ffffff", view.unit * (at ? 0.6 : 0.9), false);
    });
    pen.setLineDash([]);
  }

  // The shape of the smallest mark under a spot, with `slack` original pixels around it.
  function markAt(drawn, [x, y], slack, view) {
    const hits = drawn.layers.filter(view.isOn).flatMap((layer) => layer.shapes).flatMap((shape) => {
      if (shape.mark === undefined || !shows(shape, view.time)) return [];
      const points = shape.kind === "track" ? [[shape.points[0], ...passed(shape, view.time)].at(-1)] : shape.points;
      const [[left, right], [top, bottom]] = [0, 1].map((axis) => [Math.min, Math.max].map((end) => end(...points.map((point) => point[axis]))));
      const inside = left - slack <= x && x <= right + slack && top - slack <= y && y <= bottom + slack;
      return inside ? [{ shape, area: (right - left) * (bottom - top) }] : [];
    });
    return hits.sort((one, other) => one.area - other.area)[0]?.shape;
  }

  return { address, origin, fit, scene, handles, groupCost, tokensAt, outlineTokens, markAt };
})();
