// Gradio runs this once, with `element`, `props` and `watch` in scope. It says why an address did not open.
/* global element, props, watch */
const notice = element.querySelector("p");

function render() {
  const text = props.value?.text ?? "";
  notice.hidden = !text;
  notice.firstChild.textContent = text;
}

notice.querySelector("button").addEventListener("click", () => (notice.hidden = true));
watch("value", render);
render();
