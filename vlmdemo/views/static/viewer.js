// <vlm-viewer scene="{JSON}" link="name">: a picture or clip with its layers, to zoom, pan and save.
// One that shows a region, a closer look or a page's print opens zoomed in on it.
// Viewers with the same `link` share their zoom, pointer, time, layers and region. Setting `scene` again keeps all of those.
class Viewer extends HTMLElement {
  static observedAttributes = ["scene"];
  static #FRAME = `
    <div class="stage" tabindex="0" role="img"><canvas></canvas><p class="status" role="status"></p><p class="readout"></p></div>
    <div class="player" hidden>
      <button type="button"></button><input type="range" min="0" step="any" aria-label="Time"><output></output>
      <ol tabindex="0" aria-label="The frames that the model gets"></ol>
    </div>
    <div class="foot">${RegionPicker.FRAME}<vlm-toolbar class="bar"></vlm-toolbar></div>`;
  static #LEAST_OPENING_ZOOM = 1.3; // a region that fills more of the view opens with the whole picture

  #zoom = 1;
  #centre = [0.5, 0.5]; // in shares of the picture without its padding, which differs between linked viewers
  #focus = null; // the box that the view keeps to, until the user zooms or pans: { box, share of the view }
  #openingZoom = 1; // the zoom at which that box fills its share
  #probe = null; // in original pixels
  #switched = new Map(); // layers that the user has turned on or off, by their switch's key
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
    this.#sharedToolbar?.refresh();
  }

  attributeChangedCallback() {
    if (!this.stage || !this.hasAttribute("scene")) return;
    const [before, scene] = [this.#given, (this.scene = this.#given = JSON.parse(this.getAttribute("scene")))];
    const fresh = before?.input !== scene.input;
    if (fresh) [this.#zoom, this.#centre, this.#probe, this.#last] = [1, [0.5, 0.5], null, null];
    if (fresh || before.plan !== scene.plan) this.picker.set(fresh ? null : this.picker.choice);
    if (!before) this.#joinLinked();
    const focus = Viewer.#findFocus(scene);
    if (fresh || String(focus?.box) !== String(Viewer.#findFocus(before)?.box)) {
      [this.#focus, this.#openingZoom] = [focus, 1];
      if (!fresh) this.#zoom = 1;
    }
    // A wide region of a tall page needs no tall view.
    const [left, top, right, bottom] = scene.region?.box ?? scene.content ?? [0, 0, 0, 1];
    const aspect = Math.max(scene.canvas[0] / scene.canvas[1], Math.min((right - left) / (bottom - top), 1.5));
    this.stage.style.aspectRatio = Math.max(0.62, Math.min(aspect, 3));
    this.stage.ariaLabel = `${scene.name}, with ${scene.layers.map((layer) => layer.name).join(", ")}`;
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
    // A region's own pixels are fetched only once it is at rest, and only for a viewer that has their switch.
    const received = this.picker.isSettled && given.layers.find((layer) => layer.swatch === "picture");
    const planning = (chosen?.layers ?? []).flatMap((layer) => (layer.swatch !== "picture" ? layer : received ? { ...layer, on: received.on } : []));
    this.scene = chosen ? { ...given, ...chosen, layers: [...planning, ...marks] } : given;
    this.player.show(this.scene);
    this.player.drawStrip();
    this.redraw();
  }

  // The layers that have a switch. They stay as they were while a region is chosen, or the picture would move under the pointer.
  get layers() {
    return this.#given.layers;
  }

  get magnified() {
    return this.#zoom > 1;
  }

  // Whether the user has zoomed in. A viewer that only opened so still lets a drag draw a box, and a finger scroll the page.
  get zoomed() {
    return this.magnified && !this.#focus;
  }

  // The box of the original that can be seen.
  get inView() {
    return [[0, 0], this.#room].flatMap((spot) => this.#original(spot).map((at, axis) => Math.round(Math.max(0, Math.min(at, this.scene.size[axis])))));
  }

  isOn = (layer) => this.#switched.get(ViewerToolbar.getSwitchKey(layer)) ?? layer.on;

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

  get #sharedToolbar() {
    const link = this.getAttribute("link");
    return link ? [...document.querySelectorAll("vlm-toolbar[link]")].find((each) => each.getAttribute("link") === link) : null;
  }

  // What a scene is about, if that is a part of the picture: its region, its print, or the boxes of a closer look with their surroundings.
  static #findFocus(scene) {
    if (scene.region?.box) return { box: scene.region.box, share: 0.9 };
    if (scene.content) return { box: scene.content, share: 1 };
    const corners = scene.layers.flatMap((layer) => layer.shapes).filter((shape) => shape.mark < 0).flatMap((shape) => shape.points);
    if (!corners.length) return null;
    return { box: [Math.min, Math.max].flatMap((end) => [0, 1].map((axis) => end(...corners.map((corner) => corner[axis])))), share: 0.6 };
  }

  #keepToFocus() {
    const [{ box, share }, { fit }] = [this.#focus, this.#place()];
    const zoom = Math.min(...this.#room.map((side, axis) => (share * side) / (fit * (box[axis + 2] - box[axis]))), Viewer.#mostZoom(fit));
    this.#zoom = this.#openingZoom = zoom < Viewer.#LEAST_OPENING_ZOOM ? 1 : zoom;
    this.#centre = this.scene.size.map((side, axis) => (box[axis] + box[axis + 2]) / 2 / side);
  }

  static #mostZoom = (fit) => Math.max(8, 24 / fit);

  // A viewer that comes later than the others takes over their zoom and layers.
  #joinLinked() {
    const other = this.#linked.find((each) => each !== this);
    if (other) [this.#zoom, this.#centre, this.#switched] = [other.zoomed ? other.#zoom : 1, other.#centre, new Map(other.#switched)];
  }

  // Bring some marks forward; with `visit`, go to where and when they are.
  light(marks, visit = false) {
    const shapes = this.scene.layers.flatMap((layer) => layer.shapes).filter((shape) => marks.includes(shape.mark));
    this.#lit = new Set(shapes.length ? marks : []);
    if (visit && shapes.length) {
      const times = shapes.filter((shape) => shape.span).map(Viewer.#timeOf).sort((one, other) => one - other);
      this.#apply({ zoom: this.#focus ? undefined : 1, time: times.find((time) => time > this.player.time + 0.01) ?? times[0] });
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
    requestAnimationFrame(() => {
      this.#due = false;
      if (!this.scene) return;
      this.#draw();
      for (const toolbar of [this.toolbar, this.#sharedToolbar]) toolbar?.refresh();
    });
  };

  static #timeOf = (shape) => shape.times?.[0] ?? (shape.span[0] + shape.span[1]) / 2;

  #apply({ zoom, centre, probe, time, layer, playing, choice, settled }) {
    if (zoom || centre) this.#focus = null;
    if (zoom) this.#zoom = zoom;
    if (centre) this.#centre = centre;
    if (probe !== undefined) this.#probe = probe;
    if (time !== undefined && this.scene.frames) this.player.seek(time);
    if (playing !== undefined && this.scene.frames) playing ? this.player.play() : this.player.pause();
    if (layer) this.#switched.set(...layer), this.player.drawStrip();
    if (settled) this.showScene();
    if (choice !== undefined && this.scene.key) this.picker.set(choice), this.showScene();
    this.redraw();
  }

  #build() {
    this.innerHTML = Viewer.#FRAME;
    [this.stage, this.canvas, this.toolbar] = [".stage", "canvas", "vlm-toolbar"].map((name) => this.querySelector(name));
    this.player = new Player(this, this.querySelector(".player"));
    this.picker = new RegionPicker(this, this.querySelector(".region"));
    new ResizeObserver(this.redraw).observe(this.stage);
    const tools = { in: () => this.zoomBy(2), out: () => this.zoomBy(0.5), fit: () => this.share({ zoom: 1 }) };
    const on = (name, handle) => this.stage.addEventListener(name, handle, { passive: false });
    on("dblclick", (event) => {
      if (this.#markAt(this.#within(event))) this.picker.cancel(); // which its first click took
      this.zoomBy(event.shiftKey ? 0.5 : 2, this.#within(event));
    });
    on("wheel", (event) => {
      // The wheel scrolls the page, unless the user has turned to this viewer.
      if (!(event.ctrlKey || event.metaKey || document.fullscreenElement || this.stage.matches(":focus"))) return;
      event.preventDefault();
      this.zoomBy(2 ** Math.max(-0.5, Math.min(-event.deltaY / (event.ctrlKey ? 60 : 240), 0.5)), this.#within(event));
    });
    on("pointerdown", (event) => {
      const at = this.#within(event);
      this.stage.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, at);
      this.#point(at);
      this.#pressed = this.#pointers.size === 1 && !event.button ? at : null;
      // Otherwise a drag pans a zoomed picture, and a finger scrolls the page.
      const draws = this.picker.choice || event.shiftKey || (!this.zoomed && event.pointerType !== "touch");
      if (this.#pressed && draws && this.scene.key) this.picker.press(this.#original(at), (event.pointerType === "touch" ? 20 : 9) * this.#pixel, this.#markAt(at, 0));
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
    for (const name of ["focus", "blur"]) on(name, this.redraw);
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

  // From original pixels to those of the stage.
  toScreen([x, y]) {
    const { size, corner } = this.#place();
    const view = Paint.fit(this.scene, size, corner);
    return [view.x(x), view.y(y)];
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

  // `slack` is how many pixels of the screen the pointer may miss by.
  #markAt(spot, slack = 8) {
    return Paint.markAt(this.scene, this.#original(spot), slack * this.#pixel, { isOn: this.isOn, time: this.player.shownTime });
  }

  zoomBy(factor, about = this.#room.map((side) => side / 2)) {
    const { size, corner, fit } = this.#place();
    const zoom = Math.max(1, Math.min(this.#zoom * factor, Viewer.#mostZoom(fit)));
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
    if (other) this.zoomBy(apart(at) / apart(before), other);
    else if (!this.picker.drag(this.#original(at)) && !this.#focus) this.#pan([at[0] - before[0], at[1] - before[1]]);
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
      zoom: Math.max(1, this.#zoom / this.#openingZoom),
      isInspected: pen.canvas !== this.canvas || Boolean(this.#probe) || this.stage.matches(":focus-visible"), // also in a PNG
      pointed: this.#probe && Paint.markAt(scene, this.#probe, 8 * this.#pixel, { isOn: this.isOn, time: player.shownTime })?.mark,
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
    const room = this.#room;
    // Out of sight, nothing is drawn or fetched.
    if (!room[0]) return;
    if (this.#focus) this.#keepToFocus();
    const { size, corner } = this.#place();
    Object.assign(this.canvas, { width: room[0] * devicePixelRatio, height: room[1] * devicePixelRatio });
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const { view, missing } = this.#paint(pen, corner, size, 2, this.#zoom > 1 || Boolean(document.fullscreenElement));
    for (const entry of missing.filter((each) => !each.problem)) entry.settled.then(this.redraw);
    this.querySelector(".status").textContent = missing.find((each) => each.problem)?.problem ?? (missing.length && !this.player.playing ? "Loading…" : "");
    this.ariaBusy = this.picker.isPlanning || missing.some((each) => !each.problem);
    this.classList.toggle("zoomed", this.zoomed);
    const tokens = this.#probe ? Paint.tokensAt(this.scene, this.#probe, view.group) : [];
    const gridShows = this.scene.layers.some((layer) => layer.swatch === "grid" && (layer.on || this.isOn(layer)));
    if (gridShows && !this.picker.choice) Paint.outlineTokens(pen, tokens, view);
    this.classList.toggle("choosing", Boolean(this.picker.choice));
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
    readout.textContent = lines.join("\n");
    readout.classList.toggle("above", Boolean(this.#probe) && this.toScreen(this.#probe)[1] > this.#room[1] / 2); // away from the pointer
  }

  // What is in view, at the original's resolution where that is sensible, over a legend. Returns the canvas, and a name for its file.
  async paintSheet() {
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
    Object.assign(pen, { fillStyle: "#000000" }).fillText(Viewer.#fitTitle(pen, title, sheet.width - line), line / 2, height + 0.8 * line, sheet.width - line);
    layers.forEach((layer, at) => {
      const [top, colours] = [height + line * (at + 1.5), layer.swatch === "ramp" ? layer.ramp : ViewerToolbar.listColours(layer).slice(0, 8)];
      colours.forEach((fillStyle, step) => Object.assign(pen, { fillStyle }).fillRect(line / 2 + (line * step) / colours.length, top, line / colours.length, 0.6 * line));
      Object.assign(pen, { fillStyle: "#000000", strokeStyle: "#555555" }).strokeRect(line / 2, top, line, 0.6 * line);
      pen.fillText(ViewerToolbar.formatCaption(layer), 1.9 * line, top + 0.3 * line, sheet.width - 2.4 * line);
    });
    return { canvas: sheet, name: title.join(" ") };
  }

  // The parts of a title as one line. A file's name loses its middle until the line fits.
  static #fitTitle(pen, [name, ...rest], width) {
    const letters = [...name];
    let line = [name, ...rest].join(" · ");
    for (let kept = letters.length >> 1; kept > 4 && pen.measureText(line).width > width; kept--) {
      line = [[...letters.slice(0, kept), "…", ...letters.slice(-kept)].join(""), ...rest].join(" · ");
    }
    return line;
  }
}

function saveFile(blob, name) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

customElements.define("vlm-viewer", Viewer);
