// On Hugging Face the page is in a frame that is resized to its content, and does not scroll. The frame's height then
// says nothing of the screen, so `--screen` and `--screen-top` are taken from the page around it.
(() => {
  const root = document.documentElement;
  const set = (name, pixels) => root.style.setProperty(name, `${Math.round(pixels)}px`);

  function follow() {
    const frame = window.parentIFrame;
    if (!frame || root.classList.contains("framed")) return;
    root.classList.add("framed");
    set("--screen", Math.min(Math.max(innerHeight, 600), screen.availHeight)); // in case the host never says

    // The host keeps one listener, and Gradio's toasts would take its place.
    let [latest, gradios] = [null, null];
    frame.getPageInfo((page) => {
      const header = page.offsetTop < page.clientHeight / 3 ? page.offsetTop : 0; // or else it is far down a page
      set("--screen", page.clientHeight - header);
      set("--screen-top", Math.max(page.scrollTop - page.offsetTop, 0));
      latest = page;
      gradios?.(page);
    });
    frame.getPageInfo = (listener) => {
      gradios = listener || null;
      if (latest) gradios?.(latest);
    };
  }

  addEventListener("gradio:iframe-resizer-ready", follow);
  follow();
})();
