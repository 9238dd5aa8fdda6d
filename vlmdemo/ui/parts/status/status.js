// Gradio runs this once, with `element` and `trigger` in scope.
// It keeps the page in touch with the server: it hands in the drafts, has a tab catch up when it is out of date, says
// when the server is out of reach or cannot store, and clears the page when its login ends. See server/pulse.py.
/* global element, trigger, Drafts, Place, Session */
const EVERY_MS = 3000;
const TYPING_PAUSE_MS = 500;
const TIMEOUT_MS = 60_000; // storing a large attachment takes a while
const CATCH_UP_AGAIN_MS = 15_000;
const STREAM_LAG_MS = 5000; // how long the end of an answer may take to arrive and be drawn
const UNREACHABLE = "The server cannot be reached. Your message is kept here, and can be sent once it is back.";
// Gradio finds a component's events by reading its script, so each is spelt out.
const catchUp = {
  chat: () => trigger("outdated_chat"),
  comparison: () => trigger("outdated_comparison"),
  batch: () => trigger("outdated_batch"),
};
const logouts = new BroadcastChannel(`vlmdemo-logout ${location.pathname}`);
const nextCatchUp = {}; // by kind: what the outdated tab shows, and when it is to catch up
let build, timer, underWay, isWantedAgain, hasLeft;

function say(text, offersHistory = false) {
  const line = element.querySelector("p");
  line.hidden = !text;
  line.querySelector("button").hidden = !offersHistory;
  if (line.firstChild.textContent !== text) line.firstChild.textContent = text;
}

function describeTabs() {
  const tabs = {};
  for (const { kind, id, revision } of Object.values(Place.addresses)) {
    const transcript = document.querySelector(`.chat[data-item="${id}"]`);
    tabs[kind] = { id, revision, busy: transcript?.classList.contains("busy") ?? null };
  }
  return tabs;
}

function post(tabs, options) {
  const { token, visitor, page } = Place.addresses.chat;
  const body = JSON.stringify({ token, visitor, page, tabs, drafts: Drafts.unstored() });
  return fetch("pulse", { method: "POST", headers: { "Content-Type": "application/json" }, body, ...options });
}

// Show nothing more of this login, and let the server say what comes next: the login form, or another login's page.
function leave(address) {
  hasLeft = true;
  document.body.replaceChildren();
  if (address) location.assign(address);
  else location.reload();
}

function takeReply(reply, tabs) {
  build ??= reply.build;
  if (build !== reply.build) return location.reload();
  Drafts.markStored(reply.stored);
  say(reply.problem, true);
  if (reply.problem) Drafts.keepFiles();
  const tabsNow = describeTabs();
  for (const [kind, shown] of Object.entries(tabs)) {
    const state = JSON.stringify(shown);
    if (state !== JSON.stringify(tabsNow[kind])) continue; // the reply is about what the tab showed before
    if (shown.id in reply.listed) Place.markListed(kind, reply.listed[shown.id]);
    if (reply.outdated.includes(kind)) catchUpIfDue(kind, state, shown.busy);
    else delete nextCatchUp[kind];
  }
}

// A busy tab first waits for its own stream, since a pulse can learn of an answer's end before the stream has brought it.
function catchUpIfDue(kind, state, isBusy) {
  if (nextCatchUp[kind]?.state !== state) nextCatchUp[kind] = { state, time: Date.now() + (isBusy ? STREAM_LAG_MS : 0) };
  if (Date.now() < nextCatchUp[kind].time) return;
  nextCatchUp[kind].time = Date.now() + CATCH_UP_AGAIN_MS;
  catchUp[kind]();
}

async function ask() {
  const tabs = describeTabs();
  try {
    const response = await post(tabs, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (hasLeft) return;
    if (response.status === 401) leave();
    else if (response.ok) takeReply(await response.json(), tabs);
    else say(response.status === 413 ? await response.text() : UNREACHABLE);
  } catch {
    say(UNREACHABLE);
  }
}

async function pulse() {
  clearTimeout(timer);
  if (hasLeft) return;
  if (underWay) {
    isWantedAgain = true;
    return underWay;
  }
  const hasNews = Object.keys(Drafts.unstored()).length > 0;
  if (Place.addresses.chat && (hasNews || !document.hidden)) await (underWay = ask());
  underWay = null;
  pulseIn(isWantedAgain ? 0 : EVERY_MS);
  isWantedAgain = false;
}

function pulseIn(delay) {
  clearTimeout(timer);
  timer = setTimeout(pulse, delay);
}

async function forgetLogin(address) {
  hasLeft = true;
  await Drafts.forgetAll();
  Session.clear();
  leave(address);
}

async function logOut(link) {
  await underWay;
  await pulse(); // so that the drafts are there at the next login
  try {
    await fetch(link.href, { redirect: "manual" });
  } catch {
    return say("The server cannot be reached, so you are still logged in.");
  }
  logouts.postMessage("");
  forgetLogin(link.href);
}

Drafts.listen((haveFilesChanged) => pulseIn(haveFilesChanged ? 0 : TYPING_PAUSE_MS));
logouts.onmessage = () => forgetLogin(location.pathname);
for (const name of ["focus", "blur", "online", "offline"]) addEventListener(name, pulse);
document.addEventListener("visibilitychange", pulse);
addEventListener("pagehide", () => {
  if (!hasLeft && Object.keys(Drafts.unstored()).length) post({}, { keepalive: true }).catch(() => {});
});
addEventListener("click", (event) => {
  if (!event.target.matches?.("[data-log-out]")) return;
  event.preventDefault();
  logOut(event.target);
});
pulseIn(EVERY_MS);
