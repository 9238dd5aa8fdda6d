// Gradio runs this once, with `element`, `props`, `trigger` and `watch` in scope.
const [slider, field] = element.querySelectorAll("input"); // the slider holds the budget's logarithm
let pause;

function show(budget) {
  const named = ["auto", "released"].includes(budget);
  for (const button of element.querySelectorAll("button")) button.ariaPressed = button.value === budget;
  slider.classList.toggle("idle", named);
  if (Number(budget) > 0) slider.value = Math.log2(budget);
  slider.ariaValueText = named ? element.querySelector("[aria-pressed=true]").textContent : `${budget} visual tokens`;
  if (named || document.activeElement !== field) field.value = named ? "" : budget;
}

function set(budget, wait = 0) {
  props.value = budget;
  show(budget);
  clearTimeout(pause);
  pause = setTimeout(() => trigger("input"), wait);
}

element.addEventListener("click", ({ target }) => target.matches("button") && set(target.value));
slider.addEventListener("input", () => {
  field.value = Math.round(2 ** slider.value);
  set(field.value, 60);
});
field.addEventListener("input", () => set(field.value.trim() || "auto", 300));
watch("value", () => show(props.value));
show(props.value);
