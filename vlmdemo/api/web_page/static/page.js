// Gives the pictures of an exported chat to the elements that name them (see pictures.py), and works its clips.
(() => {
  document.documentElement.classList.add("scripted");

  const dataUrls = JSON.parse(document.getElementById("pictures").textContent);
  for (const image of document.querySelectorAll("img[data-picture][src]")) dataUrls[image.dataset.picture] = image.src;

  // A blob's address is short, so the scenes that name one picture do not each hold a copy of it.
  const blobUrls = {};
  function findUrl(key) {
    if (!blobUrls[key]) {
      const bytes = Uint8Array.from(atob(dataUrls[key].split(",")[1]), (character) => character.charCodeAt(0));
      blobUrls[key] = URL.createObjectURL(new Blob([bytes], { type: "image/jpeg" }));
    }
    return blobUrls[key];
  }

  for (const image of document.querySelectorAll("img[data-picture]:not([src])")) image.src = findUrl(image.dataset.picture);
  for (const image of document.querySelectorAll("[data-page] .reading-sheet > img")) image.src = findUrl(image.closest("[data-page]").dataset.page);
  for (const viewer of document.querySelectorAll("vlm-viewer[data-scene]")) {
    const scene = JSON.parse(viewer.dataset.scene);
    const urls = Object.fromEntries(Object.entries(scene.view).map(([index, key]) => [index, findUrl(key)]));
    viewer.setAttribute("scene", JSON.stringify({ ...scene, view: urls, small: urls }));
  }

  const findPlayer = (element) => [...element.closest(".reply").querySelectorAll("vlm-viewer")].find((viewer) => viewer.scene.frames);

  function seek(viewer, time) {
    const fold = viewer.closest("details");
    if (fold) fold.open = true;
    viewer.share({ playing: false, time });
  }

  // A search opens on the first moment that it found.
  for (const moment of document.querySelectorAll(".moments > :first-child")) {
    const viewer = findPlayer(moment);
    if (viewer) seek(viewer, Number(moment.dataset.seek));
  }

  addEventListener("click", ({ target, clientX }) => {
    target.closest(".attachments figure")?.classList.toggle("enlarged");
    const control = target.closest("[data-seek], .timeline svg");
    const viewer = control && findPlayer(control);
    if (!viewer) return;
    const { left, width } = control.getBoundingClientRect();
    seek(viewer, Number(control.dataset.seek ?? (viewer.scene.duration * (clientX - left)) / width));
    viewer.scrollIntoView({ block: "nearest" });
  });

  addEventListener("clock", ({ target, detail: playedShare }) => {
    target.closest(".search")?.style.setProperty("--played", playedShare);
  });
})();
