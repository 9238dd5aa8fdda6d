/* global element, props, trigger, watch, Session */
// Carries grades from the report's frame, which has no access to the page, to the server, and the outcome back.
// Votes go the same way, with the `kind` "vote". So does the frame's request for pairs, with the `kind` "ballot",
// and the report's title and note, with the `kind` "note".
// A grade waits here until the server says that it is stored, so that it outlasts a lost reply, a rerun and a reload.
const STORAGE = "vlmdemo-grades";
const TYPING_PAUSE_MS = 500;
const REPLY_WAIT_MS = 5000;
const FIRST_RETRY_MS = 2000;
const LAST_RETRY_MS = 20000;

const frame = () => document.querySelector("#batch-outcome iframe");
// Each has its `batch`, the answer's or the vote's `id`, the `change`, any `error`, and `refused` if trying again is of no use.
let waiting = readStorage();
let sent = null; // One request at a time, so that a grade cannot overtake the one that it corrects.
let retryMs = FIRST_RETRY_MS;
let timer;
let listening = null; // the frame whose script has started, with the address that it had then
let heldLink = null; // a download that waits for the latest changes to be stored
let missed = []; // news for a frame that was still loading

function readStorage() {
  const error = "The page was reloaded before the server confirmed it. This page keeps trying.";
  return (Session.read(STORAGE).waiting ?? []).map((grade) => ({ ...grade, error }));
}

function count(grades) {
  const countKind = (noun) => grades.filter(({ kind }) => (kind ?? "grade") === noun).length;
  const counts = ["grade", "vote", "note"].map((noun) => [countKind(noun), noun]).filter(([number]) => number);
  return counts.map(([number, noun]) => `${number} ${noun}${number === 1 ? "" : "s"}`).join(" and ");
}

const isSaving = () => waiting.some(({ kind, error }) => kind !== "ballot" && !error);

function holdDownload(event) {
  const link = event.target.closest?.(":is(#batch-outcome, .opened nav) a[download]");
  if (!link || !isSaving()) return;
  event.preventDefault();
  heldLink = link;
}

// A change that has failed holds nothing up, since the page says that it is not saved.
function releaseDownload() {
  if (isSaving()) return;
  heldLink?.click();
  heldLink = null;
}

function show(news = {}) {
  releaseDownload();
  const given = waiting.filter(({ kind }) => kind !== "ballot");
  Session.write(STORAGE, { waiting: given.filter((grade) => !grade.refused) });
  const failed = given.filter((grade) => grade.error);
  element.querySelector("p").textContent = failed.length ? `${count(failed)} ${failed.length === 1 ? "is" : "are"} not saved. ${failed[0].error}` : "";
  const report = frame();
  if (!report) return;
  if (listening?.report !== report || listening.address !== report.src) {
    missed.push(news);
    return;
  }
  const batch = report.dataset.batch;
  const unsaved = waiting.filter((grade) => grade.batch === batch && !grade.kind);
  const unsavedVoting = waiting.filter((grade) => grade.batch === batch && ["vote", "ballot"].includes(grade.kind));
  const unsavedForeword = waiting.find((grade) => grade.batch === batch && grade.kind === "note")?.change;
  report.contentWindow.postMessage({ grading: true, unsaved, unsavedVoting, unsavedForeword, ...(news.batch === batch ? news : {}) }, "*");
}

function sendAfter(milliseconds) {
  clearTimeout(timer);
  timer = setTimeout(send, milliseconds);
}

function send() {
  const due = waiting.filter((grade) => !grade.refused);
  if (!due.length) return;
  const { batch } = due.find((grade) => grade.batch === frame()?.dataset.batch) ?? due[0];
  const grades = due.filter((grade) => grade.batch === batch);
  sent = { request: `${Date.now()}-${Math.random()}`, batch, grades, isOverdue: false };
  if (!navigator.onLine) return fail("There is no connection.");
  timer = setTimeout(() => fail("The server does not answer."), REPLY_WAIT_MS);
  trigger("grade", { request: sent.request, batch, changes: Object.fromEntries(grades.map(({ id, change }) => [id, change])) });
}

function fail(reason) {
  sent.isOverdue = true;
  for (const grade of waiting) {
    if (grade.batch === sent.batch && !grade.refused) grade.error = `${reason} This page keeps trying.`;
  }
  show();
  sendAfter(retryMs);
  retryMs = Math.min(2 * retryMs, LAST_RETRY_MS);
}

function receive({ request, error, stored, refused, summary, ballot }) {
  if (!sent || request !== sent.request) return;
  if (error) return fail(error);
  const { batch, grades } = sent;
  for (const grade of grades.filter(({ id }) => id in refused)) {
    Object.assign(grade, { error: refused[grade.id], refused: true });
  }
  // A grade that was changed meanwhile is another object, and so stays.
  waiting = waiting.filter((grade) => !(grades.includes(grade) && grade.id in stored));
  sent = null;
  retryMs = FIRST_RETRY_MS;
  show({ batch, stored, summary, ballot });
  sendAfter(0);
}

function add(batch, { kind, id, change, isTyping }) {
  const earlier = waiting.find((grade) => grade.batch === batch && grade.id === id);
  waiting = waiting.filter((grade) => grade !== earlier);
  waiting.push({ batch, kind, id, change: { ...earlier?.change, ...change } });
  show();
  if (sent && !sent.isOverdue) return;
  clearTimeout(timer);
  if (isTyping) sendAfter(TYPING_PAUSE_MS);
  else send();
}

function greet(report) {
  listening = { report, address: report.src };
  waiting = waiting.filter((grade) => !grade.refused);
  for (const news of [...missed.splice(0), {}]) show(news);
  if (!sent) sendAfter(0);
}

addEventListener("message", ({ source, data }) => {
  const report = frame();
  if (!source || source !== report?.contentWindow) return;
  if (data.report) greet(report);
  if (data.reveal) report.scrollIntoView({ block: "end" });
  if (data.grade) add(report.dataset.batch, data.grade);
});
addEventListener("click", holdDownload);
addEventListener("online", () => sent?.isOverdue && sendAfter(0));
watch("value", () => receive(props.value ?? {}));
sendAfter(FIRST_RETRY_MS);
