// What the page keeps in the browser. Storage may be full, or barred in a frame, so nothing depends on it.
/* global Place, Session */
/* exported TypedControls, KeptFiles */

// What was typed into a setting, such as the system prompt, until the server has confirmed it. By item id and name.
const TypedControls = (() => {
  const STORAGE_KEY = "vlmdemo-controls";
  const typed = Session.read(STORAGE_KEY);

  addEventListener("input", ({ target }) => {
    const [, kind, name] = target.closest?.(".typed-control")?.className.match(/\bcontrol-(\w+)-(\w+)/) ?? [];
    const id = Place.addresses[kind]?.id;
    if (!id) return;
    typed[id] = { ...typed[id], [name]: target.value };
    Session.write(STORAGE_KEY, typed);
  }, true);

  return {
    unconfirmed: typed,
    confirm({ id, replaces, controls }) {
      if (replaces) delete typed[replaces];
      const left = Object.entries(typed[id] ?? {}).filter(([name, value]) => controls[name] !== value);
      if (left.length) typed[id] = Object.fromEntries(left);
      else delete typed[id];
      Session.write(STORAGE_KEY, typed);
    },
  };
})();

// Copies of attached files, for a server that does not have them on its disk: after its restart, they are uploaded again.
const KeptFiles = (() => {
  const MOST_BYTES = 200e6;
  const KEPT_MS = 7 * 24 * 3600 * 1000; // a tab that is closed cannot remove its own
  const chosen = new Map(); // the files that the visitor has picked, dropped or pasted, by size and name
  const keptKeys = new Set();
  let database;

  function settle(request) {
    return new Promise((resolve, reject) => {
      request.onsuccess = () => resolve(request.result);
      request.onerror = () => reject(request.error);
    });
  }

  async function use(work) {
    try {
      database ??= settle(Object.assign(indexedDB.open("vlmdemo"), { onupgradeneeded: ({ target }) => target.result.createObjectStore("files", { keyPath: "key" }) }));
      return await settle(work((await database).transaction("files", "readwrite").objectStore("files")));
    } catch {
      return undefined;
    }
  }

  function note(files) {
    for (const file of files ?? []) chosen.set(`${file.size} ${file.name}`, file);
  }

  addEventListener("change", ({ target }) => note(target.files), true);
  addEventListener("paste", ({ clipboardData }) => note(clipboardData?.files), true);

  function forget(keys) {
    for (const key of keys) keptKeys.delete(key);
    return Promise.all(keys.map((key) => use((files) => files.delete(key))));
  }

  use((files) => files.getAll()).then((kept = []) => forget(kept.filter(({ time }) => time < Date.now() - KEPT_MS).map(({ key }) => key)));

  return {
    forget,
    put: (key, file) => use((files) => files.put({ key, file, time: Date.now() })),
    get: async (key) => (await use((files) => files.get(key)))?.file,
    // Keep the file that was uploaded under this key.
    keep(key, name, size) {
      const file = chosen.get(`${size} ${name}`);
      if (!file || size > MOST_BYTES || keptKeys.has(key)) return;
      keptKeys.add(key);
      this.put(key, file);
    },
  };
})();
