// <vlm-viewer scene="{JSON}" link="name">: a picture or clip with its layers, to zoom, pan and save.
// Viewers with the same `link` share their zoom, pointer, time, layers and region. Setting `scene` again keeps all of those.
class Viewer extends HTMLElement {
  static observedAttributes = ["scene"];
  static #FRAME = `
    <div class="stage" tabindex="0" role="img"><canvas></canvas><p class="status" role="status"></p></div>
    <div class="player" hidden>
      <button type="button"></button><input type="range" min="0" step="any" aria-label="Time"><output></output>
      <ol tabindex="0" aria-label="The frames that the model gets"></ol>
    </div>
    ${RegionPicker.FRAME}
    <p class="readout"></p>
    <div class="bar">
      <div class="legend" role="group" aria-label="Layers"></div>
      <div class="tools">
        <button type="button" data-tool="region" title="Ask about a part: drag a box, take what is in view, or click a mark">Region</button>
        <button type="button" data-tool="out" aria-label="Zoom out" title="Zoom out (-)">−</button>
        <button type="button" data-tool="in" aria-label="Zoom in" title="Zoom in (+, a double click, or Ctrl and the wheel)">+</button>
        <button type="button" data-tool="fit" title="Show the whole picture (0)">Fit</button>
        <button type="button" data-tool="full" aria-label="Full screen" title="Full screen">⤢</button>
        <button type="button" data-tool="save" aria-label="Download PNG" title="Download this view as a PNG">PNG</button>
      </div>
    </div>`;

  #zoom = 1;
  #centre = [0.5, 0.5]; // in shares of the picture without its padding, which differs between linked viewers
  #probe = null; // in original pixels
  #switched = new Map(); // layers that the user has turned on or off, by name
  #lit = new Set();
  #pointers = new Map();
  #pressed = null; // where a pointer went down, until it has moved too far for a click
  #given = null; // the scene as it came, where `scene` may have the tiles of a region that is being chosen
  #due = false;
  #last = null; // the picture last drawn, which stays until the next has come

  connectedCallback() {
    if (!this.stage) this.#build();
    this.attributeChangedCallback();
  }

  disconnectedCallback() {
    if (!this.isConnected) this.player?.reset();
  }

  attributeChangedCallback() {
    if (!this.stage || !this.hasAttribute("scene")) return;
    const [before, scene] = [this.#given, (this.scene = this.#given = JSON.parse(this.getAttribute("scene")))];
    const fresh = before?.input !== scene.input;
    if (fresh) [this.#zoom, this.#centre, this.#probe, this.#last] = [1, [0.5, 0.5], null, null];
    if (fresh || before.plan !== scene.plan) this.picker.set(fresh ? null : this.picker.choice);
    if (!before) this.#joinLinked();
    this.stage.style.aspectRatio = Math.max(0.62, Math.min(scene.canvas[0] / scene.canvas[1], 3));
    this.stage.ariaLabel = `${scene.name}, with ${scene.layers.map((layer) => layer.name).join(", ")}`;
    this.querySelector("[data-tool=region]").hidden = !scene.key;
    this.showScene();
    if (scene.region?.span && String(before?.region?.span) !== String(scene.region.span)) this.player.seek(scene.region.span[0]);
    // Open on the first mark of a clip, or on the moment that the scene asks for.
    const moment = (drawn) => drawn?.moment ?? drawn?.layers.flatMap((layer) => layer.shapes).find((shape) => shape.span && "mark" in shape);
    const [was, is] = [moment(fresh ? null : before), moment(scene)];
    if (typeof is === "number" ? is !== was : is && !was) this.player.seek(is.span ? Viewer.#timeOf(is) : is);
  }

  showScene() {
    const [given, { choice, planned }] = [this.#given, this.picker];
    const marks = given.layers.filter((layer) => layer.marks || layer.swatch === "labels");
    const chosen = choice?.box || choice?.span ? { ...planned?.scene, canvas: given.canvas, origin: given.origin, region: choice } : null;
    this.scene = chosen ? { ...given, ...chosen, layers: [...(chosen.layers ?? []), ...marks] } : given;
    this.player.show(this.scene);
    // The legend stays as it was, or the picture would move under the pointer.
    this.#fillLegend();
  }

  get zoomed() {
    return this.#zoom > 1;
  }

  // The box of the original that can be seen.
  get inView() {
    return [[0, 0], this.#room].flatMap((spot) => this.#original(spot).map((at, axis) => Math.round(Math.max(0, Math.min(at, this.scene.size[axis])))));
  }

  isOn = (layer) => this.#switched.get(layer.name) ?? layer.on;

  // Apply a change here and in every linked viewer.
  share(change) {
    for (const viewer of this.#linked) viewer.#apply(change);
  }

  // This viewer, and those with its link that show the same input.
  get #linked() {
    const link = this.getAttribute("link");
    const group = link ? [...document.querySelectorAll("vlm-viewer")].filter((each) => each.getAttribute("link") === link) : [this];
    return group.filter((each) => each === this || each.scene?.input === this.scene.input);
  }

  // A viewer that comes later than the others takes over their zoom and layers.
  #joinLinked() {
    const other = this.#linked.find((each) => each !== this);
    if (other) [this.#zoom, this.#centre, this.#switched] = [other.#zoom, other.#centre, new Map(other.#switched)];
  }

  // Bring some marks forward; with `visit`, go to where and when they are.
  light(marks, visit = false) {
    const shapes = this.scene.layers.flatMap((layer) => layer.shapes).filter((shape) => marks.includes(shape.mark));
    this.#lit = new Set(shapes.length ? marks : []);
    if (visit && shapes.length) {
      const times = shapes.filter((shape) => shape.span).map(Viewer.#timeOf).sort((one, other) => one - other);
      this.#apply({ zoom: 1, time: times.find((time) => time > this.player.time + 0.01) ?? times[0] });
      this.scrollIntoView({ block: "nearest", behavior: "smooth" });
    }
    this.redraw();
  }

  keep(entry) {
    if (entry.ready) this.#last = entry.image;
  }

  redraw = () => {
    if (this.#due) return;
    this.#due = true;
    requestAnimationFrame(() => ((this.#due = false), this.scene && this.#draw()));
  };

  static #timeOf = (shape) => shape.times?.[0] ?? (shape.span[0] + shape.span[1]) / 2;

  #apply({ zoom, centre, probe, time, layer, playing, choice }) {
    if (zoom) this.#zoom = zoom;
    if (centre) this.#centre = centre;
    if (probe !== undefined) this.#probe = probe;
    if (time !== undefined && this.scene.frames) this.player.seek(time);
    if (playing !== undefined && this.scene.frames) playing ? this.player.play() : this.player.pause();
    if (layer) this.#switched.set(...layer), this.#fillLegend();
    if (choice !== undefined && this.scene.key) this.picker.set(choice), this.showScene();
    this.redraw();
  }

  #build() {
    this.innerHTML = Viewer.#FRAME;
    [this.stage, this.canvas, this.legend] = [".stage", "canvas", ".legend"].map((name) => this.querySelector(name));
    this.player = new Player(this, this.querySelector(".player"));
    this.picker = new RegionPicker(this, this.querySelector(".region"));
    this.querySelector("[data-tool=full]").hidden = !document.fullscreenEnabled;
    new ResizeObserver(this.redraw).observe(this.stage);
    const tools = {
      region: (event) => (this.picker.choice ? this.picker.cancel() : this.picker.start(!event.detail)),
      in: () => this.#zoomBy(2),
      out: () => this.#zoomBy(0.5),
      fit: () => this.share({ zoom: 1 }),
      full: () => (document.fullscreenElement ? document.exitFullscreen() : this.requestFullscreen()),
      save: () => this.#save(),
    };
    this.addEventListener("click", (event) => {
      const { tool, layer } = event.target.closest("button")?.dataset ?? {};
      if (tool) tools[tool](event);
      if (layer) this.share({ layer: [this.#given.layers[layer].name, !this.isOn(this.#given.layers[layer])] });
    });
    const on = (name, handle) => this.stage.addEventListener(name, handle, { passive: false });
    on("dblclick", (event) => {
      if (this.#markAt(this.#within(event))) this.picker.cancel(); // which its first click took
      this.#zoomBy(event.shiftKey ? 0.5 : 2, this.#within(event));
    });
    on("wheel", (event) => {
      // The wheel scrolls the page, unless the user has turned to this viewer.
      if (!(event.ctrlKey || event.metaKey || document.fullscreenElement || this.stage.matches(":focus"))) return;
      event.preventDefault();
      this.#zoomBy(2 ** Math.max(-0.5, Math.min(-event.deltaY / (event.ctrlKey ? 60 : 240), 0.5)), this.#within(event));
    });
    on("pointerdown", (event) => {
      const at = this.#within(event);
      this.stage.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, at);
      this.#point(at);
      this.#pressed = this.#pointers.size === 1 && !event.button ? at : null;
      // Otherwise a drag pans a zoomed picture, and a finger scrolls the page.
      const draws = this.picker.choice || event.shiftKey || (!this.zoomed && event.pointerType !== "touch");
      if (this.#pressed && draws && this.scene.key) this.picker.press(this.#original(at), (event.pointerType === "touch" ? 20 : 9) * this.#pixel, this.#markAt(at));
      else this.picker.release();
    });
    on("pointermove", (event) => this.#move(event));
    for (const name of ["pointerup", "pointercancel"]) {
      on(name, (event) => {
        const clicked = name === "pointerup" && this.#pressed && this.scene.key && this.#markAt(this.#pressed);
        this.#pointers.delete(event.pointerId);
        this.#pressed = null;
        this.picker.release();
        if (clicked) this.picker.take(clicked);
      });
    }
    on("pointerleave", (event) => event.pointerType === "mouse" && (this.#point(null), this.picker.choice || this.stage.blur()));
    on("keydown", (event) => {
      if (!(event.ctrlKey || event.metaKey) && this.picker.key(event)) return event.preventDefault();
      const tool = { "+": "in", "=": "in", "-": "out", 0: "fit" }[event.key];
      const step = { ArrowLeft: [40, 0], ArrowRight: [-40, 0], ArrowUp: [0, 40], ArrowDown: [0, -40] }[event.key];
      if (event.ctrlKey || event.metaKey || !(tool || step)) return;
      event.preventDefault();
      tool ? tools[tool]() : this.#pan(step);
      this.#point(this.#room.map((side) => side / 2));
    });
  }

  get #room() {
    return [this.stage.clientWidth, this.stage.clientHeight];
  }

  // The picture's size on screen, and its top left corner. A sliver is thickened, so that there is something to see.
  #place(zoom = this.#zoom) {
    const [room, { canvas }] = [this.#room, this.scene];
    const fit = Math.min(room[0] / canvas[0], room[1] / canvas[1]);
    const size = canvas.map((side) => Math.max(side * fit * zoom, 12));
    // The margin beside the fitted picture may stay, so that a spot keeps its place while it is zoomed in on.
    const corner = size.map((side, axis) => {
      const margin = (room[axis] - Math.max(canvas[axis] * fit, 12)) / 2;
      const centre = (this.#centre[axis] * this.scene.size[axis] - Paint.origin(this.scene)[axis]) / canvas[axis];
      return Math.min(margin, Math.max(room[axis] / 2 - centre * side, room[axis] - margin - side));
    });
    return { size, corner, fit };
  }

  #within(event) {
    const { left, top } = this.canvas.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  #original(spot) {
    const { size, corner } = this.#place();
    return this.#fromShares(spot.map((at, axis) => (at - corner[axis]) / size[axis]));
  }

  // From shares of the drawing to original pixels.
  #fromShares(shares) {
    return shares.map((share, axis) => Paint.origin(this.scene)[axis] + share * this.scene.canvas[axis]);
  }

  // From shares of the drawing to those of the picture.
  #toCentre(shares) {
    return this.#fromShares(shares).map((at, axis) => at / this.scene.size[axis]);
  }

  // Original pixels to one on the screen.
  get #pixel() {
    return this.scene.canvas[0] / this.#place().size[0];
  }

  #markAt(spot) {
    return Paint.markAt(this.scene, this.#original(spot), 8 * this.#pixel, { isOn: this.isOn, time: this.player.shownTime });
  }

  #zoomBy(factor, about = this.#room.map((side) => side / 2)) {
    const { size, corner, fit } = this.#place();
    const zoom = Math.max(1, Math.min(this.#zoom * factor, Math.max(8, 24 / fit)));
    const after = this.#place(zoom).size;
    const centre = about.map((at, axis) => (at - corner[axis]) / size[axis] + (this.#room[axis] / 2 - at) / after[axis]);
    this.share({ zoom, centre: this.#toCentre(centre) });
  }

  #pan(step) {
    const { size, corner } = this.#place();
    this.share({ centre: this.#toCentre(step.map((by, axis) => (this.#room[axis] / 2 - corner[axis] - by) / size[axis])) });
  }

  #move(event) {
    const [at, before] = [this.#within(event), this.#pointers.get(event.pointerId)];
    if (!before) return this.#point(at);
    const other = [...this.#pointers].find(([id]) => id !== event.pointerId)?.[1];
    const apart = (spot) => Math.hypot(spot[0] - other[0], spot[1] - other[1]) || 1;
    if (this.#pressed && Math.hypot(at[0] - this.#pressed[0], at[1] - this.#pressed[1]) < 5) return;
    this.#pressed = null;
    if (other) this.#zoomBy(apart(at) / apart(before), other);
    else if (!this.picker.drag(this.#original(at))) this.#pan([at[0] - before[0], at[1] - before[1]]);
    this.#pointers.set(event.pointerId, at);
  }

  #point(spot) {
    this.share({ probe: spot && this.#original(spot) });
    this.dispatchEvent(new CustomEvent("mark", { bubbles: true, detail: spot ? this.#markAt(spot)?.mark : undefined }));
  }

  // Returns the pictures that it still waits for, or that failed.
  #paint(pen, corner, size, unit, whole = this.#zoom > 1) {
    const [{ scene, player }, missing] = [this, []];
    const load = (url) => {
      const entry = Pictures.get(url);
      return entry.ready ? entry.image : void missing.push(entry);
    };
    const view = {
      ...Paint.fit(scene, size, corner),
      time: player.shownTime,
      frame: player.frame,
      group: Math.floor(player.frame / (scene.perGroup ?? 1)),
      zoom: this.#zoom,
      ...{ unit, load, isOn: this.isOn, lit: this.#lit },
    };
    const index = player.picture ? null : player.index;
    const still = (source) => source && load(Paint.address(source, index));
    const usual = player.picture || still(scene.view);
    const picture = (usual && whole && !player.playing && still(scene.full)) || usual || this.#last;
    Paint.scene(pen, scene, (this.#last = picture), view);
    return { view, missing };
  }

  #draw() {
    const [room, { size, corner }] = [this.#room, this.#place()];
    // Out of sight, nothing is drawn or fetched.
    if (!room[0]) return;
    Object.assign(this.canvas, { width: room[0] * devicePixelRatio, height: room[1] * devicePixelRatio });
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const { view, missing } = this.#paint(pen, corner, size, 2, this.#zoom > 1 || Boolean(document.fullscreenElement));
    for (const entry of missing.filter((each) => !each.problem)) entry.settled.then(this.redraw);
    this.querySelector(".status").textContent = missing.find((each) => each.problem)?.problem ?? (missing.length && !this.player.playing ? "Loading…" : "");
    this.ariaBusy = missing.some((each) => !each.problem);
    this.classList.toggle("zoomed", this.#zoom > 1);
    const tokens = this.#probe ? Paint.tokensAt(this.scene, this.#probe, view.group) : [];
    const gridShows = this.scene.layers.some((layer) => layer.swatch === "grid" && (layer.on || this.isOn(layer)));
    if (gridShows && !this.picker.choice) Paint.outlineTokens(pen, tokens, view);
    this.classList.toggle("choosing", Boolean(this.picker.choice));
    this.querySelector("[data-tool=region]").ariaPressed = Boolean(this.picker.choice);
    this.picker.draw(pen, view);
    this.#read(tokens);
    this.player.draw();
  }

  #read(tokens) {
    const show = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
    const lines = tokens.map(({ name, number, points: [[left, top], [right, bottom]] }) => {
      const [width, height] = [right - left, bottom - top];
      const token = number ? `Token ${show(number)}${name && ` (${name})`}` : "A dropped token";
      return `${token}: ${show(width)} × ${show(height)} ≈ ${show(width * height)} pixels`;
    });
    const readout = this.querySelector(".readout");
    readout.textContent = lines.join("\n") || "Point at the picture to see which token covers a spot.";
    readout.classList.toggle("idle", !lines.length);
    readout.hidden = !this.#given.layers.some((layer) => layer.swatch === "grid");
  }

  #fillLegend() {
    // A layer that hides the picture gets a second button, for the picture.
    const entries = this.#given.layers.flatMap((layer, number) => {
      const own = { layer, number, on: this.isOn(layer) };
      return layer.swatch === "picture" ? [own, { layer: Viewer.#ORIGINAL, number, on: !own.on }] : [own];
    });
    while (this.legend.children.length > entries.length) this.legend.lastChild.remove();
    entries.forEach(({ layer, number, on }, at) => {
      if (!this.legend.children[at]) this.legend.insertAdjacentHTML("beforeend", `<button type="button"><i></i><span></span></button>`);
      const button = Object.assign(this.legend.children[at], { ariaPressed: on, title: layer.hint ?? layer.name });
      button.dataset.layer = number;
      button.firstChild.className = layer.swatch;
      button.firstChild.style.setProperty("--paint", layer.swatch === "ramp" ? `linear-gradient(90deg, ${layer.ramp})` : layer.colour);
      const colours = Viewer.#colours(layer).slice(0, 4);
      button.firstChild.style.borderColor = ["box", "polygon"].includes(layer.swatch) ? colours.join(" ") : "";
      if (["point", "track"].includes(layer.swatch)) button.firstChild.style.setProperty("--paint", `conic-gradient(${colours.map((each, at) => `${each} 0 ${(100 * (at + 1)) / colours.length}%`)})`);
      button.lastChild.textContent = Viewer.#caption(layer);
    });
    this.player.drawStrip();
    this.redraw();
  }

  static #ORIGINAL = { name: "Original", swatch: "original", colour: "#8793a5", shapes: [], hint: "The picture as it was given" };
  static #colours = (layer) => [...new Set(layer.shapes.map((shape) => shape.colour ?? layer.colour))];
  static #caption = (layer) => layer.name + (layer.count > 1 ? ` (${layer.count})` : layer.swatch === "ramp" ? `${layer.word && ` for “${layer.word}”`}: less to more` : "");

  // What is in view, at the original's resolution where that is sensible, over a legend.
  async #save() {
    const [room, { size, corner }, { scene }] = [this.#room, this.#place(), this];
    const shown = size.map((side, axis) => Math.min(corner[axis] + side, room[axis]) - Math.max(corner[axis], 0));
    const longest = Math.max(1200, Math.min((Math.max(...shown) * scene.canvas[0]) / size[0], 4096));
    const grow = longest / Math.max(...shown);
    const [[width, height], unit] = [shown.map((side) => Math.round(side * grow)), Math.max(2, longest / 400)];
    const picture = Object.assign(document.createElement("canvas"), { width, height });
    const paint = () => this.#paint(picture.getContext("2d"), corner.map((at) => Math.min(at, 0) * grow), size.map((side) => side * grow), unit, true);
    await Promise.all(paint().missing.map((entry) => entry.settled));
    paint();

    const [layers, line] = [scene.layers.filter((layer) => this.isOn(layer) && layer.swatch !== "labels"), 10 * unit];
    const sheet = Object.assign(document.createElement("canvas"), { width: Math.max(width, 120 * unit), height: height + line * (layers.length + 1.6) });
    const pen = Object.assign(sheet.getContext("2d"), { fillStyle: "#ffffff", font: `${6 * unit}px system-ui, sans-serif`, textBaseline: "middle" });
    pen.fillRect(0, 0, sheet.width, sheet.height);
    pen.drawImage(picture, 0, 0);
    const title = [scene.name, scene.title, scene.frames && `${this.player.shownTime.toFixed(2)} s`].filter(Boolean);
    Object.assign(pen, { fillStyle: "#000000" }).fillText(title.join(" · "), line / 2, height + 0.8 * line);
    layers.forEach((layer, at) => {
      const [top, colours] = [height + line * (at + 1.5), layer.swatch === "ramp" ? layer.ramp : Viewer.#colours(layer).slice(0, 8)];
      colours.forEach((fillStyle, step) => Object.assign(pen, { fillStyle }).fillRect(line / 2 + (line * step) / colours.length, top, line / colours.length, 0.6 * line));
      Object.assign(pen, { fillStyle: "#000000", strokeStyle: "#555555" }).strokeRect(line / 2, top, line, 0.6 * line);
      pen.fillText(Viewer.#caption(layer), 1.9 * line, top + 0.3 * line);
    });
    sheet.toBlob((blob) => saveFile(blob, `${title.join(" ")}.png`));
  }
}

function saveFile(blob, name) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

customElements.define("vlm-viewer", Viewer);
