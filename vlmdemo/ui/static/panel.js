// Gradio runs this once, with `element`, `props`, `trigger` and `watch` in scope.
// A frame is told the page's theme.
const themed = (html) => html.replace(/"><\/iframe>/, `#${document.body.classList.contains("dark") ? "dark" : "light"}$&`);
const render = () => fill(element.querySelector(".content"), themed(props.value ?? ""));
const pick = (control) => control && trigger("pick", { name: control.dataset.pick, value: control.type === "checkbox" ? control.checked : control.value });

element.addEventListener("change", ({ target }) => pick(target.closest("[data-pick]")));
element.addEventListener("click", ({ target }) => pick(target.closest("button[data-pick]")));
watch("value", render);
render();
