// Gradio runs this once, with `element`, `props`, `trigger`, `upload` and `watch` in scope.
// It shows a draft's attachments: their names and thumbnails in the message box, and a Pages field for each document.
// The value is what the server has found out about each, by its key.
/* global constants, element, props, trigger, upload, watch, Drafts, KeptFiles */
const { kind } = constants;
const ranges = element.querySelector(".page-ranges");
const reuploaded = new Set();
const factsOf = (key) => props.value?.[key] ?? {};
const attachments = () => Drafts.current(kind).attachments;

function drawThumbnails() {
  document.querySelectorAll(`.message-box.of-${kind} .thumbnail-wrapper`).forEach((thumbnail, position) => {
    const attachment = attachments().find(({ key }) => key === Drafts.keysInBox(kind)[position]);
    const { picture, is_clip: isClip } = factsOf(attachment?.key);
    const name = attachment?.name ?? "";
    thumbnail.title = thumbnail.dataset.name = attachment?.regions.length ? `Part of ${name}` : name;
    thumbnail.toggleAttribute("data-drawn", Boolean(picture));
    thumbnail.toggleAttribute("data-clip", Boolean(isClip));
    thumbnail.style.setProperty("--picture", picture ? `url("${new URL(picture, document.baseURI)}")` : "none");
  });
}

function makeRange(key) {
  const label = document.createElement("label");
  label.innerHTML = '<span></span><input type="text" placeholder="All, or such as 1-3,7">';
  label.dataset.key = key;
  return label;
}

// A field stays the same element while its document is attached, so that typing in it goes on undisturbed.
function drawRanges() {
  const documents = attachments().filter(({ key, regions, pages }) => (factsOf(key).has_pages || pages) && !regions.length);
  const labels = documents.map(({ key, name, pages }) => {
    const label = [...ranges.children].find((each) => each.dataset.key === key) ?? makeRange(key);
    label.firstChild.textContent = documents.length > 1 ? `Pages of ${name}` : "Pages";
    if (label.lastChild.value !== pages) label.lastChild.value = pages;
    return label;
  });
  const isSame = labels.length === ranges.children.length && labels.every((label, at) => label === ranges.children[at]);
  if (!isSame) ranges.replaceChildren(...labels);
}

async function uploadAgain(key) {
  reuploaded.add(key);
  const file = await KeptFiles.get(key);
  const uploaded = file && (await upload(file).catch(() => null));
  if (!uploaded) return; // the tile view and Send say that it is gone
  reuploaded.delete(key);
  await KeptFiles.put(uploaded.path, file);
  Drafts.editAttachment(kind, key, { key: uploaded.path });
  trigger("input"); // also if the server gave it the same key again
}

function draw() {
  drawThumbnails();
  drawRanges();
}

ranges.addEventListener("input", ({ target }) => Drafts.editAttachment(kind, target.parentNode.dataset.key, { pages: target.value }));
// Gradio makes and reuses the thumbnails' elements when it sees fit.
new MutationObserver((changes) => {
  if (changes.some(({ target }) => target.closest(".message-box"))) drawThumbnails();
}).observe(element.closest("[role=tabpanel]"), { childList: true, subtree: true });
watch("value", () => {
  draw();
  for (const { key } of attachments()) if (factsOf(key).is_missing && !reuploaded.has(key)) uploadAgain(key);
});
Drafts.mount(kind, {
  fillBox() {
    trigger("fill");
    requestAnimationFrame(draw);
  },
  attachmentsChanged() {
    trigger("input");
    requestAnimationFrame(draw);
  },
});
