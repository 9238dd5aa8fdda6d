// The buttons in a reply that work its clip's player: a time in the answer, and a search's timeline and moments.
// Their HTML comes from clips.py and search_view.py.
(() => {
  // The player is the reply's viewer of the clip that its times are about.
  function findViewer(reply) {
    const { clip } = reply.querySelector("[data-clip]").dataset;
    return [...reply.querySelectorAll("vlm-viewer")].find((viewer) => viewer.scene.key === clip);
  }

  function showPlayer(reply) {
    reply.classList.add("has-sought"); // An ordinary answer's player is hidden until now.
    const viewer = findViewer(reply);
    viewer.scrollIntoView({ block: "nearest" });
    return viewer;
  }

  const readNumbers = (text) => (text ? text.split(",").map(Number) : null);

  function askAbout(reply, button) {
    const { key } = findViewer(reply).scene;
    const region = { key, box: readNumbers(button.dataset.box), span: readNumbers(button.dataset.askAbout) };
    button.dispatchEvent(new CustomEvent("endtask", { bubbles: true }));
    button.dispatchEvent(new CustomEvent("region", { bubbles: true, detail: region }));
  }

  function seekOnTimeline(reply, timeline, clientX) {
    const viewer = findViewer(reply);
    const { left, width } = timeline.getBoundingClientRect();
    viewer.share({ playing: false, time: (viewer.scene.duration * (clientX - left)) / width });
  }

  addEventListener("click", ({ target, clientX }) => {
    const control = target.closest?.(".reply :is([data-seek], [data-play], [data-ask-about], .timeline svg)");
    if (!control) return;
    const reply = control.closest(".reply");
    const { seek, play, askAbout: span } = control.dataset;
    if (seek) showPlayer(reply).share({ playing: false, time: Number(seek) });
    else if (play) showPlayer(reply).player.playSpan(...readNumbers(play));
    else if (span) askAbout(reply, control);
    else seekOnTimeline(reply, control, clientX);
  });

  // The playhead's place is kept on the part itself, since a redraw resets the attributes of all that is inside it.
  addEventListener("clock", ({ target, detail: playedShare }) => {
    target.closest("[data-html=search]")?.style.setProperty("--played", playedShare);
  });
})();
