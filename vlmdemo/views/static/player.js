// The part of a viewer that belongs to a clip: the clock, and the filmstrip of the frames that the model gets.
// A clip that the browser cannot play runs through those frames instead.
class Player {
  time = 0;
  playing = false;
  #video = null;
  #start = 0; // of the video's own clock
  #seen = new Set();

  constructor(viewer, element) {
    Object.assign(this, { viewer, element });
    [this.button, this.slider, this.clock, this.strip] = ["button", "input", "output", "ol"].map((name) => element.querySelector(name));
    this.button.onclick = () => (this.playing ? this.pause() : this.play());
    this.slider.oninput = () => viewer.share({ time: Number(this.slider.value) });
    this.strip.onclick = ({ target }) => {
      const frame = target.closest("[data-frame]");
      if (frame) viewer.share({ time: this.times[frame.dataset.frame] });
    };
    this.strip.onkeydown = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step) return;
      event.preventDefault();
      viewer.share({ time: this.times[this.frame + step] ?? this.time });
    };
    this.sight = new IntersectionObserver((changes) => {
      for (const { target, isIntersecting } of changes) this.#seen[isIntersecting ? "add" : "delete"](target);
      this.drawStrip();
    });
  }

  show(scene) {
    const same = this.scene && String([this.scene.frames, this.scene.groupTokens, this.scene.small]) === String([scene.frames, scene.groupTokens, scene.small]);
    if (this.scene?.video !== scene.video) this.reset();
    this.scene = scene;
    this.element.hidden = !scene.frames;
    this.times = (scene.frames ?? [0]).map((index) => index / (scene.fps ?? 1));
    if (!same) this.#fillStrip();
  }

  reset() {
    this.pause();
    this.#video?.removeAttribute("src");
    this.#video = null;
    this.time = 0;
  }

  get frame() {
    const away = this.times.map((time) => Math.abs(time - this.time));
    return away.indexOf(Math.min(...away));
  }

  // The video where it has this moment; on a sampled frame, null, since the server's own decoding is exact.
  get picture() {
    const exact = !this.playing && Math.abs(this.times[this.frame] - this.time) < 1e-3;
    return !exact && this.#video?.readyState >= 2 && this.#video.videoWidth ? this.#video : null;
  }

  get waiting() {
    const video = this.#video;
    return Boolean(video && !video.error && (video.seeking || video.readyState < 2));
  }

  seek(time) {
    this.time = Math.max(0, Math.min(time, this.scene.duration));
    if (this.playing || Math.abs(this.times[this.frame] - this.time) >= 1e-3) this.#open();
    this.#place();
  }

  play() {
    if (this.time >= this.scene.duration - 0.1) this.time = 0;
    this.playing = true;
    this.seek(this.time);
    let before = performance.now();
    const tick = () => {
      if (!this.playing) return;
      const [video, now] = [this.#video, performance.now()];
      const plays = video && !video.error && (video.readyState < 2 || video.videoWidth);
      if (!plays) this.time += (now - before) / 1000;
      else if (video.readyState >= 2 && video.paused && !video.ended) video.play().catch(() => {});
      else if (video.readyState >= 2) this.time = video.currentTime - this.#start;
      before = now;
      if (this.time >= this.scene.duration || (plays && video.ended) || !this.viewer.offsetParent && !document.fullscreenElement) this.pause();
      this.viewer.redraw();
      requestAnimationFrame(tick);
    };
    tick();
  }

  pause() {
    this.playing = false;
    this.#video?.pause();
    this.viewer.redraw();
  }

  draw() {
    const { duration, frames } = this.scene;
    if (!frames) return;
    Object.assign(this.button, { textContent: this.playing ? "❚❚" : "▶", ariaLabel: this.playing ? "Pause" : "Play" });
    Object.assign(this.slider, { max: duration, value: this.time });
    this.clock.textContent = `${Math.min(this.time, duration).toFixed(2)} s`;
    const [was, current] = [this.strip.querySelector("[aria-current]"), this.strip.querySelector(`[data-frame="${this.frame}"]`)];
    if (was === current) return;
    was?.removeAttribute("aria-current");
    current.ariaCurrent = "true";
    const [room, { top, bottom }] = [this.strip.getBoundingClientRect(), current.getBoundingClientRect()];
    if (top < room.top || bottom > room.bottom) this.strip.scrollTop += top - room.top - 3;
  }

  drawStrip() {
    const { scene, viewer } = this;
    for (const canvas of this.#seen) {
      const frame = Number(canvas.parentNode.dataset.frame);
      const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((side) => Math.round(side * devicePixelRatio));
      const picture = Pictures.get(Paint.address(scene.small, scene.frames[frame]));
      if (!picture.ready && !picture.problem && picture.awaited !== this) picture.settled.then(() => this.drawStrip());
      picture.awaited = this;
      Paint.scene(Object.assign(canvas, { width, height }).getContext("2d"), scene, picture.ready && picture.image, {
        x: (x) => (x * width) / scene.canvas[0],
        y: (y) => (y * height) / scene.canvas[1],
        unit: 1.1 * devicePixelRatio,
        time: this.times[frame],
        frame,
        group: Math.floor(frame / scene.perGroup),
        isOn: (layer) => viewer.isOn(layer) && (layer.marks || layer.ramp),
        lit: new Set(),
        bare: true,
      });
    }
  }

  #fillStrip() {
    const { frames = [], perGroup, groupTokens, canvas } = this.scene;
    const ratio = Math.max(0.6, Math.min(canvas[0] / canvas[1], 2.4));
    const groups = [];
    for (let first = 0; first < frames.length; first += perGroup) {
      const cells = this.times.slice(first, first + perGroup).map(
        (time, at) => `<span data-frame="${first + at}"><canvas style="aspect-ratio:${ratio}"></canvas><time>${time.toFixed(2)} s</time></span>`,
      );
      const cost = `${Number(groupTokens).toLocaleString("en")} tokens`;
      groups.push(`<li title="${cost}">${cells.join("")}${perGroup > 1 ? `<small>${cost}</small>` : ""}</li>`);
    }
    this.sight.disconnect();
    this.#seen.clear();
    this.strip.innerHTML = groups.join("");
    for (const each of this.strip.querySelectorAll("canvas")) this.sight.observe(each);
  }

  #open() {
    if (this.#video || !this.scene.video) return;
    const video = (this.#video = Object.assign(document.createElement("video"), { muted: true, playsInline: true, src: this.scene.video }));
    video.addEventListener("loadeddata", () => ((this.#start = video.currentTime), this.#place()), { once: true });
    video.onseeked = video.onerror = () => this.viewer.redraw();
  }

  #place() {
    // A little into the frame, since its very first instant may round to the one before.
    if (this.#video?.readyState >= 1) this.#video.currentTime = this.#start + this.time + 0.002;
  }
}
