// What the whole page shares.
window.vlmdemo = {
  // Fill a node only when its content has changed, so that selections, focus and playing videos survive a stream.
  fill(node, content, property = "innerHTML") {
    if (node.filledWith === content) return;
    node.filledWith = content;
    node[property] = content;
  },
  stopping() {
    document.querySelector("#transcript .chat.busy")?.classList.add("stopping");
  },
};

// Files may be dropped or pasted anywhere on the page, not only on the message box.
(() => {
  const attach = (event, files) => {
    const input = document.querySelector("#message input[type=file]");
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
