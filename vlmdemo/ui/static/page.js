// What the whole page shares.
const shownTab = () => [...document.querySelectorAll("[role=tabpanel]")].find((tab) => tab.offsetParent);

window.vlmdemo = {
  stopping() {
    shownTab().querySelector(".chat.busy")?.classList.add("stopping");
    this.refocus();
  },
  // The button that had the focus is about to go. Not on a touch screen, where a keyboard would spring up.
  refocus() {
    if (matchMedia("(pointer: fine)").matches) shownTab()?.querySelector(".message-box textarea")?.focus({ preventScroll: true });
  },

  showTab(id) {
    const tab = document.querySelector(`#tabs [role=tab][data-tab-id="${id}"]`);
    tab.click();
    tab.focus(); // what had the focus is hidden now
  },

  // Wait until `find` returns something, and return that. It gives up after about a second.
  async waitFor(find) {
    for (let frame = 0; frame < 60 && !find(); frame++) await new Promise(requestAnimationFrame);
    return find();
  },
  // Scroll to a part that has just been drawn. The page around a frame can scroll there only once the frame has grown.
  async reveal(part, block = "nearest") {
    await new Promise(requestAnimationFrame);
    await this.waitFor(() => !window.parentIFrame || document.querySelector("#tabs").getBoundingClientRect().bottom + scrollY <= innerHeight);
    part.scrollIntoView({ block });
  },

  seenPicture: "", // the key of the picture in the tab that was left last, with which the Tiles tab opens
};

addEventListener("click", ({ target }) => {
  if (!target.closest?.("#tabs [data-tab-id]")) return;
  const viewer = shownTab()?.querySelector("#tiles vlm-viewer, #comparison .exchange:last-child vlm-viewer");
  window.vlmdemo.seenPicture = viewer?.scene?.key ?? "";
}, true);

// A saved conversation opens, also when it is chosen with the paper clip.
addEventListener("change", (event) => {
  const { target } = event;
  if (!target.closest?.(".message-box") || !target.files?.[0]?.name.endsWith(".vlmdemo")) return;
  event.stopPropagation();
  const [opener, chosen] = [document.querySelector("#opener input"), new DataTransfer()];
  chosen.items.add(target.files[0]);
  target.value = "";
  opener.files = chosen.files;
  opener.dispatchEvent(new Event("change", { bubbles: true }));
}, true);

// Send is replaced by Stop, and the paper clip once a file is attached. Each would take the focus with it.
addEventListener("click", ({ target }) => target.closest?.(".message-box .submit-button") && window.vlmdemo.refocus(), true);
addEventListener("change", ({ target }) => target.matches?.(".message-box input[type=file]") && window.vlmdemo.refocus(), true);

// Gradio reports typing on `keypress`, which pasting and Backspace do not fire.
addEventListener("input", ({ target }) => {
  if (target.dataset.testid === "textbox" && !target.closest(".message-box")) target.dispatchEvent(new KeyboardEvent("keypress"));
});

// The second half of a double click would land on Stop in place of Send, undo a second message, or be refused as busy.
// The browser says which click that is. Only taps go by the clock, since not every touch screen counts them.
(() => {
  const DOUBLE_TAP_MS = 500;
  let last = {}, tappedAt = -Infinity, isSecondTap = false;
  addEventListener("pointerdown", ({ pointerType, timeStamp }) => {
    isSecondTap = pointerType === "touch" && timeStamp - tappedAt < DOUBLE_TAP_MS;
    tappedAt = timeStamp;
  }, true);
  addEventListener("click", (event) => {
    const button = event.target.closest?.(".message-box :is(.submit-button, .stop-button), .chat button:is([data-do], [data-pick])");
    const kind = button && (button.dataset.do ?? button.dataset.pick ?? "send");
    const isSecondHalf = event.detail > 1 || (event.detail === 1 && isSecondTap);
    const isOnWhatTookItsPlace = last.button && !last.button.offsetParent && event.target.closest?.(".chat");
    const isRepeat = isSecondHalf && (isOnWhatTookItsPlace || (kind && kind === last.kind));
    if (!isRepeat) return void (last = { button, kind });
    event.stopPropagation();
    window.vlmdemo.refocus();
  }, true);
})();

addEventListener("click", ({ target }) => target.matches?.("[data-open]") && document.querySelector("#opener input").click());

addEventListener("click", ({ target, detail }) => {
  if (target.dataset?.tab) {
    window.vlmdemo.showTab(target.dataset.tab);
    window.vlmdemo.seenPicture = target.dataset.picture ?? "";
  }
  // A cure for a shrunk picture, which follows that picture's viewer, unless the card has only one.
  const cure = target.closest?.("[data-choose]");
  const viewers = [...(cure?.closest(".card").querySelectorAll("vlm-viewer") ?? [])];
  (viewers.findLast((viewer) => viewer.compareDocumentPosition(cure) & Node.DOCUMENT_POSITION_FOLLOWING) ?? viewers[0])?.picker.start(!detail);
});

// Files may be dropped or pasted anywhere on the page, not only on the message box.
(() => {
  const attach = (event, files) => {
    const saved = files?.[0]?.name.endsWith(".vlmdemo");
    const input = (saved ? document.querySelector("#opener") : shownTab())?.querySelector("input[type=file]");
    if (!input || !files?.length) return;
    event.preventDefault();
    event.stopPropagation();
    input.files = files;
    input.dispatchEvent(new Event("change", { bubbles: true }));
  };
  const highlight = (on) => document.body.classList.toggle("dropping", on);

  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    highlight(true);
  }, true);
  addEventListener("dragleave", (event) => event.relatedTarget || highlight(false), true);
  addEventListener("drop", (event) => {
    highlight(false);
    attach(event, event.dataTransfer.files);
  }, true);
  addEventListener("paste", (event) => {
    if (!event.target.closest?.("input, textarea")) attach(event, event.clipboardData.files);
  });
})();
