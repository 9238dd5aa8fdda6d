// Gradio runs this once, with `element`, `props`, `trigger` and `watch` in scope.
const find = (selector) => element.querySelector(selector);
const [dialog, search] = [find("dialog"), find("[type=search]")];
const KINDS = { chat: "Chat", comparison: "Comparison", batch: "Batch" };
const CONFIRM = "Delete for good?";
let pause;

function fillRow(item, { id, kind, title, updated, size, is_unsaved, is_running }) {
  const url = new URL(location);
  url.searchParams.set("open", id);
  item.dataset.id = id;
  Object.assign(item.querySelector("a"), { href: url, textContent: title, title });
  item.querySelector("small").textContent = `${KINDS[kind]}${is_running ? " · Running" : ""} · ${new Date(updated * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })}${is_unsaved ? " · Not stored" : size && ` · ${size}`}`;
  return item;
}

function render() {
  const { used, entries, more, query, keeping, problem, deleted } = props.value ?? {};
  if (deleted) Drafts.forget(deleted);
  if (used) document.querySelector("[data-history]").hidden = false;
  if (!entries) return;
  find(".keeping").textContent = keeping;
  find(".problem").textContent = problem;
  find(".none").textContent = more ? `${more} more are not listed. Search for them.` : entries.length ? "" : query ? "Nothing matches." : "Nothing here yet.";
  drawEntries(entries);
}

// A row that is still listed stays, with its focus and any name that is being typed in it.
function drawEntries(entries) {
  const list = find(".entries");
  const oldRows = new Map([...list.children].map((item) => [item.dataset.id, item]));
  const rows = entries.map((entry) => fillRow(oldRows.get(entry.id) ?? find(".blank > li").cloneNode(true), entry));
  for (const item of oldRows.values()) if (!rows.includes(item)) item.remove();
  rows.forEach((item, at) => {
    if (list.children[at] !== item) list.insertBefore(item, list.children[at] ?? null);
  });
}

function renaming(item, on) {
  const [title, form] = [item.querySelector("a"), item.querySelector("form")];
  title.hidden = item.querySelector(".rename").hidden = on;
  form.hidden = !on;
  if (on) Object.assign(form.firstElementChild, { value: title.textContent }).select();
}

addEventListener("click", ({ target }) => {
  if (!target.matches?.("[data-history]")) return;
  search.value = "";
  trigger("search", { query: "" });
  dialog.showModal();
});
addEventListener("popstate", () => trigger("went"));
element.addEventListener("click", (event) => {
  const [{ target }, item] = [event, event.target.closest("li")];
  if (target.matches(".close, dialog")) dialog.close();
  if (target.matches(".rename")) renaming(item, true);
  // The second half of a double click is no confirmation.
  if (target.matches(".remove") && target.textContent === CONFIRM && event.detail < 2) trigger("remove", { id: item.dataset.id, query: search.value });
  else if (target.matches(".remove")) target.textContent = CONFIRM;
  if (!target.matches("a") || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  dialog.close();
  trigger("choose", { id: item.dataset.id });
});
element.addEventListener("focusout", ({ target }) => target.matches(".remove") && (target.textContent = "Delete"));
element.addEventListener("submit", (event) => {
  event.preventDefault();
  const item = event.target.closest("li");
  trigger("rename", { id: item.dataset.id, name: event.target.firstElementChild.value, query: search.value });
  renaming(item, false);
});
dialog.addEventListener("close", () => element.querySelectorAll(".entries > li").forEach((item) => renaming(item, false)));
search.addEventListener("input", () => {
  clearTimeout(pause);
  pause = setTimeout(() => trigger("search", { query: search.value }), 150);
});
watch("value", render);
render();
