// What the page keeps in the browser. Storage may be full, or barred in a frame, so nothing depends on it.
/* exported Session, KeptFiles */

// Objects that last as long as this tab of the browser, through any reload.
const Session = {
  read(key) {
    try {
      return JSON.parse(sessionStorage[key]);
    } catch {
      return {};
    }
  },

  write(key, value) {
    try {
      sessionStorage[key] = JSON.stringify(value);
    } catch {
      // The page still has the value until it is reloaded.
    }
  },

  clear() {
    try {
      sessionStorage.clear();
    } catch {
      // Then nothing was stored.
    }
  },

  randomHex(bytes) {
    return [...crypto.getRandomValues(new Uint8Array(bytes))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
  },
};

// Copies of attached files, for a server that keeps none on its disk: after its restart, they are uploaded again.
const KeptFiles = (() => {
  const MOST_BYTES = 200e6;
  const KEPT_MS = 7 * 24 * 3600 * 1000; // a tab that is closed cannot remove its own
  const chosen = new Map(); // the files that the visitor has picked, dropped or pasted, by size and name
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

  const forget = (keys) => Promise.all(keys.map((key) => use((files) => files.delete(key))));
  use((files) => files.getAll()).then((kept = []) => forget(kept.filter(({ time }) => time < Date.now() - KEPT_MS).map(({ key }) => key)));

  return {
    forget,
    put: (key, file) => use((files) => files.put({ key, file, time: Date.now() })),
    get: async (key) => (await use((files) => files.get(key)))?.file,
    // Keep the file that was uploaded under this key.
    keep(key, name, size) {
      const file = chosen.get(`${size} ${name}`);
      if (file && size <= MOST_BYTES) this.put(key, file);
    },
  };
})();
