// The pictures that viewers draw, fetched when first needed. The least recently used are let go.
const Pictures = (() => {
  const MOST_KEPT = 160;
  const kept = new Map();

  function start(url) {
    const entry = { image: new Image(), ready: false, problem: "" };
    entry.settled = new Promise((settle) => {
      entry.image.onload = () => settle((entry.ready = true));
      entry.image.onerror = async () => {
        const reply = await fetch(url).catch(() => null); // the server says why
        entry.problem = (reply && !reply.ok && (await reply.text())) || "The picture could not be loaded.";
        setTimeout(() => kept.delete(url), 5000);
        settle();
      };
    });
    entry.image.src = url;
    return entry;
  }

  return {
    get(url) {
      const entry = kept.get(url) ?? start(url);
      kept.delete(url);
      kept.set(url, entry);
      if (kept.size > MOST_KEPT) kept.delete(kept.keys().next().value);
      return entry;
    },
    forget: (url) => kept.delete(url),
  };
})();
