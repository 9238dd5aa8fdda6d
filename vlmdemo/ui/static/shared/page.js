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

  // What a reload must not lose. Storage may be full, or barred in a frame.
  keep(name, value) {
    try { sessionStorage.setItem(`vlmdemo-${name}`, value); } catch {}
  },
  recall() {
    const reloaded = performance.getEntriesByType("navigation")[0]?.type === "reload"; // a duplicated tab starts afresh
    const kept = (name) => { try { return (reloaded && sessionStorage.getItem(`vlmdemo-${name}`)) || ""; } catch { return ""; } };
    const typed = document.querySelector("#message textarea")?.value;
    this.recalled = true;
    return [kept("chat"), { text: typed || kept("draft"), files: [] }];
  },
  drafted(box, name) {
    if (this.recalled && name === "message") this.keep("draft", box?.text ?? "");
    return (box?.files ?? []).map((file) => file.path).join();
  },
  // The message box less what was sent from it.
  less(box, sent) {
    const { text, files, name } = JSON.parse(sent);
    const typed = document.querySelector(`#${name} textarea`).value;
    return { text: typed.startsWith(text) ? typed.slice(text.length) : typed, files: box.files.slice(files) };
  },
};

// The second half of a double click would land on Stop in place of Send, or undo a second message.
(() => {
  let last = {};
  addEventListener("click", (event) => {
    const button = event.target.closest?.(".message-box :is(.submit-button, .stop-button), .chat :is(footer, [data-html=next]) [data-do]");
    if (!button) return;
    const click = { kind: button.dataset.do ?? "send", at: event.timeStamp };
    if (click.kind !== last.kind || click.at - last.at >= 500) return (last = click);
    event.stopPropagation();
    window.vlmdemo.refocus();
  }, true);
})();

addEventListener("click", ({ target }) => target.matches?.("[data-open]") && document.querySelector("#opener input").click());
addEventListener("change", (event) => {
  if (!event.target.matches("#opener input") || !document.querySelector(".chat:not(.empty)")) return;
  if (confirm("A saved chat replaces the one in the Chat tab, and a saved comparison the one in Compare. Go on?")) return;
  event.stopPropagation();
  event.target.value = "";
}, true);

// An attachment that the browser cannot show, such as HEIC, shows its name, with the signs that Gradio drops from it.
(() => {
  const names = new Map();
  const bare = (name) => name.replace(/[^\p{L}\p{N}]/gu, "");
  addEventListener("change", ({ target }) => [...(target.files ?? [])].forEach(({ name }) => names.set(bare(name), name)), true);
  addEventListener("error", ({ target }) => {
    if (!target.matches?.(".message-box img")) return;
    const name = decodeURIComponent(target.src.split("/").pop());
    target.alt = target.title = names.get(bare(name)) ?? name;
  }, true);
})();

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
