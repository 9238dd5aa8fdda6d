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
  // A sign, alone or before one number and its currency. No letter precedes the digits, as in the cell's name A$1.
  const AMOUNT = /^ ?[+-] ?(?:(?:\p{Sc} ?|[A-Z]{1,3}\$? )?[.,]?\d[\d.,' ]*(?:(?:%|\p{Sc}|[A-Za-z]{1,3}) ?)?)?$/u;

  function textOf(cell) {
    const copy = cell.cloneNode(true);
    for (const math of copy.querySelectorAll("math")) math.replaceWith(math.querySelector("annotation").textContent);
    const text = copy.textContent.replace(/\s+/g, " ");
    // A spreadsheet would run text that begins like a formula.
    return /^ ?[=@+\-\uff1d\uff20\uff0b\uff0d]/.test(text) && !AMOUNT.test(text) ? `'${text}` : text;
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
