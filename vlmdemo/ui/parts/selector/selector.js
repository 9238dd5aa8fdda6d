// Gradio runs this once, with `element`, `props`, `trigger` and `watch` in scope.
const find = (selector) => element.querySelector(selector);
let request = 0;
let chosenAt = 0; // when the server took the latest choice, by its own clock

function choose(model) {
  find(".problem").textContent = "";
  find("dialog").ariaBusy = true;
  trigger("choose", { model, request: ++request });
}

function render() {
  const view = props.value;
  if (view.reply) chosenAt = view.began_at;
  if (view.began_at < chosenAt) return;
  const focused = document.activeElement?.closest("tr[data-model]")?.dataset.model;
  fill(find(".name"), view.name, "textContent");
  find(".name").dataset.model = view.model ?? "";
  fill(find(".device-warning"), view.warning, "textContent");
  for (const part of ["summary", "memory", "table"]) fill(find("." + part), view[part]);
  element.closest("#toolbar")?.classList.toggle("fixed", view.fixed);
  for (const part of element.querySelectorAll("[data-owner]")) part.hidden = !view.open;
  Object.assign(element.closest("[role=tabpanel]"), { cannot: view.cannot, examples: view.examples }).dispatchEvent(new Event("abilities"));
  if (focused) find(`tr[data-model="${CSS.escape(focused)}"] button`)?.focus();
  if (view.reply?.request !== request) return;
  find("dialog").ariaBusy = false;
  find(".problem").textContent = view.reply.problem;
  const [first, second] = view.reply.added;
  if (second) find(`tr[data-model="${CSS.escape(first)}"] button`)?.focus();
  else if (!view.reply.problem) find("dialog").close();
}

element.addEventListener("click", ({ target }) => {
  const row = target.closest("tr[data-model]");
  if (row) {
    choose(row.dataset.model);
  } else if (target.closest(".current")) {
    find(".problem").textContent = "";
    find("dialog").showModal();
    find("tr[aria-current=true] button")?.focus();
    trigger("refresh");
  } else if (target.matches(".close, dialog")) {
    find("dialog").close();
  }
});
element.addEventListener("submit", (event) => {
  event.preventDefault();
  choose(find("input").value);
});
watch("value", render);
render();
