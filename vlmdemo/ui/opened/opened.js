/* exported element, props, trigger, watch */
// Gives the Batch tab's grading.js what Gradio gives a widget's script, and answers the report's offers with commands.
const element = document.querySelector("#grading");
const props = { value: null };
const watchers = [];

function watch(_name, watcher) {
  watchers.push(watcher);
}

async function trigger(name, data) {
  try {
    const response = await fetch(`events/${name}${location.search}`, { method: "POST", body: JSON.stringify(data) });
    props.value = response.ok ? await response.json() : { request: data.request, error: await response.text() };
  } catch {
    props.value = { request: data.request, error: "vlmdemo open does not answer." };
  }
  for (const watcher of watchers) watcher();
}

(() => {
  const report = document.querySelector("iframe");
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const applyTheme = () => document.body.classList.toggle("dark", prefersDark.matches);
  prefersDark.addEventListener("change", applyTheme);
  applyTheme();
  // It is loaded only now, or it could greet this page before anything listens.
  report.src = report.dataset.report;

  function showOffer(name) {
    for (const offer of document.querySelectorAll("[data-offer]")) offer.hidden = offer.dataset.offer !== name;
  }

  addEventListener("message", ({ source, data }) => {
    if (source === report.contentWindow && data.offer) showOffer(data.offer);
  });
  addEventListener("click", ({ target }) => {
    if (target.matches("[data-offer] button")) showOffer(null);
  });
})();
