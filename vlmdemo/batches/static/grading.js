// Each cell's ruling, and grading by hand. The page that frames the report stores the grades; a file alone cannot.
function Grading(grades, form, body, { add, extend }) {
  const keys = document.querySelector("#keys");
  const on = () => form.grading.checked;
  const blind = () => on() && form.blind.checked;
  const score = (cell) => (typeof grades[cell.key]?.right === "boolean" ? +grades[cell.key].right : cell.score);
  const places = () => [...body.querySelectorAll("td[tabindex]")];
  const say = (text, bad) => Object.assign(keys.lastElementChild, { textContent: text, className: bad ? "problem" : "" });

  function order(row) {
    const numbers = row.cells.map((_, at) => at);
    return blind() ? (row.shuffled ??= numbers.map((at) => [Math.random(), at]).sort(([a], [b]) => a - b).map(([, at]) => at)) : numbers;
  }

  function reason({ rule, given }) {
    if (["fields", "F1"].includes(rule)) return `${rule}: ${given}`;
    if (rule === "text") return given ? `text: it holds “${given}”` : "text: it does not hold what was expected";
    if (!["choice", "yes or no", "number", "date"].includes(rule)) return rule ?? "";
    return given ? `${rule}: took “${given}”` : `${rule}: found no single answer`;
  }

  function attach(place, node, cell) {
    function draw() {
      const { right = null, note = "" } = grades[cell.key] ?? {};
      const value = blind() && right === null ? null : score(cell);
      node.replaceChildren();
      if (value !== null) {
        const words = value === 1 ? "✓ Right" : value ? `◐ ${Math.round(100 * value)}%` : "✗ Wrong";
        add(node, "b", { className: value === 1 ? "good" : value ? "" : "bad", textContent: words });
        add(node, "span", { className: "hint", textContent: right === null ? reason(cell) : "by hand" });
      }
      if (!on()) return note && add(node, "p", { className: "hint", textContent: `Note: ${note}` });
      const tools = add(node, "div", { className: "tools" });
      for (const [label, mark] of [["Right", true], ["Wrong", false]]) {
        add(tools, "button", { type: "button", tabIndex: -1, textContent: label, ariaPressed: right === mark, onclick: () => (set({ right: right === mark ? null : mark }), place.focus()) });
      }
      const field = add(tools, "input", { value: note, tabIndex: -1, maxLength: 2000, placeholder: "Note", ariaLabel: "Note" });
      field.onchange = () => set({ note: field.value }, false);
    }

    function set(change, redraw = true) {
      const { right, note } = (grades[cell.key] = { right: null, note: "", ...grades[cell.key], ...change });
      say("Saving…");
      parent.postMessage({ grade: { key: cell.key, right, note } }, "*");
      if (redraw) draw();
    }

    function move(step) {
      if (places().indexOf(place) + step >= places().length) extend();
      (places()[places().indexOf(place) + step] ?? place).focus();
    }

    draw();
    if (!on()) return;
    const width = () => place.parentElement.querySelectorAll("td[tabindex]").length;
    const actions = {
      r: () => (set({ right: true }), move(1)),
      w: () => (set({ right: false }), move(1)),
      u: () => set({ right: null }),
      n: () => node.querySelector("input").focus(),
      arrowright: () => move(1),
      arrowleft: () => move(-1),
      arrowdown: () => move(width()),
      arrowup: () => move(-width()),
    };
    place.tabIndex = 0;
    place.onkeydown = (event) => {
      if (event.target.matches("input")) return void (["Enter", "Escape"].includes(event.key) && place.focus());
      const action = !(event.ctrlKey || event.metaKey || event.altKey) && actions[event.key.toLowerCase()];
      if (action) (event.preventDefault(), action());
    };
  }

  function changed(control) {
    document.querySelector("#blind").hidden = keys.hidden = !on();
    document.body.classList.toggle("blind", blind());
    if (on() && control.type === "checkbox") places()[0]?.focus();
  }

  addEventListener("message", ({ source, data }) => {
    if (source !== parent || !data.grading) return;
    document.querySelector("#grading").hidden = false;
    if (data.summary) document.querySelector("#scores").innerHTML = data.summary; // escaped by the server
    if (data.summary || data.error) say(data.error ? `Not saved: ${data.error}` : "Saved.", data.error);
  });
  if (parent !== window) parent.postMessage({ report: true }, "*");
  return { attach, blind, changed, order, score };
}
