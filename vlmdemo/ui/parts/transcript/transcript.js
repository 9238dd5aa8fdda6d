// Gradio runs this once, with `element`, `props`, `trigger` and `watch` in scope.
// The value is an update (see transcript.py). It holds only the turns that may have changed since some revision.
const find = (selector) => element.querySelector(selector);
const numberOf = (item) => [...item.parentNode.children].indexOf(item);
const [chat, scroller, list] = [".chat", ".scroller", ".exchanges"].map(find);
let followedTo = 0; // where `follow` last scrolled to
const comparing = constants.kind === "comparison";
let shown = {}, acted = false, voted = false;

function act(action, at, text = "") {
  acted = true;
  if (action === "new") {
    Drafts.markNewPressed(constants.kind);
    trigger("renew");
  } else {
    trigger("act", { do: action, at, text, revision: shown.revision });
  }
  window.vlmdemo.refocus();
}

function resize(parent, count, blank) {
  while (parent.children.length > count) parent.lastElementChild.remove();
  while (parent.children.length < count) parent.append(find(`.blank > .${blank}`).cloneNode(true));
}

function drawTurn(item, turn) {
  item.classList.toggle("page", turn.page > 0);
  item.classList.toggle("later-page", turn.page > 1);
  item.classList.toggle("unasked", Boolean(turn.unasked));
  Reply.fillParts(item.querySelector(".user"), turn);
  fill(item.querySelector(".together"), turn.together ?? "");
  resize(item.querySelector(".cells"), turn.cells.length, "cell");
  turn.cells.forEach((parts, at) => {
    const cell = item.querySelector(".cells").children[at];
    cell.classList.toggle("card", comparing);
    fill(cell.querySelector("header"), parts.head ?? "");
    fill(cell.querySelector(".tiles"), parts.tiles ?? "");
    fill(cell.querySelector(".conversion-end"), parts.end ?? "");
    cell.whole = { markdown: parts.markdown, name: parts.file_name };
    Reply.render(cell.querySelector(".reply"), parts);
  });
}

function render() {
  const { id, revision, since, step, needs, count, turns, busy, undo, follow: follows, vote = "", secret = false } = props.value ?? {};
  if (!id) return;
  if (since && !(id === shown.id && [since, revision].includes(shown.revision))) {
    // This page has missed a change. Or the update is a late one for what it showed before, and is dropped.
    if (shown.asked !== revision && id === (shown.id ?? id)) trigger("redraw");
    return void (shown.asked = revision);
  }
  const [other, begins] = [id !== shown.id, busy && !chat.classList.contains("busy")];
  const streams = busy || chat.classList.contains("busy");
  // The end may have moved away since the last scroll, as when a picture loads. Only the visitor's own scrolling counts.
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  const following = other || begins || (streams && (isAtEnd || Math.abs(scroller.scrollTop - followedTo) < 2));
  const hasSkipped = needs > (shown.step ?? 0); // so many updates that some turn may have changed unseen
  shown = { id, revision, step: step ?? (busy && !other ? shown.step : 0) };

  if (follows || hasSkipped) trigger("redraw"); // `follows`: another page asked for this answer
  chat.dataset.item = id;
  fill(find(".undo-note"), undo, "textContent");
  find("[data-export]").hidden = secret;
  if (chat.classList.contains("loading") && document.activeElement === document.body) window.vlmdemo.refocus();
  chat.classList.remove("loading");
  chat.classList.toggle("empty", !count);
  chat.classList.toggle("busy", busy);
  if (!busy) chat.classList.remove("stopping");
  if (other) list.replaceChildren();
  resize(list, count, "exchange");
  for (const [at, turn] of Object.entries(turns)) drawTurn(list.children[at], turn);
  chat.classList.toggle("about-clip", Boolean([...list.querySelectorAll(".user figure")].at(-1)?.querySelector("video")));
  if (other) reopenEdit();
  fill(find(".vote"), vote);
  if (voted && find(".vote [data-do=new]")) showVoteResult();
  for (const item of begins && acted ? list.querySelectorAll(".editing") : []) edit(item, false);
  if (begins) acted = false;
  for (const button of element.querySelectorAll("footer button")) button.disabled = busy;
  if (!comparing && begins && !other) chat.scrollIntoView({ block: "nearest" }); // a phone may be down at the tile view
  if (comparing && begins) [...list.querySelectorAll(".exchange:not(.later-page)")].at(-1).scrollIntoView({ block: "nearest", behavior: "smooth" });
  else if (!comparing && following && count) requestAnimationFrame(() => follow(scroller, list.lastElementChild));
}

// A vote reveals what each column saw, which pushes the result down the page.
function showVoteResult() {
  voted = false;
  find(".vote [data-do=new]").focus({ preventScroll: true });
  window.vlmdemo.reveal(find(".chat > footer"));
}

// Scroll to the end, but not so far that a figure under the answer pushes its last lines out of view.
// A closer look or a search makes sense only with its question and picture, so those stay in view too.
function follow(scroller, item) {
  if (!item) return;
  const offsetOf = (part) => scroller.scrollTop + part.getBoundingClientRect().top - scroller.getBoundingClientRect().top;
  const marks = item.querySelector("[data-html=viewers]:not(:empty)");
  const limits = [scroller.scrollHeight];
  if (marks) limits.push(offsetOf(marks) - 70);
  const figure = item.querySelector(":is([data-html=closer], [data-html=search]):not(:empty)");
  if (figure) limits.push(Math.max(offsetOf(item) - 12, offsetOf(figure) - scroller.clientHeight / 2));
  scroller.scrollTop = Math.min(...limits);
  followedTo = scroller.scrollTop;
}

// An edit that is being typed outlasts a reload, such as the one that follows a lost connection.
function keepEdit(value) {
  Session.write("vlmdemo-edits", { ...Session.read("vlmdemo-edits"), [shown.id]: value });
}

function reopenEdit() {
  const { turn, question, text } = Session.read("vlmdemo-edits")[shown.id] ?? {};
  const item = list.children[turn];
  if (!item || item.querySelector("[data-text=question]").textContent !== question) return;
  edit(item, true);
  item.querySelector("textarea").value = text;
}

function edit(item, open) {
  if (!open) keepEdit(undefined);
  item.classList.toggle("editing", open);
  item.querySelector("form").hidden = !open;
  if (!open) return;
  item.querySelector("textarea").value = item.querySelector("[data-text=question]").textContent;
  item.querySelector("textarea").focus();
}

function pick(control) {
  if (!control) return;
  const time = Unanswered.add(element, control);
  trigger("pick", { name: control.dataset.pick, value: control.value, time });
}
element.addEventListener("change", ({ target }) => pick(target.closest("select[data-pick]")));
element.addEventListener("change", ({ target }) => {
  if (!target.matches("[data-box-format]")) return;
  const [turn, column] = [".exchange", ".cell"].map((part) => numberOf(target.closest(part)));
  const time = Unanswered.add(element, target);
  trigger("reformat", { name: `box format ${turn} ${column}`, turn, column, box_format: target.value, time });
});
element.addEventListener("click", ({ target }) => {
  voted = Boolean(target.closest("[data-pick=vote]"));
  pick(target.closest("button[data-pick]"));
  const button = target.closest("[data-do]");
  if (!button) return;
  const [action, cell] = [button.dataset.do, button.closest(".cell")];
  if (action === "write" || action === "cancel") edit(button.closest(".exchange"), action === "write");
  else act(action, Number(button.dataset.at ?? (cell ? numberOf(cell) : 0)));
});
element.addEventListener("click", ({ target }) => {
  if (!target.dataset.whole) return;
  const { markdown, name } = target.closest(".cell").whole;
  if (target.dataset.whole === "copy") Reply.copy(target, markdown);
  else saveFile(new Blob([markdown], { type: "text/markdown" }), name);
});
element.addEventListener("submit", (event) => {
  event.preventDefault();
  act("edit", numberOf(event.target.closest(".exchange")), event.target.querySelector("textarea").value);
});
element.addEventListener("input", ({ target }) => {
  const item = target.matches(".user textarea") && target.closest(".exchange");
  if (item) keepEdit({ turn: numberOf(item), question: item.querySelector("[data-text=question]").textContent, text: target.value });
});
element.addEventListener("keydown", (event) => {
  if (!event.target.matches("textarea") || event.isComposing) return;
  if (event.key === "Escape") edit(event.target.closest(".exchange"), false);
  if (event.key === "Enter" && !event.shiftKey) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
});
// A region from a viewer in this tab. The Tiles tab has no conversation, so its regions go to the chat.
const tab = element.closest("[role=tabpanel]");
addEventListener("region", ({ target, detail: { closer, ...region } }) => {
  if (!(tab.contains(target) || (!comparing && target.closest("#lineup")))) return;
  if (closer && !target.closest(".exchange").nextElementSibling) return act("closer", numberOf(target.closest(".cell")), String(region.box));
  trigger("region", region);
  if (!tab.contains(target)) window.vlmdemo.showTab("chat");
  requestAnimationFrame(() => {
    tab.querySelector(".message-box").scrollIntoView({ block: "nearest" });
    window.vlmdemo.refocus();
  });
});

// A chat's selector says which examples suit the model. A comparison keeps the plain ones that show at first.
function showExamples() {
  for (const card of tab.examples ? find(".examples").children : []) {
    card.hidden = !(card.dataset.at in tab.examples);
    card.querySelector("small").textContent = tab.examples[card.dataset.at] ?? "";
  }
}
tab.addEventListener("abilities", showExamples);
Reply.listen(element, (reply, request) =>
  trigger("show", { turn: numberOf(reply.closest(".exchange")), column: numberOf(reply.closest(".cell")), ...request }),
);
find(".welcome span").textContent = constants.welcome;
find(".welcome [data-open]").textContent = `open a saved ${constants.kind}`;
find(".examples").innerHTML = constants.examples;
showExamples();
watch("value", render);
render();
