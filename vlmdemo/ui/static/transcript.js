// Gradio runs this once, with `element`, `props`, `trigger` and `watch` in scope.
const { refocus } = window.vlmdemo;
const find = (selector) => element.querySelector(selector);
const exchanges = () => props.value.exchanges ?? [];
const numberOf = (item) => [...item.parentNode.children].indexOf(item);

function act(action, at, text = "") {
  trigger("act", { do: action, at, text });
  refocus();
}

function render() {
  const { examples, busy = false } = props.value;
  const [chat, scroller, list] = [".chat", ".scroller", ".exchanges"].map(find);
  const begins = busy && !chat.classList.contains("busy");
  const streams = busy || chat.classList.contains("busy") || !list.children.length;
  const following = begins || (streams && scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60);

  find("footer a").href = props.value.save ?? "";
  if (examples) fill(find(".examples"), examples);
  chat.classList.toggle("empty", !exchanges().length);
  chat.classList.toggle("busy", busy);
  if (!busy) chat.classList.remove("stopping");
  while (list.children.length > exchanges().length) list.lastElementChild.remove();
  exchanges().forEach((parts, at) => {
    const item = list.children[at] ?? list.appendChild(find(".blank > li").cloneNode(true));
    Reply.fillParts(item.querySelector(".user"), parts);
    Reply.render(item.querySelector(".reply"), parts);
    if (begins) edit(item, false);
  });
  for (const button of element.querySelectorAll("footer button, [data-do=write]")) button.disabled = busy;
  if (following && exchanges().length) requestAnimationFrame(() => follow(scroller, list.lastElementChild));
}

// To the end, but not so far that the picture of its marks pushes the answer's last lines out of view.
function follow(scroller, item) {
  const end = item?.querySelector("[data-html=viewers]:not(:empty)")?.getBoundingClientRect().top ?? Infinity;
  scroller.scrollTop = Math.min(scroller.scrollHeight, scroller.scrollTop + end - scroller.getBoundingClientRect().top - 70);
}

function edit(item, open) {
  item.classList.toggle("editing", open);
  item.querySelector("form").hidden = !open;
  if (!open) return;
  item.querySelector("textarea").value = exchanges()[numberOf(item)].question;
  item.querySelector("textarea").focus();
}

element.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-do]");
  if (!button) return;
  const [action, item] = [button.dataset.do, button.closest(".exchange")];
  if (action === "write" || action === "cancel") edit(item, action === "write");
  else act(action, Number(button.dataset.at ?? exchanges().length - 1));
});
element.addEventListener("submit", (event) => {
  event.preventDefault();
  act("edit", numberOf(event.target.closest(".exchange")), event.target.querySelector("textarea").value);
});
element.addEventListener("keydown", (event) => {
  if (!event.target.matches("textarea") || event.isComposing) return;
  if (event.key === "Escape") edit(event.target.closest(".exchange"), false);
  if (event.key === "Enter" && !event.shiftKey) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
});
Reply.listen(element, (reply, request) => trigger("show", { at: numberOf(reply.closest(".exchange")), ...request }));
watch("value", render);
render();
