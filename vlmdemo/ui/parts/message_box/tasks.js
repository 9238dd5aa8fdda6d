// Gradio runs this once, with `element`, `props`, `trigger` and `watch` in scope.
// The value is the chosen task, or empty. The tab's selector, or its editor of columns, says which cannot be done.
const tab = element.closest("[role=tabpanel]");
const PLACEHOLDERS = {
  describe: "Send as it is, or add a wish",
  read: "Send as it is, or add a wish",
  markdown: "Send as it is, to convert each page",
  point: "What to point at, such as: mugs",
  detect: "What to draw boxes around, such as: mugs",
  outline: "What to outline, such as: the roof",
  count: "What to count, such as: coins",
  track: "What to follow through the video, such as: the ball",
  when: "What to find in the video, such as: a cat",
};

function render() {
  const cannot = tab.cannot ?? JSON.parse(tab.querySelector("[data-cannot]")?.dataset.cannot ?? "{}");
  const box = tab.querySelector(".message-box textarea");
  for (const button of element.querySelectorAll("button[value]")) {
    const chosen = button.value === props.value; // which stays, to be put right, if the next model cannot do it
    Object.assign(button, { ariaPressed: chosen, hidden: button.value in cannot && !chosen });
  }
  element.querySelector("p").textContent = cannot[props.value] ?? "";
  if (!box) return;
  box.usual ??= box.placeholder;
  box.placeholder = PLACEHOLDERS[props.value] ?? box.usual;
}

element.addEventListener("click", ({ target }) => {
  if (!target.matches("button[value]")) return;
  props.value = target.value === props.value ? "" : target.value;
  render();
  trigger("input");
  window.vlmdemo.refocus();
});
tab.addEventListener("endtask", () => {
  if (!props.value) return;
  props.value = "";
  render();
  trigger("input");
});
tab.addEventListener("abilities", render);
watch("value", render);
render();
