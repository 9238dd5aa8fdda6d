// The reading view (see reading.py): it links each block of the result with its box on the page.
// It listens on the window, so it serves every view, whenever that is added.
/* exported Reading */
const Reading = (() => {
  const MARGIN_PX = 16; // left around what is brought into sight
  const NEAR_END_PX = 40; // a result that is scrolled this near to its end follows the stream
  const PANES = ".reading-page, .reading-text";
  const enlarged = new WeakSet(); // views
  let lit = null; // the view and the number of the block that is highlighted

  const findParts = () => (lit ? [...lit.view.querySelectorAll(`[data-block="${lit.number}"]`)] : []);

  // Return how far to scroll so that a span shows between two edges. Of one that is too long, the start shows.
  function measureShift(start, end, paneStart, paneEnd) {
    if (start >= paneStart && end <= paneEnd) return 0;
    const toStart = start - paneStart - MARGIN_PX;
    return start < paneStart ? toStart : Math.min(toStart, end - paneEnd + MARGIN_PX);
  }

  // Return the top and bottom of what shows of a pane, which the window or a scrolling chat may cut off.
  function measureSight(pane) {
    let [top, bottom] = [0, innerHeight];
    for (let node = pane; node !== document.body; node = node.parentElement) {
      if (getComputedStyle(node).overflowY === "visible") continue;
      const bounds = node.getBoundingClientRect();
      [top, bottom] = [Math.max(top, bounds.top), Math.min(bottom, bounds.bottom)];
    }
    return bottom - top > 2 * MARGIN_PX ? { top, bottom } : pane.getBoundingClientRect();
  }

  // Only the part's own pane scrolls. Anything further would move the other pane from under the pointer.
  function bringIntoSight(part) {
    const pane = part.closest(PANES);
    const inner = part.getBoundingClientRect();
    const { left } = pane.getBoundingClientRect();
    const { top, bottom } = measureSight(pane);
    const wantedTop = pane.scrollTop + measureShift(inner.top, inner.bottom, top, bottom);
    pane.scrollLeft += measureShift(inner.left, inner.right, left, left + pane.clientWidth);
    pane.scrollTop = wantedTop;
    // A pane that is partly cut off may have to show more than it can scroll to. Its content then moves the rest.
    pane.style.setProperty("--overshoot", `${Math.trunc(pane.scrollTop - wantedTop)}px`);
  }

  function highlight({ target }) {
    const part = target.closest?.(".reading [data-block]");
    for (const old of findParts()) {
      old.classList.remove("lit");
      old.closest(PANES).style.removeProperty("--overshoot");
    }
    lit = part ? { view: part.closest(".reading"), number: part.dataset.block } : null;
    for (const each of findParts()) {
      each.classList.add("lit");
      if (each !== part) bringIntoSight(each);
    }
  }

  function showZoom(view) {
    view.classList.toggle("enlarged", enlarged.has(view));
    view.querySelector(".reading-zoom")?.setAttribute("aria-pressed", enlarged.has(view));
  }

  function centrePage(pane) {
    pane.scrollLeft = (pane.scrollWidth - pane.clientWidth) / 2;
  }

  function toggleZoom({ target }) {
    if (!target.matches?.(".reading-zoom")) return;
    const view = target.closest(".reading");
    if (!enlarged.delete(view)) enlarged.add(view);
    showZoom(view);
    centrePage(view.querySelector(".reading-page"));
  }

  function moveFocus(event) {
    if (!event.target.matches?.(".reading-text > [data-block]")) return;
    const next = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.focus();
  }

  // Keep the newest block in sight in both panes. Once the page is finished, go back to its start for reading.
  function follow(view) {
    const text = view.querySelector(".reading-text");
    const page = view.querySelector(".reading-page");
    const isStreaming = view.matches(".streaming");
    text.scrollTop = isStreaming ? text.scrollHeight : 0;
    const box = page?.querySelector(`[data-block="${isStreaming ? text.children.length - 1 : 0}"]`);
    if (box) page.scrollTop = box.offsetTop - (isStreaming ? page.clientHeight / 2 : MARGIN_PX);
  }

  // Call `draw`, which changes the HTML inside `node` in place, and keep what the reader had chosen in its view.
  function redraw(node, draw) {
    const text = node.querySelector(".reading.streaming .reading-text");
    const isFollowing = text && text.scrollHeight - text.scrollTop - text.clientHeight < NEAR_END_PX;
    draw();
    const view = node.querySelector(".reading");
    if (!view) return;
    showZoom(view);
    if (lit?.view === view) for (const part of findParts()) part.classList.add("lit");
    else if (isFollowing) follow(view);
  }

  // A pointer that only lies where the content scrolls by has not pointed at anything, so this is not `pointerover`.
  addEventListener("pointermove", (event) => event.pointerType !== "touch" && highlight(event));
  addEventListener("click", highlight);
  addEventListener("touchmove", ({ target }) => target.closest?.(PANES)?.style.removeProperty("--overshoot"), { passive: true });
  addEventListener("focusin", highlight);
  addEventListener("click", toggleZoom);
  addEventListener("keydown", moveFocus);
  // A page that is wider than its pane starts with its margins out of sight. `load` neither bubbles nor reaches the window.
  document.addEventListener("load", ({ target }) => target.matches?.(".reading-sheet > img") && centrePage(target.closest(".reading-page")), true);

  return { redraw };
})();
