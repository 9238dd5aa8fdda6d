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

  // The address that the server prints has the owner's secret. It is kept for this origin alone, which a cookie is not.
  const secret = new URL(location).searchParams.get("token");
  if (secret) {
    const url = new URL(location);
    url.searchParams.delete("token");
    history.replaceState(history.state, "", url);
  }

  function token() {
    const fresh = here().token ?? Session.randomHex(24);
    const own = attempt(() => (localStorage["vlmdemo-token"] ??= fresh)) ?? fresh;
    return [own, attempt(() => localStorage["vlmdemo-secret"]), secret].filter(Boolean).join(".");
  }

  addEventListener("click", ({ target }) => {
    const tab = target.closest?.("#tabs [data-tab-id]")?.dataset.tabId;
    if (tab) go({ ...here(), tab });
  }, true);
  // A page that the browser kept whole would show one login's chat to the next.
  addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

  const addresses = {}; // by kind
  const awaited = {}; // by kind: what to call once that tab has its first address
  return {
    addresses,
    wanted() {
      const { ids, tab } = here();
      const open = new URL(location).searchParams.get("open");
      return JSON.stringify({ token: token(), ids, tab, open, addresses: Session.read("vlmdemo-addresses"), typed: TypedControls.unconfirmed, new_secret: addresses.chat ? null : secret, asked: Date.now() });
    },
    moved(text) {
      if (!text) return;
      const [address, place] = [JSON.parse(text), here()];
      const { kind, id, listed, push, token, login } = address;
      const opened = push || (id === bookmarked && !place.ids[kind]);
      const moved = { token: token.split(".")[0], tab: opened ? kind : place.tab, ids: { ...place.ids, [kind]: id }, listed: { ...place.listed, [kind]: listed } };
      if (push && !place.tab) go({ ...place, tab: "chat" });
      go(moved, push && (id !== place.ids[kind] || kind !== (place.tab ?? "chat")));
      if (listed) document.querySelector("[data-history]").hidden = false;
      // The server sends back only the secret that is right, so a mistyped one replaces nothing.
      if (secret && token.endsWith(`.${secret}`)) attempt(() => (localStorage["vlmdemo-secret"] = secret));
      TypedControls.confirm(address);
      if (login) document.querySelector("[data-login]").textContent = login;
      addresses[kind] = { ...address, drafts: undefined };
      Session.write("vlmdemo-addresses", addresses);
      if (kind !== "batch") Drafts.open(address);
      for (const resume of awaited[kind]?.splice(0) ?? []) resume(text);
    },
    // As `stamp`, for an event that must not be lost if it comes while the page is still loading.
    async stampWhenLoaded(kind, [text, ...others]) {
      text ||= addresses[kind] ? JSON.stringify(addresses[kind]) : await new Promise((resume) => (awaited[kind] ??= []).push(resume));
      return this.stamp([text, ...others]);
    },
    // A draft is enough to put a conversation into the history.
    markListed(kind, listed) {
      const place = here();
      if (place.ids[kind] === addresses[kind].id && place.listed[kind] !== listed) go({ ...place, listed: { ...place.listed, [kind]: listed } });
      if (listed) document.querySelector("[data-history]").hidden = false;
    },
    // An event's inputs, with the draft and the model that the tab shows put into the address, which is the first.
    stamp([text, ...others]) {
      if (!text) return [text, ...others.map((value) => (value?.files ? null : value))];
      const address = { ...JSON.parse(text), drafts: undefined };
      const box = others.find((value) => value?.files);
      if (box) Drafts.attach(address.kind, box.files);
      if (address.kind !== "batch" && addresses[address.kind]?.id === address.id) address.draft = Drafts.current(address.kind);
      if (address.kind === "chat") address.model = document.querySelector("#selector .name")?.dataset.model;
      return [JSON.stringify(address), ...others.map((value) => (value === box ? null : value))];
    },
  };
})();
