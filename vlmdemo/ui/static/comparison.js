// Gradio runs this once, with `element`, `props`, `trigger` and `watch` in scope.
const find = (selector) => element.querySelector(selector);
const numberOf = (item) => [...item.parentNode.children].indexOf(item);

// A child for each item, cloned from the blank one where there are too few.
function each(list, items, blank, draw) {
  while (list.children.length > items.length) list.lastElementChild.remove();
  items.forEach((item, at) => draw(list.children[at] ?? list.appendChild(find(blank).cloneNode(true)), item));
}

function render() {
  const { examples, busy = false, turns = [], vote = "", secret = false, save } = props.value;
  const chat = find(".chat");
  const begins = busy && !chat.classList.contains("busy");
  if (examples) fill(find(".examples"), examples);
  if (save) find("footer a").href = save;
  find("footer a").hidden = secret;
  chat.classList.toggle("empty", !turns.length);
  chat.classList.toggle("busy", busy);
  if (!busy) chat.classList.remove("stopping");
  each(find(".turns"), turns, ".blank > .exchange", (item, turn) => {
    Reply.fillParts(item.querySelector(".user"), turn);
    fill(item.querySelector(".together"), turn.together);
    each(item.querySelector(".cells"), turn.cells, ".blank > .card", (card, cell) => {
      fill(card.querySelector("header"), cell.head);
      fill(card.querySelector(".tiles"), cell.tiles ?? "");
      Reply.render(card.querySelector(".reply"), cell);
    });
  });
  fill(find(".vote"), vote);
  for (const button of element.querySelectorAll("footer button")) button.disabled = busy;
  if (begins) find(".turns").lastElementChild.scrollIntoView({ block: "nearest", behavior: "smooth" });
}

const pick = (control) => control && trigger("pick", { name: control.dataset.pick, value: control.value });
element.addEventListener("change", ({ target }) => pick(target.closest("select[data-pick]")));
element.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-do]");
  if (button) trigger("act", { do: button.dataset.do, at: Number(button.dataset.at ?? 0) });
  pick(target.closest("button[data-pick]"));
});
Reply.listen(element, (reply, request) =>
  trigger("show", { at: numberOf(reply.closest(".exchange")), column: numberOf(reply.closest(".card")), ...request }),
);
watch("value", render);
render();
