// Gradio runs this once, with `element`, `props`, `trigger`, `watch` and `constants` in scope. See export_dialog.py.
/* global element, props, trigger, watch, constants, saveFile */
const dialog = element.querySelector("dialog");
const form = element.querySelector("form");
const statusLine = form.querySelector("[role=status]");
const { heading, note } = form.elements;
heading.maxLength = constants.max_title_length;
note.maxLength = constants.max_note_length;

let itemId; // of the conversation that the fields were filled in for
let isTitleTyped = false;
let awaitedRequest = null; // each reply names its request, so that none is acted on twice

function startRequest() {
  awaitedRequest = String(Math.random());
  return awaitedRequest;
}

function say(text, isProblem = false) {
  statusLine.textContent = text;
  statusLine.className = isProblem ? "problem" : "hint";
}

function showDialog(id) {
  if (id !== itemId) {
    form.reset();
    isTitleTyped = false;
  }
  itemId = id;
  say("");
  dialog.showModal();
  heading.select();
  trigger("prepare", { request: startRequest() });
}

async function download(url, name) {
  try {
    const response = await fetch(url);
    if (!response.ok) return say(await response.text(), true);
    saveFile(await response.blob(), name);
    dialog.close();
  } catch {
    say("The server cannot be reached. Try again once it is back.", true);
  }
}

watch("value", () => {
  const { request, title, url, name, problem } = props.value ?? {};
  if (!request || request !== awaitedRequest) return;
  awaitedRequest = null;
  if (problem) {
    say(problem, true);
  } else if (url) {
    download(url, name);
  } else if (!isTitleTyped) {
    heading.value = title;
    if (document.activeElement === heading) heading.select();
  }
});

element.closest("[role=tabpanel]").addEventListener("click", ({ target }) => {
  if (target.matches("[data-export]")) showDialog(target.closest(".chat").dataset.item);
});
heading.addEventListener("input", () => (isTitleTyped = true));
dialog.querySelector(".close").addEventListener("click", () => dialog.close());
form.addEventListener("submit", (event) => {
  event.preventDefault();
  say("Making the file…");
  trigger("write", { request: startRequest(), format: event.submitter.value, title: heading.value, note: note.value });
});
