// Draws two answers to one question with nothing that tells their columns: no names, costs, scores, tiles or styling.
/* global Paint, Pictures */
/* exported BlindPair */
function BlindPair(rows, { add, block }) {
  const FRAME_MS = 600;
  const LINE_WIDTH = 2;

  const answers = new Map(); // The row and the cell of each answer, by its id.
  for (const row of rows) {
    for (const cell of row.cells.filter((each) => each?.id)) answers.set(cell.id, { row, cell });
  }
  const painters = new Map(); // What paints each canvas on show.
  const resizes = new ResizeObserver((entries) => entries.forEach(({ target }) => painters.get(target)?.()));
  let timers = [];

  const listPictures = (row) => [row.picture, ...(row.morePictures ?? [])];

  function findDrawing(cell, input) {
    return [cell, ...(cell.moreDrawings ?? [])][input - (cell.firstInput ?? 0)];
  }

  // Only some models give the boxes of a converted page, and the expected boxes belong to neither answer.
  function listMarkLayers(row, cell, input) {
    const layers = row.isPage ? [] : (findDrawing(cell, input)?.marks ?? []);
    return layers.filter((layer) => layer.shapes.some((shape) => "mark" in shape || shape.kind === "labels"));
  }

  // A region that only one column was given would tell which column that is.
  function describeInput(cells, input) {
    const scenes = cells.map((cell) => findDrawing(cell, input)?.scene).map((id) => id && block(id));
    const [left, right] = scenes.map((scene) => JSON.stringify(scene?.region));
    const { size, fps, region } = scenes.find(Boolean) ?? {};
    return { size, fps, region: left === right ? region : undefined };
  }

  async function paint(canvas, url, input, layers, time) {
    const picture = Pictures.get(url);
    if (!picture.ready) await picture.settled;
    const room = [canvas.clientWidth, canvas.clientHeight];
    const size = input.size ?? [picture.image.naturalWidth, picture.image.naturalHeight];
    const scale = Math.min(room[0] / size[0], room[1] / size[1]);
    const drawnSize = size.map((side) => side * scale);
    const corner = drawnSize.map((side, axis) => (room[axis] - side) / 2);
    const scene = { size, canvas: size, region: input.region, layers };
    [canvas.width, canvas.height] = room.map((side) => Math.round(side * devicePixelRatio));
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const view = { ...Paint.fit(scene, drawnSize, corner), unit: LINE_WIDTH, time, isOn: (layer) => layer.on, lit: new Set() };
    Paint.scene(pen, scene, picture.ready ? picture.image : null, view);
  }

  // A clip goes through the frames that the report holds, until the user takes the slider.
  function addFigure(parent, pictureId, input, layers) {
    const figure = add(parent, "figure");
    if (!pictureId) return add(figure, "p", { className: "hint", textContent: "The report does not hold this picture." });
    const frames = Object.entries(block(pictureId));
    const canvas = add(figure, "canvas", { role: "img", ariaLabel: "The picture", title: "Enlarge or shrink" });
    canvas.onclick = () => figure.classList.toggle("enlarged");
    const slider = add(figure, "input", { type: "range", max: frames.length - 1, value: 0, ariaLabel: "Frame", hidden: frames.length === 1 });
    const repaint = () => {
      const [index, url] = frames[slider.value];
      paint(canvas, url, input, layers, input.fps ? index / input.fps : 0);
    };
    painters.set(canvas, repaint);
    resizes.observe(canvas);
    if (frames.length === 1) return;
    const timer = setInterval(() => {
      slider.value = (slider.valueAsNumber + 1) % frames.length;
      repaint();
    }, FRAME_MS);
    timers.push(timer);
    slider.oninput = () => {
      clearInterval(timer);
      repaint();
    };
  }

  function maskLabels(layers, mask) {
    const maskShape = (shape) => ({ ...shape, label: mask(shape.label ?? "") });
    return layers.map((layer) => ({ ...layer, shapes: layer.shapes.map(maskShape) }));
  }

  function addText(parent, cell, mask) {
    const template = document.createElement("template");
    template.innerHTML = cell.html; // It was escaped when the report was written.
    const source = template.content.querySelector(".reading-text") ?? template.content;
    const text = add(parent, "div", { className: "prose-text", dir: "auto" });
    text.append(...source.childNodes);
    for (const button of text.querySelectorAll(".copy")) button.remove();
    // A link's address could name the model's maker, and a highlight is a rule's opinion of the answer.
    for (const wrapper of text.querySelectorAll("a, mark, strong, em")) wrapper.replaceWith(...wrapper.childNodes);
    for (const titled of text.querySelectorAll("[title]")) titled.removeAttribute("title");
    text.normalize();
    const walker = document.createTreeWalker(text, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) walker.currentNode.data = mask(walker.currentNode.data);
    if (cell.incomplete || cell.facts.includes("cut off")) add(parent, "p", { className: "hint", textContent: "This answer was cut off." });
  }

  function clear(stage) {
    timers.forEach(clearInterval);
    timers = [];
    resizes.disconnect();
    painters.clear();
    stage.replaceChildren();
  }

  // `names` is the pattern of the names that the models could give themselves.
  function draw(stage, answerIds, names) {
    clear(stage);
    const mask = (text) => (names ? text.replace(new RegExp(names, "gi"), "[name]") : text);
    const { row } = answers.get(answerIds[0]);
    const cells = answerIds.map((id) => answers.get(id).cell);
    const pictures = listPictures(row);
    const hasMarks = cells.some((cell) => pictures.some((_, input) => listMarkLayers(row, cell, input).length));

    // If either answer marks something, each gets the pictures to itself.
    const gallery = add(stage, "div", { className: "gallery" });
    for (const cell of hasMarks ? cells : cells.slice(0, 1)) {
      const group = add(gallery, "div");
      group.style.setProperty("--across", Math.ceil(Math.sqrt(pictures.length)));
      pictures.forEach((pictureId, input) => {
        addFigure(group, pictureId, describeInput(cells, input), maskLabels(listMarkLayers(row, cell, input), mask));
      });
    }
    add(stage, "p", { className: "question", dir: "auto", textContent: row.prompt });
    cells.forEach((cell, side) => {
      const ariaLabel = side ? "Right answer" : "Left answer";
      addText(add(stage, "section", { className: "reply", tabIndex: 0, ariaLabel }), cell, mask);
    });
  }

  function preload([answerId]) {
    for (const pictureId of listPictures(answers.get(answerId).row).filter(Boolean)) {
      Pictures.get(Object.values(block(pictureId))[0]);
    }
  }

  return { canDraw: (answerIds) => answerIds.every((id) => answers.has(id)), clear, draw, preload };
}
