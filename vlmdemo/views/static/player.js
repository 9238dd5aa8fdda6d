// The part of a viewer that belongs to a clip: the clock, and the filmstrip of the frames that the model gets.
// The browser's own video serves only while it plays, and only if its clock is sound. Other frames come as pictures.
class Player {
  time = 0;
  playing = false;
  #video = null;
  #wanted = 0; // the frame being fetched
  #seen = new Set();
  #stopAt = Infinity; // the end of the span that is being played

  constructor(viewer, element) {
    Object.assign(this, { viewer, element });
    [this.button, this.slider, this.clock, this.strip] = ["button", "input", "output", "ol"].map((name) => element.querySelector(name));
    this.button.onclick = () => viewer.share({ time: this.time, playing: !this.playing });
    this.slider.oninput = () => {
      this.#stopAt = Infinity;
      viewer.share({ time: Number(this.slider.value) });
    };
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
    this.strip.onscroll = () => this.#cue();
    this.sight = new IntersectionObserver((changes) => {
      for (const { target, isIntersecting } of changes) this.#seen[isIntersecting ? "add" : "delete"](target);
      this.drawStrip();
    });
  }

  show(scene) {
    const strip = (drawn) => String([drawn.frames, drawn.input, drawn.groupTokens, drawn.layers.find((layer) => layer.dropped)?.shapes[0].values]);
    const same = this.scene && strip(this.scene) === strip(scene);
    if (this.scene?.input !== scene.input) this.reset();
    this.scene = scene;
    this.element.hidden = !scene.frames;
    this.times = (scene.frames ?? [0]).map((index) => index / (scene.fps ?? 1));
    if (!same) this.#fillStrip();
  }

  reset() {
    this.pause();
    this.#video?.removeAttribute("src");
    this.#video = null;
    this.time = this.#wanted = 0;
  }

  get frame() {
    const away = this.times.map((time) => Math.abs(time - this.time));
    return away.indexOf(Math.min(...away));
  }

  // These layers are of one frame that was sent, and would mislead over any other.
  get #keepsToSent() {
    return this.scene.frames && this.scene.layers.some((layer) => (layer.swatch === "picture" || layer.ramp) && this.viewer.isOn(layer));
  }

  get shownTime() {
    return this.#keepsToSent ? this.times[this.frame] : this.time;
  }

  get picture() {
    return !this.#keepsToSent && this.playing && this.#video?.usable && !this.#video.seeking ? this.#video : null;
  }

  // The index in the clip of the frame to show. The next is asked for only once the last has come.
  get index() {
    const { view, frames, fps, duration } = this.scene;
    if (!frames || typeof view !== "string") return frames?.[this.frame] ?? 0; // only the sampled ones are at hand
    if (this.#keepsToSent) return frames[this.frame];
    const last = Pictures.get(Paint.address(view, this.#wanted));
    const now = Math.min(Math.floor(this.time * fps + 1e-3), Math.round(duration * fps) - 1);
    if (now === this.#wanted || !(last.ready || last.problem)) return this.#wanted;
    this.viewer.keep(last);
    return (this.#wanted = now);
  }

  seek(time) {
    this.time = Math.max(0, Math.min(time, this.scene.duration));
    if (this.playing && this.#video?.usable) this.#video.currentTime = this.time;
  }

  play() {
    this.playing = true;
    this.#open();
    this.seek(this.time >= this.scene.duration - 0.1 ? 0 : this.time);
    let before = performance.now();
    const run = (this.run = {});
    const tick = () => {
      if (!this.playing || this.run !== run) return;
      const [video, now] = [this.#video, performance.now()];
      if (!video?.usable) this.time += (now - before) / 1000;
      else if (video.ended) this.time = this.scene.duration;
      else if (video.paused) video.play().catch(() => {});
      else this.time = video.currentTime;
      before = now;
      if (this.time >= this.#stopAt) {
        this.time = this.#stopAt;
        this.pause();
      }
      if (this.time >= this.scene.duration || !this.viewer.clientWidth) this.pause();
      this.viewer.redraw();
      requestAnimationFrame(tick);
    };
    tick();
  }

  playSpan(start, end) {
    this.pause();
    this.play();
    this.seek(start);
    this.#stopAt = Math.max(start, end - 0.01); // so that it rests on the span's last frame
  }

  pause() {
    this.playing = false;
    this.#stopAt = Infinity;
    this.#video?.pause();
    this.viewer.redraw();
  }

  draw() {
    const { duration, frames } = this.scene;
    if (!frames) return;
    Object.assign(this.button, { textContent: this.playing ? "❚❚" : "▶", ariaLabel: this.playing ? "Pause" : "Play" });
    Object.assign(this.slider, { max: duration, value: this.time });
    this.slider.ariaValueText = this.clock.textContent = `${Math.min(this.shownTime, duration).toFixed(2)} s`;
    this.clock.title = this.#keepsToSent ? "The nearest frame that the model gets" : "";
    this.viewer.dispatchEvent(new CustomEvent("clock", { bubbles: true, detail: Math.min(this.time / duration, 1) }));
    this.#cue();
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
        ...Paint.fit(scene, [width, height]),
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
    const { frames = [], perGroup, canvas } = this.scene;
    const ratio = Math.max(0.6, Math.min(canvas[0] / canvas[1], 2.4));
    const groups = [];
    for (let first = 0; first < frames.length; first += perGroup) {
      const cells = this.times.slice(first, first + perGroup).map(
        (time, at) => `<span data-frame="${first + at}"><canvas style="aspect-ratio:${ratio}"></canvas><time>${time.toFixed(2)} s</time></span>`,
      );
      const count = Number(Paint.groupCost(this.scene, first / perGroup));
      const cost = `${count.toLocaleString("en")} ${count === 1 ? "token" : "tokens"}`;
      groups.push(`<li title="${this.scene.groupTokens ? cost : ""}">${cells.join("")}${perGroup > 1 ? `<small>${cost}</small>` : ""}</li>`);
    }
    this.sight.disconnect();
    this.#seen.clear();
    this.strip.innerHTML = groups.join("");
    for (const each of this.strip.querySelectorAll("canvas")) this.sight.observe(each);
  }

  #cue() {
    const { scrollHeight, scrollTop, clientHeight } = this.strip;
    this.strip.classList.toggle("more", scrollHeight - scrollTop - clientHeight > 4);
  }

  #open() {
    if (this.#video || !this.scene.video) return;
    const video = (this.#video = Object.assign(document.createElement("video"), { muted: true, playsInline: true, src: this.scene.video }));
    video.onerror = () => (video.usable = false);
    video.onloadeddata = () => {
      // Browsers disagree about a clip whose clock does not start at zero, and marks would come at the wrong time.
      const agrees = video.currentTime < 0.2 && (video.duration === Infinity || Math.abs(video.duration - this.scene.duration) < 0.5);
      video.usable = video.videoWidth > 0 && agrees;
      this.seek(this.time);
    };
  }
}
