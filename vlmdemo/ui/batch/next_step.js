// Brings the next step of a batch into view, and gives it the focus: Run after the example, then Stop, then the report.
(() => {
  const find = (selector) => document.querySelector(selector);
  let pressed = null; // "example" or "run", until the server's reply is drawn
  let wasRunning = false;

  // This also knows how far the page around a frame is scrolled.
  function isInView(part) {
    return new Promise((resolve) => {
      const observer = new IntersectionObserver(([{ isIntersecting }]) => {
        observer.disconnect();
        resolve(isIntersecting);
      });
      observer.observe(part);
    });
  }

  // The focus is left where it is if the visitor has put it somewhere else.
  async function handFocusTo(selector) {
    const button = await window.vlmdemo.waitFor(() => find(`${selector}:enabled`));
    if (document.activeElement.matches("body, #batch-run, #batch-stop, #batch-list .content")) button?.focus({ preventScroll: true });
  }

  async function showRun() {
    await handFocusTo("#batch-run");
    // The preview's pictures push the button down as they come.
    const listPictures = () => [...document.querySelectorAll("#batch-plan img")];
    await window.vlmdemo.waitFor(() => listPictures().length);
    await Promise.allSettled(listPictures().map((picture) => Object.assign(picture, { loading: "eager" }).decode()));
    if (await isInView(find("#batch-input"))) window.vlmdemo.reveal(find("#batch-buttons"));
  }

  function showProgress() {
    handFocusTo("#batch-stop");
    window.vlmdemo.reveal(find("#batch-outcome"));
  }

  // Only for a visitor who is watching the run, and not for one who is reading or typing elsewhere.
  async function showReport(hasJustPressed) {
    const isWatching = hasJustPressed || (await isInView(find("#batch-outcome")));
    if (!isWatching || document.activeElement.matches("input, textarea, select, dialog *")) return;
    handFocusTo("#batch-run");
    if (find("#batch-outcome iframe")) window.vlmdemo.reveal(find("#batch-buttons"), "start");
    else window.vlmdemo.reveal(find("#batch-outcome"));
  }

  addEventListener("click", ({ target }) => {
    if (target.closest?.("#batch-list [data-pick=example]")) pressed = "example";
    else pressed = target.closest?.("#batch-run, #batch-offers [data-action=run]") ? "run" : null;
  }, true);

  addEventListener("drawn", ({ target }) => {
    if (pressed === "example" && target.closest("#batch-list")) {
      pressed = null;
      showRun();
    }
    if (!target.closest("#batch-outcome")) return;
    const [isRunning, hasJustPressed] = [Boolean(target.querySelector(".waiting")), pressed === "run"];
    if (isRunning && hasJustPressed) showProgress();
    if (!isRunning && (wasRunning || hasJustPressed)) showReport(hasJustPressed);
    if (hasJustPressed) pressed = null;
    wasRunning = isRunning;
  });
})();
