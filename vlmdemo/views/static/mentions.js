// Inside one `.reply`, a mention and its marks light each other up.
(() => {
  const marksOf = (mention) => mention?.dataset.marks.split(" ").map(Number) ?? [];
  const light = (mention, on, visit) => {
    for (const viewer of mention?.closest(".reply").querySelectorAll("vlm-viewer") ?? []) viewer.light(on ? marksOf(mention) : [], visit);
  };
  for (const [name, on] of Object.entries({ pointerover: true, focusin: true, click: true, pointerout: false, focusout: false })) {
    addEventListener(name, ({ target }) => light(target.closest?.(".mention"), on, name === "click"));
  }
  addEventListener("mark", ({ target, detail }) => {
    for (const mention of target.closest(".reply")?.querySelectorAll(".mention") ?? []) mention.classList.toggle("lit", marksOf(mention).includes(detail));
  });
})();
