// Gradio runs this once, with `props` and `trigger` in scope. The value is the limit, in bytes.
addEventListener("change", (event) => {
  const [chosen, kept] = [[...(event.target.files ?? [])], new DataTransfer()];
  for (const file of chosen) file.size > props.value ? trigger("refuse", { name: file.name, size: file.size }) : kept.items.add(file);
  if (kept.files.length === chosen.length) return;
  event.target.files = kept.files;
  if (!kept.files.length) event.stopPropagation();
}, true);
