/* global element, fill, props, trigger, Unanswered, watch */
// Shows the form for a judge or a reference column when the report offers one. The server's half is offers.py.
const TYPING_PAUSE_MS = 400;
const content = element.querySelector(".content");
let isOpening = false;
let pause;

function openForm(offer) {
  isOpening = true;
  Unanswered.add(element);
  trigger("choose", { offer, action: "open", values: {} });
}

// Each event carries the whole form, so a press cannot overtake what was typed just before it.
function send(action) {
  clearTimeout(pause);
  const form = content.querySelector("form");
  if (!form) return;
  const time = Unanswered.add(element, form.querySelector("select"));
  trigger("choose", { name: "form", offer: form.dataset.form, action, values: Object.fromEntries(new FormData(form)), time });
}

function render() {
  // A new estimate must not undo what has been typed since it was asked for.
  const typed = isOpening ? undefined : content.querySelector("textarea")?.value;
  fill(content, props.value ?? "");
  const criteria = content.querySelector("textarea");
  if (criteria && typed !== undefined && criteria.value !== typed) criteria.value = typed;
  if (!isOpening || !content.firstChild) return;
  isOpening = false;
  content.querySelector("select")?.focus({ preventScroll: true });
  content.scrollIntoView({ block: "nearest" });
}

addEventListener("message", ({ source, data }) => {
  const report = document.querySelector("#batch-outcome iframe");
  if (source && source === report?.contentWindow && ["judge", "reference"].includes(data.offer)) openForm(data.offer);
});
addEventListener("click", ({ target }) => {
  if (target.matches?.("#batch-chosen [data-offer]")) openForm(target.dataset.offer);
});
element.addEventListener("change", ({ target }) => {
  if (target.name !== "judge") return;
  content.querySelector("[data-action=run]").disabled = true; // Until the cost with this model is shown.
  send("estimate");
});
element.addEventListener("input", ({ target }) => {
  if (target.name !== "criteria") return;
  clearTimeout(pause);
  pause = setTimeout(() => send("estimate"), TYPING_PAUSE_MS);
});
element.addEventListener("click", ({ target, detail }) => {
  if (target.dataset.action && detail < 2) send(target.dataset.action);
});
element.addEventListener("submit", (event) => event.preventDefault());
watch("value", render);
render();
