// Live mode: ask about the camera's newest frame, wait for the answer, and ask again. The server's half is server/live.py.
/* global Place, TypedControls */
/* exported Live */
const Live = (() => {
  const SHORTEST_ROUND_MS = 200; // answers that came faster could not be read
  const STILL_BUSY = 409;

  function encode(blob) {
    return new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result.split(",")[1]);
      reader.onerror = () => reject(reader.error);
      reader.readAsDataURL(blob);
    });
  }

  // Return the Chat tab's address, with the model and the settings that the tab shows.
  function readAddress() {
    const address = Place.addresses.chat;
    const task = document.querySelector("#tasks [aria-pressed=true]")?.value ?? "";
    const controls = { ...address.controls, ...TypedControls.unconfirmed[address.id], task };
    return { ...address, controls, model: document.querySelector("#selector .name").dataset.model };
  }

  async function* readLines(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      const lines = (rest + chunk.value).split("\n");
      rest = lines.pop();
      yield* lines.map((line) => JSON.parse(line));
    }
  }

  // Return the answer about a frame, or null if the server is still ending this page's last one.
  async function ask(frame, question, signal, onProgress) {
    const address = readAddress();
    const body = JSON.stringify({ address, page: address.page, question, jpeg: await encode(frame) });
    const response = await fetch("live", { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });
    if (response.status === STILL_BUSY) return null;
    if (!response.ok) throw new Error(await response.text());
    let answer;
    for await (const line of readLines(response)) {
      if (line.error) throw new Error(line.error);
      if (line.scene) answer = line;
      else onProgress(line.progress);
    }
    if (!answer) throw new Error("The server broke off its answer.");
    return answer;
  }

  return {
    // Go on until `signal` aborts, and throw if a frame fails. A frame is captured only once the last has its answer.
    async run({ signal, capture, readQuestion, onProgress, onAnswer }) {
      while (!signal.aborted) {
        const rested = new Promise((resume) => setTimeout(resume, SHORTEST_ROUND_MS));
        const capturedAt = performance.now();
        const question = readQuestion();
        const frame = await capture();
        const answer = await ask(frame, question, signal, onProgress);
        if (answer) await onAnswer({ ...answer, frame, question, delayMs: performance.now() - capturedAt });
        await rested;
      }
    },
  };
})();
