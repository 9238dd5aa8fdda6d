// Where the visitor is: each tab's item, and the tab in view. It is kept in the browser's history entry, so a reload and
// Back return to it, and the item in view is in the page's address. The server's half is navigation.py.
const Place = (() => {
  // Storage may be full, or barred in a frame.
  const attempt = (work) => { try { return work(); } catch {} };
  const here = () => history.state?.vlmdemo ?? { ids: {}, listed: {}, tab: null };
  const bookmarked = new URL(location).searchParams.get("open");

  function go(place, push) {
    const url = new URL(location);
    if (place.listed[place.tab ?? "chat"]) url.searchParams.set("open", place.ids[place.tab ?? "chat"]);
    else url.searchParams.delete("open");
    history[push ? "pushState" : "replaceState"]({ vlmdemo: place }, "", url);
  }

  function token() {
    const fresh = [...crypto.getRandomValues(new Uint8Array(24))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
    return attempt(() => (localStorage["vlmdemo-token"] ??= here().token ?? fresh)) ?? here().token ?? fresh;
  }

  addEventListener("click", ({ target }) => {
    const tab = target.closest?.("#tabs [data-tab-id]")?.dataset.tabId;
    if (tab) go({ ...here(), tab });
    if (target.matches?.("[data-log-out]")) attempt(() => sessionStorage.removeItem("vlmdemo-drafts"));
  }, true);
  // A page that the browser kept whole would show one login's chat to the next.
  addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

  const drafts = () => attempt(() => JSON.parse(sessionStorage["vlmdemo-drafts"])) ?? {};
  return {
    wanted() {
      const { ids, tab } = here();
      return JSON.stringify({ token: token(), ids, tab, open: new URL(location).searchParams.get("open"), drafts: drafts(), asked: Date.now() });
    },
    moved(address) {
      if (!address) return;
      const [{ kind, id, listed, push, token }, place] = [JSON.parse(address), here()];
      const opened = push || (id === bookmarked && !place.ids[kind]);
      const moved = { token, tab: opened ? kind : place.tab, ids: { ...place.ids, [kind]: id }, listed: { ...place.listed, [kind]: listed } };
      if (push && !place.tab) go({ ...place, tab: "chat" });
      go(moved, push && (id !== place.ids[kind] || kind !== (place.tab ?? "chat")));
      if (listed) document.querySelector("[data-history]").hidden = false;
    },
    // The server hears of a draft only after a pause in typing.
    keepDraft(address, text) {
      const { kind, id, visitor } = JSON.parse(address || "{}");
      if (id) attempt(() => (sessionStorage["vlmdemo-drafts"] = JSON.stringify({ ...drafts(), [kind]: { id, visitor, text } })));
    },
  };
})();
