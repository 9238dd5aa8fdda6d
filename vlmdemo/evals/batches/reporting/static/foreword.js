// The editor for the user's own title and note. The page that frames the report stores them as they are typed.
(() => {
  const editor = document.createElement("div");
  editor.className = "foreword-editor";
  editor.hidden = true;
  editor.innerHTML = `
    <label>Title <input maxlength="200" dir="auto"></label>
    <label>Your note <textarea maxlength="5000" rows="3" dir="auto" placeholder="What you decided, and why"></textarea></label>
    <p><button type="button">Done</button> <span class="hint">Both are saved as you type.</span></p>`;
  // It stands outside the scores, which are replaced after each grade.
  document.querySelector("#scores").after(editor);
  const [title, note, done] = editor.querySelectorAll("input, textarea, button");
  const findButton = () => document.querySelector(".edit-foreword");
  let unsaved = null; // What the page has not stored yet, so that it need not be typed again.
  let shouldRefocus = false;

  function open() {
    title.value = unsaved?.title ?? document.querySelector(".own-title")?.textContent ?? "";
    note.value = unsaved?.note ?? document.querySelector(".own-note")?.textContent ?? "";
    editor.hidden = false;
    title.focus();
  }

  function close() {
    editor.hidden = true;
    shouldRefocus = Boolean(unsaved);
    findButton()?.focus();
  }

  function store() {
    unsaved = { title: title.value, note: note.value };
    parent.postMessage({ grade: { kind: "note", id: "foreword", change: unsaved, isTyping: true } }, "*");
  }

  editor.addEventListener("input", store);
  done.addEventListener("click", close);
  editor.addEventListener("keydown", ({ key, isComposing }) => {
    if (key === "Escape" && !isComposing) close();
  });
  addEventListener("click", ({ target }) => {
    if (target.closest(".edit-foreword")) open();
  });
  addEventListener("message", ({ source, data }) => {
    if (source !== parent || !data.grading) return;
    unsaved = data.unsavedForeword;
    if (!shouldRefocus || !data.summary) return;
    shouldRefocus = false;
    if (document.activeElement === document.body) findButton()?.focus(); // The new summary has a new button.
  });
})();
