// Gradio runs this once, with `element`, `props`, `trigger` and `watch` in scope.
const render = () => fill(element.querySelector(".content"), props.value ?? "");
const pick = (control) => control && trigger("pick", { name: control.dataset.pick, value: control.value });

element.addEventListener("change", ({ target }) => pick(target.closest("select[data-pick]")));
element.addEventListener("click", ({ target }) => pick(target.closest("button[data-pick]")));
watch("value", render);
render();
