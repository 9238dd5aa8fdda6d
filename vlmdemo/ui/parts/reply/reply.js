// One answer (see reply.py), wherever the page shows it.
const Reply = (() => {
  const FRAME = `
    <div data-html="progress" role="status"></div>
    <details><summary>Reasoning</summary><p data-text="reasoning" dir="auto"></p></details>
    <div data-html="answer" class="prose-text"></div>
    <div data-html="gaps"></div>
    <div data-html="search"></div>
    <div data-html="player"></div>
    <div data-html="check"></div>
    <div data-html="guide" role="status"></div>
    <div data-html="viewers"></div>
    <div data-html="closer"></div>
    <p data-text="error" class="problem" role="alert"></p>
    <div data-html="notes"></div>
    <div data-html="format"></div>
    <div data-html="next"></div>
    <div class="under">
      <div data-html="actions"></div>
      <button type="button" class="quiet more" aria-expanded="false" title="Other views of this answer, and its figures">More</button>
      <div data-html="views"></div>
      <ul data-html="facts"></ul>
    </div>`;

  function render(node, parts) {
    if (!node.firstElementChild) node.innerHTML = FRAME;
    const heated = node.parts && `${node.parts.viewers}` !== `${parts.viewers}` && parts.answer?.join?.("").includes("aria-current");
    node.parts = { raw: parts.raw, marks: parts.marks, viewers: `${parts.viewers}` };
    const isChoosingFormat = node.querySelector("[data-box-format]:focus");
    Reading.redraw(node, () => fillParts(node, parts));
    if (isChoosingFormat) node.querySelector("[data-box-format]")?.focus();
    for (const part of heated ? ["viewers", "answer"] : []) node.querySelector(`[data-html=${part}]`).scrollIntoView({ block: "nearest" });
    node.querySelector("details").hidden = !parts.reasoning;
    node.querySelector(".under > .more").hidden = !parts.views;
    if (parts.actions?.includes("data-keep")) showFirstMoment(node);
  }

  // Once a search has its answer, the player shows what it found, unless the visitor has moved it.
  function showFirstMoment(node) {
    const moment = node.querySelector("[data-html=search] [data-play]");
    const viewer = node.querySelector("[data-html=search] vlm-viewer");
    if (!moment || viewer?.player?.time !== 0 || viewer.hasShownMoment) return;
    const [start, end] = moment.dataset.play.split(",").map(Number);
    viewer.hasShownMoment = true;
    viewer.share({ playing: false, time: (start + end) / 2 });
  }

  function fillParts(node, parts) {
    for (const part of node.querySelectorAll("[data-html]")) fill(part, parts[part.dataset.html] ?? "");
    for (const part of node.querySelectorAll("[data-text]")) fill(part, parts[part.dataset.text] ?? "", "textContent");
  }

  function copy(button, text) {
    if (!copyToClipboard(text)) return;
    button.label ??= button.textContent;
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = button.label), 1200);
  }

  // A table of fields is copied as rows of a name and a value with a tab between, which a spreadsheet takes as cells.
  function readShownText(reply) {
    const rows = [...reply.querySelectorAll("[data-html=answer] .field-table tbody tr")];
    if (rows.length) return rows.map((row) => [row.cells[0], row.cells[1]].map(writeCell).join("\t")).join("\n");
    return reply.querySelector("[data-html=answer] > .verbatim")?.textContent ?? reply.parts.raw;
  }

  function writeCell({ textContent }) {
    const text = textContent.replace(/\s+/g, " ").trim();
    const isFormula = /^[=+@-]/.test(text) && !/^[+-][\d.,]+$/.test(text);
    if (isFormula) return `'${text}`;
    return text.includes('"') ? `"${text.replaceAll('"', '""')}"` : text;
  }

  function showOdds(token) {
    document.querySelector("#odds")?.remove();
    for (const word of document.querySelectorAll(".tokens .pointed")) word.classList.remove("pointed");
    if (!token) return;
    const whole = token.closest(".attention") ? token.parentNode.querySelectorAll(`[data-word="${token.dataset.word}"]`) : [token];
    for (const part of whole) part.classList.add("pointed");
    if (token.closest(".attention")) return;
    const table = Object.assign(document.createElement("table"), { id: "odds", role: "tooltip" });
    const own = [token.textContent, Number(token.style.getPropertyValue("--p")), "chosen"];
    for (const [text, chance, className = ""] of [own, ...JSON.parse(token.dataset.odds)].sort((one, other) => other[1] - one[1])) {
      const row = Object.assign(table.insertRow(), { className });
      row.insertCell().textContent = text.replaceAll("\n", "↵").replaceAll("\t", "⇥").replace(/^ +/, (spaces) => "␣".repeat(spaces.length));
      row.insertCell().textContent = chance < 0.001 ? "< 0.1%" : `${(100 * chance).toFixed(1)}%`;
    }
    document.body.append(table);
    const [{ left, top, bottom }, { offsetWidth, offsetHeight }] = [token.getBoundingClientRect(), table];
    table.style.left = `${Math.min(left, innerWidth - offsetWidth - 8)}px`;
    table.style.top = `${bottom + offsetHeight + 8 > innerHeight ? top - offsetHeight - 4 : bottom + 4}px`;
  }

  // `ask(reply, request)` goes to the server: another view of the answer, or the attention for one of its tokens.
  function listen(element, ask) {
    const isRelative = (reply) => reply.querySelector("[data-relative]")?.ariaPressed === "true";
    const attend = (reply, token, relative = isRelative(reply)) => ask(reply, { view: "attention", token: Number(token?.dataset.word ?? 0), relative });
    const look = (token) => token?.closest(".attention") && attend(token.closest(".reply"), token);
    element.addEventListener("click", ({ target }) => {
      const [reply, button] = [target.closest(".reply"), target.closest("button")];
      const { view, keep } = button?.dataset ?? {};
      if (view) ask(reply, { view: button.ariaPressed === "true" ? "" : view, token: null, relative: false });
      else if (button?.matches("[data-relative]")) attend(reply, reply.querySelector(".tokens [aria-current]"), !isRelative(reply));
      else if (button?.matches(".under > .more")) button.ariaExpanded = reply.classList.toggle("unfolded");
      else if (keep === "copy") copy(button, readShownText(reply));
      else if (keep) saveFile(new Blob([reply.parts.marks], { type: "application/json" }), "marks.json");
      else look(target.closest("[data-word]"));
    });
    element.addEventListener("pointerover", ({ target }) => showOdds(target.closest("[data-word]")));
    element.addEventListener("pointerleave", ({ pointerType }) => pointerType === "mouse" && showOdds(null));
    element.addEventListener("focusout", ({ target }) => target.matches(".tokens") && showOdds(null));
    element.addEventListener("keydown", (event) => {
      const [list, step] = [event.target, { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
      if (!list.matches(".tokens")) return;
      const pointed = [...list.querySelectorAll(".pointed, :scope:not(:has(.pointed)) > [aria-current]")];
      if (event.key === "Enter") look(pointed[0]);
      if (step) showOdds((step > 0 ? pointed.at(-1)?.nextElementSibling : pointed[0]?.previousElementSibling) ?? list.firstElementChild);
    });
  }

  return { render, fillParts, copy, listen };
})();
