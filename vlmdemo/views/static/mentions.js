// Inside one `.reply`, a mention and its marks light each other up. A report does the same with viewers outside it.
const Mentions = (() => {
  const marksOf = (mention) => mention.dataset.marks.split(" ").map(Number);

  // Have the mentions in `scope` light their marks in the viewers that `findViewers(mention, isClick)` returns.
  function listen(scope, findViewers) {
    for (const [name, on] of Object.entries({ pointerover: true, focusin: true, click: true, pointerout: false, focusout: false })) {
      scope.addEventListener(name, ({ target }) => {
        const mention = target.closest?.(".mention");
        if (!mention) return;
        const isClick = name === "click";
        for (const viewer of findViewers(mention, isClick)) viewer.light(on ? marksOf(mention) : [], isClick);
      });
    }
  }

  // Light the mentions of one mark in `scope`, and no others.
  function light(scope, mark) {
    for (const mention of scope?.querySelectorAll(".mention") ?? []) mention.classList.toggle("lit", marksOf(mention).includes(mark));
  }

  listen(window, (mention) => mention.closest(".reply").querySelectorAll("vlm-viewer"));
  addEventListener("mark", ({ target, detail }) => light(target.closest(".reply"), detail));
  return { listen, light };
})();
