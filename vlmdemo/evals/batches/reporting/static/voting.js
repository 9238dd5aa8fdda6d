// "Which is better?", the blind view that takes votes, and the summary's offers.
// The page that frames the report stores the votes, and sends the *ballot*: the next pairs, and how far the voting is.
/* global BlindPair */
/* exported Voting */
function Voting(rows, familyNames, { add, block }) {
  const DOUBLE_TAP_MS = 350; // Nobody has read two answers by then.
  const CHOICES = [
    { outcome: "left", label: "Left", key: "arrowleft", keyLabel: "←" },
    { outcome: "tie", label: "Tie", key: "t", keyLabel: "T" },
    { outcome: "both_bad", label: "Both bad", key: "b", keyLabel: "B" },
    { outcome: "right", label: "Right", key: "arrowright", keyLabel: "→" },
  ];

  const blindPair = BlindPair(rows, { add, block });
  const cast = []; // The pairs that were voted on here and not undone, the latest last.
  let ballot = null;
  let unsaved = []; // What the page is still to send, each with its `kind`, its `change` and any `error`.
  let shown = null; // A pair is the ids of its left and right answers.
  let lastActionMs = -Infinity;

  const view = add(document.body, "div", { id: "voting", hidden: true, tabIndex: -1, role: "dialog", ariaLabel: "Which is better?" });
  const header = add(view, "header");
  add(header, "h2", { textContent: "Which is better?" });
  const progress = add(header, "p", { className: "progress", role: "status" });
  const undoButton = addButton(header, "Undo", "U", undo);
  addButton(header, "Close", "Esc", close);
  const enough = add(view, "p", { className: "enough", role: "status" });
  const problem = add(view, "p", { className: "problem", role: "alert" });
  const stage = add(view, "div", { className: "stage" });
  const footer = add(view, "footer");
  const choiceButtons = CHOICES.map(({ outcome, label, keyLabel }) => addButton(footer, label, keyLabel, () => vote(outcome)));
  // A vote that is not stored must stay in sight once the view is closed.
  const problemInReport = add(document.querySelector(".summary > .state, body > header"), "p", { className: "problem", role: "alert" });

  function addButton(parent, label, keyLabel, action) {
    const button = add(parent, "button", { type: "button", textContent: label });
    add(button, "kbd", { textContent: keyLabel, ariaHidden: true });
    button.onclick = ({ detail }) => {
      view.focus(); // A button that becomes disabled would take the keyboard with it.
      if (detail < 2) action(); // A slow double click outlasts DOUBLE_TAP_MS.
    };
    return button;
  }

  const countVotes = (count) => `${count.toLocaleString("en")} ${count === 1 ? "vote" : "votes"}`;
  const isSamePair = (one, other) => one.every((id) => other.includes(id));
  const listUnsavedVotes = () => unsaved.filter(({ kind }) => kind === "vote");

  // The ballot may be older than the latest votes, so their pairs are left out here.
  function listOpenPairs() {
    const waiting = listUnsavedVotes().filter(({ change }) => change.outcome);
    const taken = [...cast, ...waiting.map(({ change }) => [change.left, change.right])];
    return (ballot?.pairs ?? []).filter((pair) => blindPair.canDraw(pair) && !taken.some((other) => isSamePair(pair, other)));
  }

  function explainEmptyStage() {
    if (!ballot || unsaved.some(({ refused }) => !refused)) return "Waiting for the server to send the next pair…";
    if (ballot.pairs.length) return "The results have changed since this report was opened. Reload the page to go on.";
    return ballot.voteCount ? "No pair is left to vote on." : "There is nothing to vote on: no question has two different answers.";
  }

  function show(pair) {
    shown = pair ?? null;
    if (shown) {
      blindPair.draw(stage, shown, [ballot.names, familyNames].filter(Boolean).join("|"));
      listOpenPairs().slice(0, 2).forEach(blindPair.preload);
    } else {
      blindPair.clear(stage);
      add(stage, "p", { className: "empty", textContent: explainEmptyStage() });
    }
    drawState();
  }

  // It names no column, since the user could then tell whose style the pair on show has.
  function describeConclusion() {
    if (!ballot?.voteCount || ballot.conclusion === "open") return ballot?.sizeWarning ?? "";
    const reason = ballot.conclusion === "no_pairs" ? "No pairs are left that could show a winner." : "You have voted enough.";
    return `${reason} Close this view to see the ranking.`;
  }

  function drawState() {
    const votes = listUnsavedVotes();
    const failed = votes.filter(({ error }) => error);
    const isSaving = votes.length > failed.length;
    progress.textContent = ballot ? `${countVotes(ballot.voteCount)} saved${isSaving ? ", saving…" : ""}` : "";
    enough.textContent = describeConclusion();
    problemInReport.textContent = failed.length ? `Not saved: ${countVotes(failed.length)}. ${failed[0].error}` : "";
    problem.textContent = problemInReport.textContent || (unsaved.find(({ error }) => error)?.error ?? "");
    undoButton.disabled = !ballot || !cast.length;
    for (const button of choiceButtons) button.disabled = !shown;
  }

  function send(kind, id, change) {
    unsaved = [...unsaved.filter((each) => each.id !== id), { kind, id, change }];
    parent.postMessage({ grade: { kind, id, change } }, "*");
  }

  // An outcome of null takes a vote back. A pair has one id, so that its latest change replaces any that still waits.
  function sendVote([left, right], outcome) {
    send("vote", `vote:${[left, right].sort().join()}`, { left, right, outcome });
    lastActionMs = performance.now();
  }

  const isDoubleTap = () => performance.now() - lastActionMs < DOUBLE_TAP_MS;

  function vote(outcome) {
    if (!shown || isDoubleTap()) return;
    cast.push(shown);
    sendVote(shown, outcome);
    show(listOpenPairs()[0]);
  }

  function undo() {
    if (!ballot || !cast.length || isDoubleTap()) return;
    const last = cast.pop();
    sendVote(last, null);
    show(last);
  }

  function setOpen(isOpen) {
    view.hidden = !isOpen;
    document.body.classList.toggle("voting", isOpen);
  }

  // It starts from a new ballot, since the user may have looked up the last pair in the grid.
  function open() {
    setOpen(true);
    ballot = null;
    send("ballot", "ballot", {});
    show(null);
    view.focus({ preventScroll: true });
    parent.postMessage({ reveal: true }, "*");
  }

  function close() {
    setOpen(false);
    show(null);
    document.querySelector('[data-offer="vote"]')?.focus({ preventScroll: true });
  }

  addEventListener("keydown", (event) => {
    if (view.hidden || event.ctrlKey || event.metaKey || event.altKey) return;
    const key = event.key.toLowerCase();
    if (event.target.matches("input") && key.startsWith("arrow")) return; // They move a clip's slider.
    const choice = CHOICES.find((each) => each.key === key);
    const action = choice ? () => vote(choice.outcome) : { u: undo, escape: close }[key];
    if (action || (event.repeat && key === "enter")) event.preventDefault();
    if (!action || event.repeat) return;
    view.focus({ preventScroll: true }); // The focus may be on an answer, which is about to go.
    action();
  });

  // The summary is replaced after each vote, so its buttons have no listeners of their own.
  addEventListener("click", ({ target }) => {
    const offer = target.closest("#scores [data-offer]")?.dataset.offer;
    if (offer === "vote") open();
    else if (offer) parent.postMessage({ offer }, "*");
  });

  addEventListener("message", ({ source, data }) => {
    if (source !== parent || !data.grading) return;
    document.body.classList.add("in-page");
    unsaved = data.unsavedVoting;
    ballot = data.ballot ?? ballot;
    if (!view.hidden && !shown) show(listOpenPairs()[0]);
    else drawState();
  });
}
