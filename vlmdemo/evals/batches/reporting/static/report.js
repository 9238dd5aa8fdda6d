// The report's grid. Rows are built as they are scrolled to.
(() => {
  const NO_COMMAND = "No command repeats this answer alone: a picture stands inside its text, and vlmdemo ask puts pictures first.";
  const MAX_THUMBNAILS = 4;
  const MARKED_PICTURE_SIDE = 240;
  const COLUMN_COLOURS = ["#e69f00", "#56b4e9", "#cc79a7", "#f0e442", "#d55e00", "#0072b2"];
  const block = (id) => JSON.parse(document.getElementById(id).textContent);
  const { columns, rows, familyNames } = block("rows");
  const arePages = rows.some((row) => row.isPage); // that were converted to Markdown
  const STEP = arePages ? 4 : 20;
  const [form, body, more] = ["#controls", "#grid tbody", "#more"].map((name) => document.querySelector(name));
  const add = (parent, tag, properties = {}) => parent.appendChild(Object.assign(document.createElement(tag), properties));
  const count = (row, test) => row.cells.filter((cell) => cell && test(cell)).length;
  const grading = Grading(block("grades"), form, body, { add, extend });
  Voting(rows, familyNames, { add, block });
  const wrong = (row) => count(row, (cell) => (grading.score(cell) ?? 1) < 1);
  const words = (html) => new DOMParser().parseFromString(html, "text/html").body.textContent;

  const filters = {
    all: () => true,
    disagree: (row) => row.answers > 1,
    wrong,
    failed: (row) => count(row, (cell) => cell.error),
    incomplete: (row) => count(row, (cell) => cell.incomplete),
    unsure: (row) => count(row, grading.isUnsure),
    unscored: (row) => count(row, (cell) => !cell.error && (grading.score(cell) === null || grading.isUnsure(cell))),
  };
  const keys = {
    unsure: (row) => (count(row, grading.isUnsure) ? 0 : 1),
    reference: (row) => -row.disagreement,
    order: () => 0,
    file: (row) => row.file,
    prompt: (row) => row.prompt,
    answers: (row) => -row.answers,
    wrong: (row) => -wrong(row),
    seconds: (row) => -row.cells.reduce((sum, cell) => sum + (cell?.seconds ?? 0), 0),
  };
  const titles = () => (grading.blind() ? columns.map((_, at) => `Answer ${at + 1}`) : columns);
  let shown = [];

  const picturesOf = (row) => [row.picture, ...(row.morePictures ?? [])];

  // Returns the scene, the marks, the notes, the picture and the number of each of a cell's inputs that can be drawn.
  function drawingsOf(row, cell) {
    const pictures = picturesOf(row).slice(cell.firstInput);
    const drawings = [cell, ...(cell.moreDrawings ?? [])].map(({ scene, marks, notes }, at) => ({ scene, marks, notes, picture: pictures[at], input: (cell.firstInput ?? 0) + at }));
    return drawings.filter((drawing) => drawing.scene && drawing.picture);
  }

  function sceneOf(row, drawing, title) {
    const [tiles, pictures] = [block(drawing.scene), block(drawing.picture)];
    return { ...tiles, title, name: row.file, input: drawing.picture, view: pictures, small: pictures, layers: [...tiles.layers, ...drawing.marks] };
  }

  const isExpected = (layer) => layer.name === "Expected";
  const hasOwnMarks = (drawing) => drawing.marks.some((layer) => !isExpected(layer) && layer.shapes.length);
  const hasRivalMarks = (row) => !row.isPage && row.cells.filter((cell) => cell && drawingsOf(row, cell).some(hasOwnMarks)).length > 1;
  const colourAt = (position) => COLUMN_COLOURS[position % COLUMN_COLOURS.length];
  const recolour = (layer, colour) => ({ ...layer, colour, shapes: layer.shapes.map((shape) => ({ ...shape, colour })) });

  // Returns the time, in seconds, at which the first of these marks shows on a clip, or undefined if none has a time.
  function findMarkedTime(layers) {
    const mark = layers.flatMap((layer) => layer.shapes).find((shape) => shape.span && "mark" in shape);
    return mark && (mark.times?.at(-1) ?? (mark.span[0] + mark.span[1]) / 2);
  }

  // Returns a scene with the expected marks on a picture or clip, and each column's in its colour, or null if it has none.
  function combineMarks(row, picture, hiddenColumns) {
    const drawings = grading.order(row).map((at) => {
      const cell = row.cells[at];
      return cell && drawingsOf(row, cell).find((each) => each.picture === picture && each.marks.length);
    });
    const first = drawings.find(Boolean);
    if (!first) return null;
    const layers = drawings.flatMap((drawing, position) => {
      if (!drawing || hiddenColumns.has(position)) return [];
      return drawing.marks.filter((layer) => !isExpected(layer)).map((layer) => recolour(layer, colourAt(position)));
    });
    const scene = { ...sceneOf(row, first, ""), layers: [...first.marks.filter(isExpected), ...layers] };
    if (scene.frames) scene.frames = Object.keys(scene.view).map(Number); // those of all the columns
    return scene;
  }

  // Adds a picture to a row's head, and returns a function that draws its marks again, on a clip at any new time.
  function addPicture(parent, row, picture, hiddenColumns) {
    const scene = combineMarks(row, picture, hiddenColumns);
    if (!scene) {
      add(parent, "img", { src: block(picture)[0], alt: "" });
      return () => {};
    }
    const frame = scene.frames ? add(parent, "div") : parent;
    const canvas = add(frame, "canvas", { className: "sketch" });
    const clock = scene.frames && add(frame, "p", { className: "hint clock" });
    let shownTime = findMarkedTime(scene.layers) ?? 0;
    let drawn = Promise.resolve(); // A frame that loads slowly must not be painted over a later one.
    function draw(time = shownTime) {
      shownTime = time;
      if (clock) clock.textContent = `At ${time.toFixed(1)} s`;
      drawn = drawn.then(() => sketch(canvas, combineMarks(row, picture, hiddenColumns), time));
    }
    draw();
    return draw;
  }

  // Adds the legend of a column's marks, which also shows and hides them on the row's pictures.
  // Each column may have marked another frame of a clip, so a button turns the clip to that frame.
  function addMarksSwitch(place, drawings, position, hiddenColumns, redraws) {
    const legend = document.createElement("div");
    const label = add(legend, "label", { className: "own-marks" });
    const box = add(label, "input", { type: "checkbox", checked: true });
    add(label, "i").style.background = colourAt(position);
    label.append("Its marks");
    box.onchange = () => {
      if (box.checked) hiddenColumns.delete(position);
      else hiddenColumns.add(position);
      for (const redraw of redraws.values()) redraw();
    };
    for (const drawing of drawings) {
      const time = findMarkedTime(drawing.marks);
      if (time === undefined) continue;
      add(legend, "button", { type: "button", className: "seek", textContent: `Show at ${time.toFixed(1)} s` }).onclick = () => {
        if (!box.checked) box.click();
        redraws.get(drawing.picture)(time);
      };
    }
    place.prepend(legend);
  }

  async function sketch(canvas, scene, time) {
    const [width, height] = scene.canvas.map((side) => Math.max(8, (side * MARKED_PICTURE_SIDE) / Math.max(...scene.canvas)));
    Object.assign(canvas, { width: 2 * width, height: 2 * height, style: `width:${width}px` });
    const away = (index) => Math.abs(index - time * scene.fps);
    const picture = Pictures.get(scene.view[scene.frames?.reduce((best, index) => (away(index) < away(best) ? index : best)) ?? 0]);
    await picture.settled;
    const { x, y } = Paint.fit(scene, [canvas.width, canvas.height]);
    Paint.scene(canvas.getContext("2d"), scene, picture.image, { x, y, unit: 2, time, group: 0, isOn: (layer) => layer.on, lit: new Set(), bare: true });
  }

  // Returns the ways to draw an opened row's pictures: with all the columns' marks, or with one column's tiles and marks.
  // A view has a scene for each of the row's inputs, or none for one that its column did not get.
  // Where several columns have marks, a colour stands for a column in every view. Otherwise it stands for a label.
  function listViews(row) {
    const isCompared = hasRivalMarks(row);
    const views = row.cells.flatMap((cell, at) => {
      const drawings = cell ? drawingsOf(row, cell) : [];
      const scenes = [];
      for (const drawing of drawings) {
        const marks = drawing.marks.map((layer) => (isCompared && !isExpected(layer) ? recolour(layer, colourAt(at)) : layer));
        scenes[drawing.input] = { ...sceneOf(row, { ...drawing, marks }, columns[at]), moment: findMarkedTime(marks) };
      }
      return drawings.length ? { name: columns[at], column: at, scenes, hasMarks: drawings.some(hasOwnMarks) } : [];
    });
    if (row.isPage) return views.length ? [...views, { name: "Page checks", scenes: [] }] : [];
    if (!isCompared) return views;
    const scenes = picturesOf(row).map((picture, input) => {
      const unmarked = views.map((view) => view.scenes[input]).find(Boolean);
      return combineMarks(row, picture, new Set()) ?? (unmarked && { ...unmarked, title: "", layers: [] });
    });
    return [{ name: "All marks", scenes }, ...views];
  }

  // Fills a panel with one viewer for each of an opened row's pictures, under a choice of the views.
  function fillViewers(panel, line, row, views) {
    const choices = add(panel, "div", { className: "views", role: "radiogroup", ariaLabel: "Whose tiles and marks to show", hidden: views.length < 2 });
    const strip = add(panel, "div", { className: "viewers" });
    const viewers = picturesOf(row).map(() => document.createElement("vlm-viewer"));
    let chosen;

    function show(view) {
      if (view === chosen) return;
      chosen = view;
      view.radio.checked = true;
      line.classList.toggle("has-viewer", view.scenes.length > 0);
      viewers.forEach((viewer, input) => {
        const scene = view.scenes[input];
        viewer.hidden = !scene;
        if (!scene) return;
        viewer.toggleAttribute("brief", "frames" in scene);
        viewer.setAttribute("scene", JSON.stringify(scene));
      });
    }

    for (const view of views) {
      const label = add(choices, "label");
      view.radio = add(label, "input", { type: "radio", name: `view-${rows.indexOf(row)}`, onchange: () => show(view) });
      if (view.hasMarks && !("column" in views[0])) add(label, "i").style.background = colourAt(view.column);
      label.append(view.name);
    }
    strip.append(...viewers);
    show(views[0]);

    // A mention and its marks light each other up while its column is shown, and a click on it shows its column.
    const places = line.querySelectorAll("td[data-column]");
    for (const view of views.filter((each) => each.hasMarks)) {
      Mentions.listen(places[view.column], (mention, isClick) => {
        if (isClick) show(view);
        return view === chosen ? viewers.filter((viewer) => !viewer.hidden) : [];
      });
    }
    panel.addEventListener("mark", ({ detail }) => Mentions.light(places[chosen.column], detail));
  }

  function fillFields(table, fields) {
    for (const { name, given, expected, right, unsure } of fields) {
      const line = table.insertRow();
      add(line, "th", { scope: "row", textContent: name });
      const value = add(line, "td", { dir: "auto", title: given, textContent: given.length > 80 ? `${given.slice(0, 80)}…` : given || "–" });
      // Even a blind grader must know which fields a grade is about.
      if (right === undefined || (grading.blind() && !unsure)) continue;
      const [className, textContent] = unsure ? ["unsure", "? "] : right ? ["good", "✓ "] : ["bad", "✗ "];
      value.prepend(Object.assign(document.createElement("b"), { className, textContent }));
      if (!right || unsure) add(value, "small", { className: "hint", textContent: expected ? `expected ${expected}` : "not expected" });
    }
  }

  // Shows what was found against the reference, and then the result. `sharePage` takes its page away.
  function fillPage(reply, cell) {
    if (!grading.blind()) {
      add(reply, "p", { textContent: cell.figures.join(" · ") });
      const list = add(reply, "ul", { className: cell.figures.length ? "findings" : "findings hint" });
      for (const textContent of cell.findings) add(list, "li", { textContent });
    }
    const template = Object.assign(document.createElement("template"), { innerHTML: cell.html }); // escaped when the report was written
    reply.append(...template.content.querySelectorAll(".reading-page, .reading-text, .reading-notes"));
  }

  // Moves a converted page to its row's head, with the boxes of all the columns. Those of one show at a time: the column
  // that was last pointed at. The row becomes one reading view, in which each column's blocks have numbers of their own.
  function sharePage(line, head, row) {
    line.classList.add("reading");
    const columnPages = [...line.querySelectorAll(".reading-page")].map((page) => {
      const place = page.closest("td");
      for (const part of place.querySelectorAll("[data-block]")) part.dataset.block = `${place.cellIndex}:${part.dataset.block}`;
      page.remove();
      return { page, place, boxes: [...page.querySelectorAll(".reading-sheet > i")] };
    });
    if (!row.picture || !columnPages.length) return;
    line.classList.add("has-page");
    const bar = add(head, "div", { className: "page-caption" });
    const caption = add(bar, "span", { className: "hint" });
    add(bar, "button", { type: "button", className: "reading-zoom", textContent: "Enlarge the page", ariaPressed: line.matches(".enlarged") });
    const sheet = head.appendChild(columnPages[0].page).querySelector(".reading-sheet");
    sheet.append(...columnPages.flatMap(({ boxes }) => boxes));
    Object.assign(sheet.querySelector("img"), { src: block(row.picture)[0], alt: "The page" });

    function showBoxes(chosen) {
      if (chosen.place.matches(".on-page")) return;
      for (const each of columnPages) {
        each.place.classList.toggle("on-page", each === chosen);
        for (const box of each.boxes) box.hidden = each !== chosen;
      }
      const hasLostText = chosen.boxes.some((box) => box.matches(".reading-lost"));
      const marks = hasLostText ? "Marked: the text lost by" : chosen.boxes.length ? "Linked to the blocks of" : "No boxes from";
      caption.textContent = `${marks} ${chosen.place.dataset.column}`;
    }
    for (const each of columnPages) {
      for (const name of ["pointermove", "pointerdown", "focusin"]) each.place.addEventListener(name, () => showBoxes(each));
    }
    showBoxes(columnPages.find(({ boxes }) => boxes.length) ?? columnPages[0]);
  }

  // Shows how an answer stands to the reference column's.
  function fillAgreement(place, { label, style, differences }) {
    add(place, "b", { className: style, textContent: label });
    for (const textContent of differences) add(place, "p", { className: "hint", dir: "auto", textContent });
  }

  function fillCell(place, row, cell, open) {
    if (!cell) return add(place, "p", { className: "hint", textContent: "Not run yet" });
    // An error may name its model.
    if (cell.error) return add(place, "p", { className: "problem", textContent: grading.blind() ? "No answer" : cell.error });
    const [reply, drawings] = [add(place, "div", { className: "reply" }), drawingsOf(row, cell)];
    grading.attach(place, add(reply, "div", { className: "ruling" }), cell);
    if (cell.agreement && !grading.blind()) fillAgreement(add(reply, "div", { className: "agreement" }), cell.agreement);
    if (cell.incomplete) add(reply, "p", { className: "problem", textContent: "Incomplete: what was cut is left out." });
    if (row.isPage) fillPage(reply, cell);
    else if (cell.fields.length && !open) fillFields(add(reply, "table", { className: "fields" }), cell.fields);
    else add(reply, "div", { className: "prose-text", innerHTML: cell.html }); // escaped when the report was written
    if (grading.blind()) return;
    add(reply, "p", { className: "hint", textContent: cell.facts.join(" · ") });
    if (!open) return;
    for (const drawing of drawings) add(reply, "p", { className: "hint", textContent: block(drawing.notes).join(" ") });
    if (cell.command) add(reply, "pre", { className: "verbatim", textContent: cell.command });
    else add(reply, "p", { className: "hint", textContent: NO_COMMAND });
    add(reply, "p", { className: "hint", textContent: block(cell.made) });
  }

  function fillRow(line, row, open) {
    line.replaceChildren();
    line.classList.toggle("open", open);
    line.classList.remove("has-viewer");
    const views = open ? listViews(row) : [];
    const head = add(line, "th", { scope: "row" });
    const pictures = row.isPage || views.length ? [] : picturesOf(row).filter(Boolean);
    // A blind grader cannot open a row, and so needs all its pictures here.
    const hiddenColumns = new Set(); // The positions of those whose marks are switched off.
    const thumbnails = pictures.filter((picture, at) => grading.blind() || at < MAX_THUMBNAILS || combineMarks(row, picture, hiddenColumns));
    const strip = pictures.length > 1 ? add(head, "div", { className: "thumbnails" }) : head;
    const redraws = new Map(thumbnails.map((picture) => [picture, addPicture(strip, row, picture, hiddenColumns)]));
    if (thumbnails.length < pictures.length) add(strip, "span", { className: "hint", textContent: `and ${pictures.length - thumbnails.length} more` });
    add(head, "b", { textContent: row.file });
    add(head, "p", { dir: "auto", textContent: row.prompt });
    if (row.expected) add(head, "p", { className: "hint", textContent: `Expected: ${row.expected}` });
    const button = add(head, "button", { type: "button", textContent: open ? "Close" : "Tiles, marks and command", ariaExpanded: open });
    button.hidden = grading.blind() || !count(row, (cell) => !cell.error);
    const panel = views.length && (row.isPage ? add(head, "div") : add(line, "td"));
    grading.order(row).forEach((at, position) => {
      const place = add(line, "td");
      place.dataset.column = titles()[position];
      fillCell(place, row, row.cells[at], open);
      for (const mention of !open || hasRivalMarks(row) ? place.querySelectorAll(".mention") : []) mention.style.setProperty("--paint", colourAt(position));
      const drawings = row.cells[at] && !row.isPage && !open ? drawingsOf(row, row.cells[at]) : [];
      if (drawings.some(hasOwnMarks)) addMarksSwitch(place, drawings, position, hiddenColumns, redraws);
    });
    if (row.isPage) sharePage(line, head, row);
    if (panel) fillViewers(Object.assign(panel, { className: "panel" }), line, row, views);
    line.onclick = ({ target }) => {
      if (target.closest(".reading-page, .panel")) return;
      if (grading.blind()) target.matches("th img") && target.classList.toggle("large");
      else if (target === button || target.matches(".sketch, th img")) fillRow(line, row, !open).focus({ preventScroll: true });
    };
    return button;
  }

  function extend() {
    for (const row of shown.slice(body.rows.length, body.rows.length + STEP)) fillRow(body.insertRow(), row, false);
    more.hidden = body.rows.length >= shown.length;
  }

  function choose() {
    const [wanted, key] = [form.search.value.trim().toLowerCase(), keys[form.sort.value]];
    const text = (row) => (row.text ??= [row.file, row.prompt, row.expected, ...row.cells.map((cell) => cell?.error ?? words(cell?.html ?? ""))].join("\n").toLowerCase());
    shown = rows.filter((row) => filters[form.show.value](row) && (!wanted || text(row).includes(wanted)));
    shown.sort((one, other) => (typeof key(one) === "string" ? key(one).localeCompare(key(other), "en", { numeric: true }) : key(one) - key(other)));
    form.querySelector("output").textContent = `${shown.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} rows`;
    head.replaceChildren();
    for (const title of ["Input", ...titles()]) add(head, "th", { scope: "col", textContent: title });
    body.replaceChildren();
    extend();
  }

  const head = document.querySelector("#grid thead").insertRow();
  columns.forEach((title, at) => {
    keys[at] = (row) => (row.cells[at] && grading.score(row.cells[at])) ?? 2;
    if (arePages || rows.some((row) => row.expected)) form.sort.add(new Option(`wrong first in ${title}`, at));
  });
  if (!rows.some((row) => count(row, (cell) => cell.unsure))) {
    for (const option of form.querySelectorAll('option[value="unsure"]')) option.remove();
  }
  if (rows.some((row) => "disagreement" in row)) form.sort.add(new Option("disagreement with the reference", "reference", true, true), 0);
  document.querySelector("#grid").className = arePages ? "pages" : "columns";
  document.querySelector("#grid").style.setProperty("--columns", columns.length);
  Object.assign(form, { oninput: ({ target }) => (choose(), grading.changed(target)), onsubmit: () => false });
  more.onclick = extend;
  new IntersectionObserver(([{ isIntersecting }]) => isIntersecting && extend()).observe(more);
  choose();
})();
