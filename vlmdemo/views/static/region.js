// The part of a viewer that chooses a region: a box, and on a clip a span of time.
// It needs the scene's `key`. With `plan`, an address, the tiles and the cost follow the choice.
// What is chosen leaves as a `region` event.
class RegionPicker {
  static FRAME = `
    <div class="region" role="group" aria-label="Region" hidden>
      <div class="span"><input type="range" min="0" step="0.01" aria-label="From"><input type="range" min="0" step="0.01" aria-label="To"></div>
      <div class="times"><label>From <input type="number" min="0" step="any" aria-label="Start in seconds"></label><label>to <input type="number" min="0" step="any" aria-label="End in seconds"> s</label></div>
      <output></output>
      <button type="button" data-region="view">Take what is in view</button>
      <button type="button" data-region="cancel">Cancel</button>
      <button type="button" data-region="ask"></button>
    </div>`;
  static #DOUBLE_CLICK_MS = 400;
  static #SMALLEST_MARK_ON_CLIP = 192; // pixels; a model may give a smaller part of a clip only a token or two
  static #HINT = matchMedia("(hover: none)").matches ? "Drag a box on the picture." : "Drag a box on the picture, or use the arrow keys. Shift and an arrow key resize it.";

  choice = null; // { box, span } while one is being chosen; either may be null
  planned = null; // what the server says of it, or of an earlier one: { scene, cost, choice }
  #drag = null;
  #fetching = false;

  constructor(viewer, element) {
    Object.assign(this, { viewer, element, ends: [...element.querySelectorAll(".span input")], times: [...element.querySelectorAll(".times input")] });
    const actions = { view: () => this.#choose({ box: viewer.inView }), cancel: () => this.cancel(), ask: () => this.ask() };
    element.onclick = ({ target }) => actions[target.dataset.region]?.();
    element.addEventListener("keydown", (event) => event.key === "Escape" && this.cancel());
    this.ends.forEach((end, at) => (end.oninput = () => this.#slide(at)));
    this.times.forEach((field, at) => (field.onchange = () => this.#type(at)));
  }

  // Whether the choice is at rest, and `planned` is about it.
  get isSettled() {
    return !this.#drag && this.planned?.choice === this.choice;
  }

  // Whether the server has yet to say what the model would get of the choice.
  get isPlanning() {
    return this.#fetching && Boolean(this.choice);
  }

  // With the box that there is reason to begin with.
  start(byKeyboard) {
    const { viewer } = this;
    const { region, frames } = viewer.scene;
    const box = viewer.zoomed ? viewer.inView : region?.box ?? (byKeyboard && !frames ? this.#middle() : null);
    this.#choose({ box, span: region?.span ?? null });
    viewer.stage.focus({ preventScroll: true });
    requestAnimationFrame(() => viewer.scrollIntoView({ block: "nearest" })); // once this bar has been drawn
  }

  cancel() {
    if (this.element.contains(document.activeElement)) this.viewer.stage.focus({ preventScroll: true });
    this.viewer.share({ choice: null });
  }

  ask() {
    const [{ viewer, choice }, { key, movable }] = [this, this.viewer.scene];
    if (!(choice?.box || choice?.span)) return;
    if (document.fullscreenElement) document.exitFullscreen();
    viewer.share({ choice: null, zoom: 1 });
    viewer.dispatchEvent(new CustomEvent("region", { bubbles: true, detail: { key, ...choice, closer: Boolean(movable) } }));
  }

  set(choice) {
    this.choice = choice;
    if (choice?.box || choice?.span) this.#plan();
    else this.planned = null;
  }

  // `spot` is in original pixels, and `reach` is how many of them a finger may miss by.
  press(spot, reach, within) {
    const box = this.choice?.box ?? (this.viewer.scene.movable && within && within.points.flat());
    const near = (axis) => [axis, axis + 2].find((side) => Math.abs(box[side] - spot[axis]) < Math.min(reach, (box[axis + 2] - box[axis]) / 3));
    const inside = box && [0, 1].every((axis) => box[axis] - reach < spot[axis] && spot[axis] < box[axis + 2] + reach);
    const sides = inside ? [near(0), near(1)].filter((side) => side !== undefined) : [];
    const moves = inside && String(box) !== String(this.viewer.inView); // one that fills the view leaves nowhere else to begin
    this.#drag = sides.length || moves ? { spot, box, sides } : { spot, box: [...spot, ...spot], sides: [2, 3] };
  }

  drag(spot) {
    if (!this.#drag) return false;
    const { box, sides, spot: start } = this.#drag;
    const by = spot.map((at, axis) => at - start[axis]);
    this.#choose({ box: sides.length ? this.#tidy(box.map((at, side) => at + (sides.includes(side) ? by[side % 2] : 0))) : this.#moved(box, by) });
    return true;
  }

  release() {
    this.#drag = null;
    if (this.choice) this.viewer.share({ settled: true });
  }

  // A mark, with some of its surroundings.
  take(shape) {
    const { size, duration, movable, frames } = this.viewer.scene;
    const [[left, right], [top, bottom]] = [0, 1].map((axis) => [Math.min, Math.max].map((end) => end(...shape.points.map((point) => point[axis]))));
    const margin = movable ? 0 : ["point", "track"].includes(shape.kind) ? Math.max(...size) / 10 : Math.max(right - left, bottom - top) / 10;
    const span = shape.span?.map((time) => Number(Math.max(0, Math.min(time, duration)).toFixed(2))) ?? null;
    const [across, down] = [right - left, bottom - top].map((side) => Math.max(margin, frames ? (RegionPicker.#SMALLEST_MARK_ON_CLIP - side) / 2 : 0));
    this.#choose({ box: this.#tidy([left - across, top - down, right + across, bottom + down]), span });
    // A clip's player lies between the picture and these buttons. Scrolling at once would spoil a double click.
    if (this.viewer.scene.frames) setTimeout(() => this.choice && this.element.scrollIntoView({ block: "nearest" }), RegionPicker.#DOUBLE_CLICK_MS);
  }

  // Whether the key was its own.
  key({ key, shiftKey }) {
    const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[key];
    if (!this.choice || !(step || ["Enter", "Escape"].includes(key))) return false;
    if (!step) return key === "Enter" ? this.ask() : this.cancel(), true;
    const [box, view] = [this.choice.box ?? this.#middle(), this.viewer.inView];
    const by = step.map((sign, axis) => sign * Math.ceil((view[axis + 2] - view[axis]) / 40));
    this.#choose({ box: shiftKey ? this.#tidy([box[0], box[1], Math.max(box[2] + by[0], box[0]), Math.max(box[3] + by[1], box[1])]) : this.#moved(box, by) });
    return true;
  }

  draw(pen, view) {
    const [{ choice, element, viewer }, { frames, duration, movable }] = [this, this.viewer.scene];
    element.hidden = !choice;
    if (!choice) return;
    const [{ box, span }, part] = [choice, (name) => element.querySelector(name)];
    if (box) Paint.handles(pen, box, view);
    const words = [box && `${box[2] - box[0]} × ${box[3] - box[1]} at ${box[0]}, ${box[1]}`, span && `${span[0].toFixed(2)} to ${span[1].toFixed(2)} s`, this.planned?.cost];
    const text = words.filter(Boolean).join(" · ") || (frames ? "Move the ends of the span, drag a box on the picture, or both." : RegionPicker.#HINT);
    if (part("output").textContent !== text) part("output").textContent = text;
    part("[data-region=view]").hidden = !viewer.zoomed || String(box) === String(viewer.inView);
    Object.assign(part("[data-region=ask]"), { disabled: !(box || span), textContent: movable ? "Look here" : "Ask about this" });
    part(".span").hidden = part(".times").hidden = !frames;
    this.ends.forEach((end, at) => {
      const time = span?.[at] ?? at * (duration ?? 0);
      Object.assign(end, { max: duration ?? 0, value: time, ariaValueText: `${time.toFixed(2)} seconds` });
      if (this.times[at] !== document.activeElement) this.times[at].value = Number(time.toFixed(2));
      part(".span").style.setProperty(at ? "--to" : "--from", `${(100 * time) / duration}%`);
    });
    // Where the handles overlap, the one with more room to move lies on top.
    this.ends[0].style.zIndex = span?.[0] > duration / 2 ? 1 : "";
  }

  #choose(change) {
    this.viewer.share({ choice: { box: null, span: null, ...this.choice, ...change } });
  }

  #slide(moved) {
    const [span, { duration, fps }] = [this.ends.map((end) => Number(end.value)), this.viewer.scene];
    const least = Math.max(0.02, Math.ceil(100 / fps) / 100);
    span[moved] = Number((moved ? Math.max(span[1], span[0] + least) : Math.min(span[0], span[1] - least)).toFixed(2));
    this.#choose({ span: span[0] > 0 || span[1] < duration - 0.01 ? span : null });
    this.viewer.share({ time: span[moved] });
  }

  #type(at) {
    if (this.times[at].value) this.ends[at].value = this.times[at].value;
    this.#slide(at);
    this.times[at].value = Number((this.choice.span?.[at] ?? at * this.viewer.scene.duration).toFixed(2));
  }

  #middle() {
    const [left, top, right, bottom] = this.viewer.inView;
    const [across, down] = [(right - left) / 4, (bottom - top) / 4];
    return this.#tidy([left + across, top + down, right - across, bottom - down]);
  }

  #moved(box, by) {
    const step = by.map((far, axis) => Math.round(Math.max(-box[axis], Math.min(far, this.viewer.scene.size[axis] - box[axis + 2]))));
    return box.map((at, side) => at + step[side % 2]);
  }

  // In order, in whole pixels, on the picture, and at least one pixel each way.
  #tidy(box) {
    const [[left, right], [top, bottom]] = this.viewer.scene.size.map((side, axis) => {
      const [low, high] = [Math.min, Math.max].map((end) => Math.round(end(box[axis], box[axis + 2])));
      const start = Math.max(0, Math.min(low, side - 1));
      return [start, Math.max(start + 1, Math.min(high, side))];
    });
    return [left, top, right, bottom];
  }

  // One request at a time, and then one for wherever the box has got to.
  async #plan() {
    const [{ choice, viewer }, { plan }] = [this, this.viewer.scene];
    if (this.#fetching || !plan) return;
    this.#fetching = true;
    const planned = await fetch(`${plan}?${new URLSearchParams({ region: choice.box ?? "", span: choice.span ?? "" })}`, { signal: AbortSignal.timeout?.(20_000) })
      .then(async (reply) => (reply.ok ? reply.json() : { cost: await reply.text() }))
      .catch(() => ({ cost: "The server does not answer." }));
    this.#fetching = false;
    if (!(this.choice?.box || this.choice?.span)) return viewer.redraw();
    this.planned = { ...planned, choice };
    viewer.showScene();
    if (this.choice !== choice || viewer.scene.plan !== plan) this.#plan();
  }
}
