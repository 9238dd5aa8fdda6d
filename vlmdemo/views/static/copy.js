// Through the copy event, since navigator.clipboard exists only on https and localhost, and not in a sandboxed frame.
function copyToClipboard(text, html) {
  const put = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
    if (html) event.clipboardData.setData("text/html", html);
  };
  addEventListener("copy", put, { capture: true, once: true });
  const copied = document.execCommand("copy");
  removeEventListener("copy", put, true);
  return copied;
}

// An answer's code copies as it is, and its tables as cells for a spreadsheet.
(() => {
  function textOf(cell) {
    const copy = cell.cloneNode(true);
    for (const math of copy.querySelectorAll("math")) math.replaceWith(math.querySelector("annotation").textContent);
    // A spreadsheet would run text that begins like a formula.
    return copy.textContent.replace(/\s+/g, " ").replace(/^(?=[=@]|[+-](?![\d.,\s%]*$))/, "'");
  }

  addEventListener("click", ({ target }) => {
    if (!target.matches?.(".copyable > .copy")) return;
    const table = target.parentNode.querySelector("table");
    let [text, html] = [target.parentNode.lastElementChild.textContent, ""];
    if (table) {
      const [rows, plain] = [[...table.rows].map((row) => [...row.cells].map(textOf)), document.createElement("table")];
      for (const cells of rows) cells.reduce((row, cell) => ((row.insertCell().textContent = cell), row), plain.insertRow());
      text = rows.map((cells) => cells.map((cell) => (cell.startsWith('"') ? `"${cell.replaceAll('"', '""')}"` : cell)).join("\t")).join("\n");
      html = plain.outerHTML;
    }
    target.classList.toggle("done", copyToClipboard(text, html));
    setTimeout(() => target.classList.remove("done"), 1200);
  });
})();
