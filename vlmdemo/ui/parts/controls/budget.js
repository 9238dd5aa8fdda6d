// Gradio runs this once, with `element`, `props`, `trigger` and `watch` in scope.
// The value is "auto" for Fast, "released" for Full detail, or the text of a custom number.
const [slider, field] = element.querySelectorAll("input"); // the slider holds the budget's logarithm
let customBudget = "512"; // what Custom goes back to
let pause;

function show(budget) {
  const isTyping = document.activeElement === field; // an emptied field means "auto", but must stay while it is typed in
  const isCustom = isTyping || !["auto", "released"].includes(budget);
  for (const button of element.querySelectorAll("button")) button.ariaPressed = button.value === (isCustom ? "custom" : budget);
  element.querySelector(".number").hidden = !isCustom;
  if (Number(budget) > 0) {
    customBudget = budget;
    slider.value = Math.log2(budget);
    slider.ariaValueText = `${budget} visual tokens`;
  }
  if (!isTyping) field.value = isCustom ? budget : "";
}

function set(budget, wait = 0) {
  props.value = budget;
  show(budget);
  clearTimeout(pause);
  pause = setTimeout(() => trigger("input"), wait);
}

element.addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  target.focus(); // Safari would leave the focus in the field
  if (target.value === "custom") set(customBudget, 300);
  else set(target.value);
});
slider.addEventListener("input", () => {
  field.value = Math.round(2 ** slider.value);
  set(field.value, 60);
});
field.addEventListener("input", () => set(field.value.trim() || "auto", 300));
field.addEventListener("change", () => field.value.trim() || element.querySelector("[value=auto]").click());
watch("value", () => show(props.value));
show(props.value);
