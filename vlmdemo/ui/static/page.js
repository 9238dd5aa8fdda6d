// What the whole page shares.
const shownTab = () => [...document.querySelectorAll("[role=tabpanel]")].find((tab) => tab.offsetParent);
const pauses = {};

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
    document.querySelector(`#tabs [role=tab][data-tab-id="${id}"]`).click();
  },

  drafted(name, box, address) {
    Place.keepDraft(address, box?.text ?? "");
    // The server takes a draft on `blur`.
    clearTimeout(pauses[name]);
    pauses[name] = setTimeout(() => document.querySelector(`#${name} textarea`)?.dispatchEvent(new FocusEvent("blur")), 700);
    return (box?.files ?? []).map((file) => file.path).join();
  },
  // Each attachment gets its name, and the server's picture of it.
  preview(name) {
    const previews = JSON.parse(document.querySelector(`#${name}-previews :is(input, textarea)`).value || "[]");
    document.querySelectorAll(`#${name} .thumbnail-wrapper`).forEach((item, at) => {
      const [title = "", picture] = previews[at] ?? [];
      item.title = item.dataset.name = title;
      item.toggleAttribute("data-drawn", Boolean(picture));
      item.style.setProperty("--picture", picture ? `url("${new URL(picture, document.baseURI)}")` : "none");
    });
  },
  // The message box less what was sent from it.
  less(box, sent) {
    const { text, files, name } = JSON.parse(sent);
    const typed = document.querySelector(`#${name} textarea`).value;
    return { text: typed.startsWith(text) ? typed.slice(text.length) : typed, files: box.files.slice(files) };
  },
};

// A restored draft's files are drawn whenever their tab is first opened.
addEventListener("animationstart", ({ animationName, target }) => {
  if (animationName === "attached") window.vlmdemo.preview(target.closest(".message-box").id);
});

// Gradio reports typing on `keypress`, which pasting and Backspace do not fire.
addEventListener("input", ({ target }) => {
  if (target.dataset.testid === "textbox" && !target.closest(".message-box")) target.dispatchEvent(new KeyboardEvent("keypress"));
});

// The second half of a double click would land on Stop in place of Send, undo a second message, or be refused as busy.
(() => {
  let last = {};
  addEventListener("click", (event) => {
    const button = event.target.closest?.(".message-box :is(.submit-button, .stop-button), .chat button:is([data-do], [data-pick])");
    if (event.detail > 1 && last.gone?.() && event.target.closest?.(".chat")) return event.stopPropagation(); // on what took its place
    if (!button) return;
    const click = { kind: button.dataset.do ?? button.dataset.pick ?? "send", at: event.timeStamp, gone: () => !button.offsetParent };
    if (click.kind !== last.kind || click.at - last.at >= 500) return (last = click);
    event.stopPropagation();
    window.vlmdemo.refocus();
  }, true);
})();

addEventListener("click", ({ target }) => target.matches?.("[data-open]") && document.querySelector("#opener input").click());

addEventListener("click", ({ target, detail }) => {
  if (target.dataset?.tab) window.vlmdemo.showTab(target.dataset.tab);
  // A cure for a shrunk picture, which follows that picture's viewer.
  const cure = target.closest?.("[data-choose]");
  const viewers = [...(cure?.closest(".card").querySelectorAll("vlm-viewer") ?? [])];
  viewers.findLast((viewer) => viewer.compareDocumentPosition(cure) & Node.DOCUMENT_POSITION_FOLLOWING)?.picker.start(!detail);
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
  addEventListener("click", ({ target }) => {
    if (!target.matches?.("[data-camera]")) return;
    const input = Object.assign(document.createElement("input"), { type: "file", accept: "image/*", onchange: (event) => attach(event, input.files) });
    input.setAttribute("capture", "environment");
    input.click();
  });
  addEventListener("paste", (event) => {
    if (!event.target.closest?.("input, textarea")) attach(event, event.clipboardData.files);
  });
})();
