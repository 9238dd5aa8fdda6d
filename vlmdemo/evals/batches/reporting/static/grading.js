// Each cell's ruling, and grading by hand. The page that frames the report stores the grades; a file alone cannot.
function Grading(grades, form, body, { add, extend }) {
  const keys = document.querySelector("#keys");
  const on = () => form.grading.checked;
  const blind = () => on() && form.blind.checked;
  const isGraded = (cell) => typeof gradeOf(cell).right === "boolean";
  const isUnsure = (cell) => Boolean(cell.unsure) && !isGraded(cell);
  const unsureFields = (cell) => cell.fields.filter((field) => field.unsure).map((field) => field.name);
  const places = () => [...body.querySelectorAll("td[tabindex]")];
  const say = (text, bad) => Object.assign(keys.lastElementChild, { textContent: text, className: bad ? "problem" : "" });

  const redraws = new Map(); // by answer id
  const cells = new WeakMap(); // by the place that shows each
  let unsaved = new Map(); // by answer id: the `change` that the page is still to store, and any `error`

  // A grade counts while it is on its way, and no longer once storing it has failed.
  function gradeOf({ id }) {
    const waiting = unsaved.get(id);
    return { right: null, note: "", ...grades[id], ...(waiting?.error ? {} : waiting?.change) };
  }

  // A grade is about the fields that the rule was unsure of, or else about the whole answer.
  function score(cell) {
    if (!isGraded(cell)) return cell.score;
    const { right, fields } = gradeOf(cell);
    const waiting = unsaved.get(cell.id);
    const names = waiting && !waiting.error && "right" in waiting.change ? unsureFields(cell) : fields;
    if (!names?.length) return +right;
    return cell.fields.filter((field) => (names.includes(field.name) ? right : field.right)).length / cell.fields.length;
  }

  // Returns the first unsure cell from this position on. Their rows come first, so one more step of rows is enough.
  function findUnsure(start) {
    const find = () => places().slice(start).find((place) => isUnsure(cells.get(place)));
    if (!find()) extend();
    return find();
  }

  function describeUnsaved({ change, error }) {
    const marks = { true: "Right", false: "Wrong", null: "Undo" };
    const parts = [marks[change.right], "note" in change && "the note"].filter(Boolean);
    return `Not saved: ${parts.join(" and ")}. ${error}`;
  }

  function order(row) {
    const numbers = row.cells.map((_, at) => at);
    return blind() ? (row.shuffled ??= numbers.map((at) => [Math.random(), at]).sort(([a], [b]) => a - b).map(([, at]) => at)) : numbers;
  }

  function reason({ rule, given }) {
    if (["fields", "F1", "overlap"].includes(rule)) return `${rule}: ${given}`;
    if (!["text", "choice", "yes or no", "number", "date"].includes(rule)) return rule ?? "";
    return given ? `${rule}: took “${given}”` : `${rule}: found no single answer`;
  }

  function attach(place, node, cell) {
    const buttons = new Map(); // by the grade that each gives
    let field;

    // The tools are changed in place, so that news from the server does not disturb a note that is being typed.
    function draw() {
      const { right, note } = gradeOf(cell);
      const waiting = unsaved.get(cell.id);
      const value = blind() && right === null ? null : score(cell);
      const ruling = document.createDocumentFragment();
      if (value !== null && isUnsure(cell)) {
        const names = unsureFields(cell);
        const guess = `best guess ${value === 1 ? "right" : value ? `${Math.round(100 * value)}%` : "wrong"}; ${reason(cell)}`;
        add(ruling, "b", { className: "unsure", textContent: "? Unsure" });
        add(ruling, "span", { className: "hint", textContent: names.length ? `grade only ${names.join(", ")}` : guess });
      } else if (value !== null) {
        const words = value === 1 ? "✓ Right" : value ? `◐ ${Math.round(100 * value)}%` : "✗ Wrong";
        const isSaving = waiting && !waiting.error && "right" in waiting.change;
        add(ruling, "b", { className: value === 1 ? "good" : value ? "" : "bad", textContent: words });
        add(ruling, "span", { className: "hint", textContent: isSaving ? "saving…" : right === null ? reason(cell) : "by hand" });
      }
      if (waiting?.error) add(ruling, "p", { className: "problem", textContent: describeUnsaved(waiting) });
      if (note && !field) add(ruling, "p", { className: "hint", textContent: `Note: ${note}` });
      for (const old of node.querySelectorAll(":scope > :not(.tools)")) old.remove();
      node.prepend(ruling);
      for (const [mark, button] of buttons) button.ariaPressed = right === mark;
      if (field && field !== document.activeElement) field.value = waiting?.change.note ?? note;
    }

    function addTools() {
      const tools = add(node, "div", { className: "tools" });
      for (const [label, mark] of [["Right", true], ["Wrong", false]]) {
        const onclick = () => (set({ right: gradeOf(cell).right === mark ? null : mark }), place.focus());
        buttons.set(mark, add(tools, "button", { type: "button", tabIndex: -1, textContent: label, onclick }));
      }
      field = add(tools, "input", { tabIndex: -1, maxLength: 2000, placeholder: "Note", ariaLabel: "Note" });
      field.oninput = () => set({ note: field.value }, true);
      field.onchange = () => unsaved.has(cell.id) && set({ note: field.value });
    }

    function set(change, isTyping = false) {
      unsaved.set(cell.id, { change: { ...unsaved.get(cell.id)?.change, ...change } });
      say("Saving…");
      parent.postMessage({ grade: { id: cell.id, change, isTyping } }, "*");
      draw();
    }

    function move(step) {
      if (places().indexOf(place) + step >= places().length) extend();
      (places()[places().indexOf(place) + step] ?? place).focus();
    }

    // From an unsure cell, a grade moves on to the next such cell. Blind grading takes every cell in turn.
    function grade(right) {
      set({ right });
      if (cell.unsure && !blind()) findUnsure(places().indexOf(place) + 1)?.focus();
      else move(1);
    }

    cells.set(place, cell);
    if (on()) addTools();
    redraws.set(cell.id, draw);
    draw();
    if (!on()) return;
    const width = () => place.parentElement.querySelectorAll("td[tabindex]").length;
    const actions = {
      r: () => grade(true),
      w: () => grade(false),
      u: () => set({ right: null }),
      n: () => field.focus(),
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
    if (on() && control.type === "checkbox") ((!blind() && findUnsure(0)) || places()[0])?.focus();
  }

  addEventListener("message", ({ source, data }) => {
    if (source !== parent || !data.grading) return;
    document.querySelector("#grading").hidden = false;
    if (data.summary) document.querySelector("#scores").innerHTML = data.summary; // escaped by the server
    const touched = [...unsaved.keys(), ...Object.keys(data.stored ?? {})];
    Object.assign(grades, data.stored);
    unsaved = new Map(data.unsaved.map((grade) => [grade.id, grade]));
    for (const id of new Set([...touched, ...unsaved.keys()])) redraws.get(id)?.();
    const failed = data.unsaved.filter((grade) => grade.error);
    if (failed.length) say(`Not saved: ${failed.length === 1 ? "1 grade" : `${failed.length} grades`}. ${failed[0].error}`, true);
    else if (unsaved.size) say("Saving…");
    else if (data.stored) say("Saved.");
  });
  if (parent !== window) parent.postMessage({ report: true }, "*");
  return { attach, blind, changed, isUnsure, order, score };
}
