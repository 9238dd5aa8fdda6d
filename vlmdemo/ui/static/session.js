/* exported Session */
// Objects that last as long as this tab of the browser, through any reload.
// Storage may be full, or barred in a frame, so nothing depends on it.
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
