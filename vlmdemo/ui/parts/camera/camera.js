// Gradio runs this once, with `element` in scope.
// It puts the camera's button into the tab's message box, and runs the dialog that the button opens.
/* global constants, element, Drafts, Live, Pictures */
const { kind } = constants;
const JPEG_QUALITY = 0.92;
const SLOW_FRAME_MS = 3000; // the progress of a quicker frame would only flicker
const WANTED_SIZE = { width: { ideal: 1920 }, height: { ideal: 1080 } };
const INSECURE = "Browsers allow the camera only at an https address or at localhost. Open the page there, or attach a photo with the paper clip.";
const PROBLEMS = {
  NotAllowedError: "This page is not allowed to use the camera. Allow it in the browser’s settings for this site, and try again.",
  NotFoundError: "No camera was found. Connect one, or attach a photo with the paper clip.",
  NotReadableError: "The camera could not be started. Another program may be using it.",
};
const tab = element.closest("[role=tabpanel]");
const findPart = (selector) => element.querySelector(selector);
const findButton = (action) => findPart(`[data-action=${action}]`);
const findInBox = (selector) => tab.querySelector(`.message-box ${selector}`);
const [openButton, dialog, video, question] = [".open-camera", "dialog", "video", "textarea"].map(findPart);
let cameraIds = [];
let cameraPosition = -1; // kept apart from the stream, so that Switch camera gets past one that does not start
let opening = 0; // counts the starts and stops of the camera, so that a start that was overtaken can tell
let live = null; // the AbortController of Live mode, while that runs
let answered = null; // the answer that is shown, with its frame, the frame's URL and its question

function draw() {
  const hasPicture = Boolean(video.srcObject && video.videoWidth);
  const offersLive = kind === "chat" && !tab.cannot?.live;
  findPart(".picture").hidden = !video.srcObject && !answered;
  question.hidden = findButton("live").hidden = !offersLive || !video.srcObject;
  findButton("live").textContent = live ? "Pause" : "Live";
  findButton("live").disabled = findButton("photo").disabled = !hasPicture;
  findButton("switch").hidden = cameraIds.length < 2;
  findButton("keep").hidden = !answered;
}

function showProblem(text) {
  findPart(".problem").textContent = text;
  draw();
}

// The camera.

async function listCameras() {
  const devices = (await navigator.mediaDevices?.enumerateDevices()) ?? [];
  cameraIds = devices.filter((device) => device.kind === "videoinput").map((device) => device.deviceId);
  // At an insecure address the browser does not tell whether there is a camera.
  openButton.hidden = isSecureContext && !cameraIds.length;
}

function stopTracks(stream) {
  for (const track of stream?.getTracks() ?? []) track.stop();
}

function stopCamera() {
  opening += 1;
  pauseLive();
  stopTracks(video.srcObject);
  video.srcObject = null;
}

async function startCamera(choice) {
  stopCamera();
  showProblem("");
  const ownOpening = opening;
  try {
    const stream = await navigator.mediaDevices.getUserMedia({ video: { ...WANTED_SIZE, ...choice } });
    if (ownOpening !== opening) return stopTracks(stream); // the dialog was closed while the browser was asking
    video.srcObject = stream;
    stream.getVideoTracks()[0].addEventListener("ended", () => {
      stopCamera();
      showProblem("The camera was disconnected, or this page may no longer use it.");
    });
    await listCameras(); // only now does the browser list them all
    draw();
  } catch (error) {
    if (ownOpening === opening) showProblem(PROBLEMS[error.name] ?? `The camera could not be started (${error.message || error.name}).`);
  }
}

function switchCamera() {
  const currentId = video.srcObject?.getVideoTracks()[0].getSettings().deviceId;
  if (currentId) cameraPosition = cameraIds.indexOf(currentId);
  cameraPosition = (cameraPosition + 1) % cameraIds.length;
  forgetAnswer();
  startCamera({ deviceId: { exact: cameraIds[cameraPosition] } });
}

function capture() {
  const canvas = Object.assign(document.createElement("canvas"), { width: video.videoWidth, height: video.videoHeight });
  canvas.getContext("2d").drawImage(video, 0, 0);
  return new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", JPEG_QUALITY));
}

// The draft.

// Hand a file to the message box, as if it had been chosen with the paper clip.
function attach(file) {
  const chosen = new DataTransfer();
  chosen.items.add(file);
  const input = findInBox("input[type=file]");
  input.files = chosen.files;
  input.dispatchEvent(new Event("change", { bubbles: true }));
}

function attachFrame(frame) {
  const time = new Date().toTimeString().slice(0, 8).replaceAll(":", "");
  attach(new File([frame], `photo-${time}.jpg`, { type: frame.type }));
  closeDialog();
  window.vlmdemo.refocus();
}

function keepAnswered() {
  const { frame, question: asked } = answered;
  const { text } = Drafts.current(kind);
  const textarea = findInBox("textarea");
  // Nothing that was typed into the message box is lost.
  textarea.value = asked.includes(text) ? asked : [text, asked].filter(Boolean).join("\n");
  textarea.dispatchEvent(new Event("input", { bubbles: true }));
  attachFrame(frame);
}

// Live mode.

function releasePicture(url) {
  Pictures.forget(url);
  URL.revokeObjectURL(url);
}

function forgetAnswer() {
  if (answered) releasePicture(answered.url);
  answered = null;
  findPart(".answered").replaceChildren();
  findPart(".progress").textContent = "";
}

function makeViewer() {
  const viewer = findPart(".answered").appendChild(document.createElement("vlm-viewer"));
  viewer.toggleAttribute("brief", true);
  viewer.stage.append(Object.assign(document.createElement("p"), { className: "said", dir: "auto" }));
  return viewer;
}

// The frame, its layers and its text change together, so that no box is ever drawn on another frame.
async function showAnswer(answer, signal) {
  const url = URL.createObjectURL(answer.frame);
  await Pictures.get(url).settled;
  if (signal.aborted) return releasePicture(url);
  if (answered) releasePicture(answered.url);
  answered = { ...answer, url, shownAt: performance.now() };
  const viewer = findPart("vlm-viewer") ?? makeViewer();
  // With the same `input` for every frame, the viewer keeps its zoom.
  viewer.setAttribute("scene", JSON.stringify({ ...answer.scene, input: "live", view: url }));
  findPart(".said").textContent = answer.text;
  showProgress("");
  draw();
}

function showProgress(progress) {
  const facts = answered ? [`Delay ${(answered.delayMs / 1000).toFixed(1)} s`, answered.note] : [];
  const isSlow = !answered || performance.now() - answered.shownAt > SLOW_FRAME_MS;
  findPart(".progress").textContent = [...facts, isSlow && progress].filter(Boolean).join(" · ");
}

function pauseLive() {
  live?.abort();
  live = null;
  showProgress("");
  draw();
}

async function startLive() {
  live = new AbortController();
  const { signal } = live;
  showProblem("");
  try {
    await Live.run({
      signal,
      capture,
      readQuestion: () => question.value,
      onProgress: (progress) => signal.aborted || showProgress(progress),
      onAnswer: (answer) => showAnswer(answer, signal),
    });
  } catch (error) {
    if (signal.aborted) return;
    pauseLive();
    showProblem(error instanceof TypeError ? "The server cannot be reached." : error.message);
  }
}

// The dialog.

// A phone's own camera app works at any address.
function openCameraApp() {
  const input = Object.assign(document.createElement("input"), { type: "file", accept: "image/*" });
  input.setAttribute("capture", "environment");
  input.addEventListener("change", () => input.files.length && attach(input.files[0]));
  input.click();
}

function openDialog() {
  if (!isSecureContext && matchMedia("(pointer: coarse)").matches) return openCameraApp();
  const box = findInBox("textarea");
  const hasTask = tab.querySelector(".tasks [aria-pressed=true]");
  question.value = Drafts.current(kind).text;
  question.placeholder = hasTask ? box.placeholder : "A question for Live, such as: What am I holding?";
  dialog.showModal();
  if (isSecureContext) startCamera({ facingMode: "environment" });
  else showProblem(INSECURE);
}

// This does not wait for the dialog's `close` event, which a hidden tab may get only once it shows again.
function closeDialog() {
  stopCamera();
  forgetAnswer();
  dialog.close();
}

// Gradio makes the box's elements when it sees fit.
function placeOpenButton() {
  const field = findInBox(".textarea-wrapper");
  if (field && openButton.parentNode !== field.parentNode) field.before(openButton);
}

const actions = {
  close: closeDialog,
  switch: switchCamera,
  live: () => (live ? pauseLive() : startLive()),
  keep: keepAnswered,
  photo: async () => attachFrame(await capture()),
};
dialog.addEventListener("click", ({ target, detail }) => {
  if (detail < 2) actions[target.dataset.action]?.(); // a double click would take two photos
});
dialog.addEventListener("close", () => dialog.open || closeDialog());
question.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!live) findButton("live").click();
});
video.addEventListener("loadeddata", draw);
openButton.addEventListener("click", openDialog);
document.addEventListener("visibilitychange", () => document.hidden && dialog.open && closeDialog());
navigator.mediaDevices?.addEventListener("devicechange", () => listCameras().then(draw));
new MutationObserver(placeOpenButton).observe(tab, { childList: true, subtree: true });
placeOpenButton();
listCameras();
