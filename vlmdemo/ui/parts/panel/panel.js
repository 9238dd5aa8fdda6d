// Gradio runs this once, with `element`, `props`, `trigger` and `watch` in scope.
// A frame is told the page's theme.
const themed = (html) => html.replace(/"><\/iframe>/, `#${document.body.classList.contains("dark") ? "dark" : "light"}$&`);
function render() {
  const focused = element.contains(document.activeElement);
  fill(element.querySelector(".content"), themed(props.value ?? ""));
  element.querySelector("[data-cannot]")?.dispatchEvent(new Event("abilities", { bubbles: true }));
  // The button that was pressed may have gone with the redraw.
  if (focused && document.activeElement === document.body) takeFocus();
  element.dispatchEvent(new Event("drawn", { bubbles: true }));
}

// Focus the last control. Not one that removes something, which a second Enter would press: then the panel itself.
function takeFocus() {
  const last = [...element.querySelectorAll("select:not(details:not([open]) *), button:not(details *)")].at(-1);
  if (last && !/^(drop|clear|remove)/.test(last.dataset.pick)) return last.focus({ preventScroll: true });
  const content = element.querySelector(".content");
  content.tabIndex = -1;
  content.addEventListener("blur", () => content.removeAttribute("tabindex"), { once: true });
  content.focus({ preventScroll: true });
}

function pick(control) {
  if (!control) return;
  const time = Unanswered.add(element, control);
  trigger("pick", { name: control.dataset.pick, value: control.type === "checkbox" ? control.checked : control.value, time });
}

element.addEventListener("change", ({ target }) => pick(target.closest("[data-pick]")));
// On a closed menu, most browsers choose each entry that an arrow key passes over.
element.addEventListener("keydown", (event) => {
  if (!event.target.matches("select[data-opens-first]") || !event.key.startsWith("Arrow")) return;
  try {
    event.target.showPicker();
    event.preventDefault();
  } catch {
    // Older browsers lack it, and a frame from another origin may not use it. The key then works as usual.
  }
});
let pause;
element.addEventListener("input", ({ target }) => {
  clearTimeout(pause);
  if (target.matches(":is([type=text], textarea)[data-pick]")) pause = setTimeout(() => target === document.activeElement && trigger("typed", { name: target.dataset.pick, value: target.value, time: performance.now() }), 500);
});
// The second half of a double click would land on whatever has taken the button's place.
element.addEventListener("click", ({ target, detail }) => detail < 2 && pick(target.closest("button[data-pick]")));
element.addEventListener("submit", (event) => {
  const form = event.target.closest("form[data-submit]");
  if (!form) return;
  event.preventDefault();
  Unanswered.add(element);
  trigger("pick", { name: form.dataset.submit, value: form.querySelector("input").value });
  form.reset();
});
watch("value", render);
render();
