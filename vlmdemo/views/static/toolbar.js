/* global saveFile */
// <vlm-toolbar>: the controls of the viewer that holds it. One that stands alone controls all viewers with its `link`.
// It shows the key to an answer's marks and the few tools in daily use. The rest unfolds under View.
class ViewerToolbar extends HTMLElement {
  static #FRAME = `
    <div class="legend" role="group" aria-label="Layers"></div>
    <div class="tools">
      <button type="button" data-tool="ask" title="Attach this region in Chat, which has its own model and budget" hidden>Ask in Chat</button>
      <button type="button" data-tool="region" title="Ask about a part: drag a box, take what is in view, or click a mark">Region</button>
      <button type="button" data-tool="fit" title="Show the whole picture (0)" hidden>Fit</button>
      <button type="button" data-tool="out" aria-label="Zoom out" title="Zoom out (-)" hidden>−</button>
      <button type="button" data-tool="in" aria-label="Zoom in" title="Zoom in (+, a double click, or Ctrl and the wheel)">+</button>
      <button type="button" data-tool="unfold" aria-label="View options" aria-expanded="false" title="Layers, full screen and PNG">View</button>
    </div>
    <div class="unfolded" hidden>
      <div class="switches" role="group" aria-label="Further layers"></div>
      <div class="tools">
        <button type="button" data-tool="full">Full screen</button>
        <button type="button" data-tool="save">Download PNG</button>
      </div>
    </div>`;
  static #SHEET_GAP = 24; // pixels between the viewers in one PNG

  static listColours(layer) {
    return [...new Set(layer.shapes.map((shape) => shape.colour ?? layer.colour))];
  }

  static formatCaption(layer) {
    if (layer.count > 1) return `${layer.name} (${layer.count})`;
    if (layer.swatch !== "ramp") return layer.name;
    return `${layer.name}${layer.word ? ` for “${layer.word}”` : ""}: less to more`;
  }

  // Layers with one key share a switch. A mark's label is the model's text, which may be the name of any other layer.
  static getSwitchKey(layer) {
    if (layer.swatch === "picture") return "picture";
    return `${layer.marks ? "mark" : "layer"} ${layer.name}`;
  }

  #shownState = "";

  connectedCallback() {
    if (this.firstChild) return;
    this.innerHTML = ViewerToolbar.#FRAME;
    this.#findTool("full").hidden = !document.fullscreenEnabled;
    this.addEventListener("click", (event) => this.#press(event));
    this.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || this.querySelector(".unfolded").hidden) return;
      event.preventDefault();
      this.#unfold(false);
      this.#findTool("unfold").focus();
    });
  }

  // Bring the controls up to date with the viewers.
  refresh() {
    const viewers = this.#listViewers();
    if (!viewers.length) return;
    const [first] = viewers;
    const choice = first.picker.choice;
    const switches = this.#listSwitches(viewers);
    const isChosen = Boolean(choice?.box || choice?.span);
    const state = JSON.stringify([switches, first.magnified, first.scene.key, Boolean(choice), isChosen]);
    if (state === this.#shownState) return;
    this.#shownState = state;

    this.#fillSwitches(".legend", switches.filter((each) => !each.isFolded));
    this.#fillSwitches(".switches", switches.filter((each) => each.isFolded));
    for (const tool of [this.#findTool("fit"), this.#findTool("out")]) {
      if (!first.magnified && tool === document.activeElement) this.#findTool("in").focus({ preventScroll: true });
      tool.hidden = !first.magnified;
    }
    Object.assign(this.#findTool("region"), { hidden: !first.scene.key, ariaPressed: Boolean(choice) });
    this.#findTool("ask").hidden = !(isChosen && this.hasAttribute("link"));
  }

  #findTool(name) {
    return this.querySelector(`[data-tool=${name}]`);
  }

  #listViewers() {
    const link = this.getAttribute("link");
    const viewers = link ? document.querySelectorAll(`vlm-viewer[link="${link}"]`) : [this.closest("vlm-viewer")];
    return [...viewers].filter((viewer) => viewer?.scene);
  }

  #listSwitches(viewers) {
    const switches = new Map();
    for (const viewer of viewers) {
      for (const layer of viewer.layers) {
        const key = ViewerToolbar.getSwitchKey(layer);
        if (switches.has(key)) continue;
        switches.set(key, {
          key,
          on: viewer.isOn(layer),
          caption: ViewerToolbar.formatCaption(layer),
          hint: layer.hint ?? layer.name,
          swatch: layer.swatch,
          colours: layer.swatch === "ramp" ? layer.ramp : ViewerToolbar.listColours(layer).slice(0, 4),
          colour: layer.colour,
          isFolded: !(layer.marks || layer.ramp || layer.swatch === "picture"),
        });
      }
    }
    return [...switches.values()];
  }

  // The buttons are reused, so that the one that was pressed keeps the focus.
  #fillSwitches(selector, switches) {
    const group = this.querySelector(selector);
    while (group.children.length > switches.length) group.lastChild.remove();
    switches.forEach(({ key, on, caption, hint, swatch, colour, colours }, index) => {
      if (!group.children[index]) group.insertAdjacentHTML("beforeend", `<button type="button"><i></i><span></span></button>`);
      const button = Object.assign(group.children[index], { ariaPressed: on, title: hint });
      const [icon, text] = button.children;
      button.dataset.layer = key;
      text.textContent = caption;
      icon.className = swatch;
      icon.style.borderColor = ["box", "polygon"].includes(swatch) ? colours.join(" ") : "";
      let paint = colour;
      if (swatch === "ramp") paint = `linear-gradient(90deg, ${colours})`;
      if (["point", "track"].includes(swatch)) {
        paint = `conic-gradient(${colours.map((each, at) => `${each} 0 ${(100 * (at + 1)) / colours.length}%`)})`;
      }
      icon.style.setProperty("--paint", paint);
    });
  }

  #press(event) {
    const button = event.target.closest("button");
    const viewers = this.#listViewers();
    if (!button || !viewers.length) return;
    const [first] = viewers; // It passes each change on to the others.
    const actions = {
      ask: () => first.picker.ask(),
      region: () => (first.picker.choice ? first.picker.cancel() : first.picker.start(!event.detail)),
      fit: () => first.share({ zoom: 1 }),
      out: () => first.zoomBy(0.5),
      in: () => first.zoomBy(2),
      unfold: () => this.#unfold(button.ariaExpanded !== "true"),
      full: () => (document.fullscreenElement ? document.exitFullscreen() : (this.closest("vlm-viewer") ?? this.parentElement).requestFullscreen()),
      save: () => this.#save(viewers),
    };
    const { tool, layer } = button.dataset;
    if (tool) return actions[tool]();
    first.share({ layer: [layer, button.ariaPressed !== "true"] });
    this.refresh();
  }

  #unfold(isOpen) {
    this.querySelector(".unfolded").hidden = !isOpen;
    this.#findTool("unfold").ariaExpanded = isOpen;
  }

  // Download one PNG with the viewers side by side.
  async #save(viewers) {
    const sheets = await Promise.all(viewers.map((viewer) => viewer.paintSheet()));
    const gap = ViewerToolbar.#SHEET_GAP;
    const joined = document.createElement("canvas");
    joined.width = sheets.reduce((width, { canvas }) => width + canvas.width + gap, -gap);
    joined.height = Math.max(...sheets.map(({ canvas }) => canvas.height));
    const scale = Math.min(1, 8000 / joined.width); // A browser may refuse a much larger canvas.
    Object.assign(joined, { width: joined.width * scale, height: joined.height * scale });
    const pen = Object.assign(joined.getContext("2d"), { fillStyle: "#ffffff" });
    pen.fillRect(0, 0, joined.width, joined.height);
    pen.scale(scale, scale);
    let left = 0;
    for (const { canvas } of sheets) {
      pen.drawImage(canvas, left, 0);
      left += canvas.width + gap;
    }
    const name = sheets.length > 1 ? `${viewers[0].scene.name} tiles` : sheets[0].name;
    joined.toBlob((blob) => saveFile(blob, `${name}.png`));
  }
}

customElements.define("vlm-toolbar", ViewerToolbar);
