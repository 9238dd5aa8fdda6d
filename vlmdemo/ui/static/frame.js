// On Hugging Face the page is in a frame that is resized to its content, and does not scroll. The frame's height then
// says nothing of the screen, so `--screen` and `--dialog-top` are taken from the page around it.
(() => {
  const GAP = 16;
  const set = (name, pixels) => document.documentElement.style.setProperty(name, `${Math.round(pixels)}px`);
  let following = false;

  function follow() {
    const [frame, content] = [window.parentIFrame, document.querySelector("#tabs")];
    if (following || !frame) return;
    if (!content) return setTimeout(follow, 50);
    following = true;

    // Gradio gives up after a few growths in a row, as while the page loads or answers stream, so this takes over.
    const resize = frame.size;
    frame.size = () => {};
    let screenHeight = Math.min(Math.max(innerHeight, 600), screen.availHeight); // until the host says
    const fit = () => resize(Math.ceil(Math.max(content.getBoundingClientRect().bottom + scrollY + GAP, screenHeight)));
    set("--screen", screenHeight);
    set("--dialog-top", GAP);
    for (const part of [content, document.querySelector("#masthead")]) new ResizeObserver(fit).observe(part);

    // The host keeps one listener, and Gradio's toasts would take its place.
    let [latest, gradios] = [null, null];
    frame.getPageInfo((page) => {
      const header = page.offsetTop < page.clientHeight / 3 ? page.offsetTop : 0; // or else it is far down a page
      if (screenHeight !== page.clientHeight - header) {
        set("--screen", (screenHeight = page.clientHeight - header));
        fit();
      }
      set("--dialog-top", Math.max(page.scrollTop - page.offsetTop, 0) + GAP);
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
