// Gradio's loading screen leaves its stopwatch running at sixty frames a second, which takes a tenth of a core.
(() => {
  const nextFrame = requestAnimationFrame.bind(window);
  const stopwatch = /^\(\)=>\{\w+\(\w+,\(performance\.now\(\)-\w+\(\w+\)\)\/1e3\)/;
  window.requestAnimationFrame = (callback) => (stopwatch.test(callback) ? setTimeout(callback, 1000) : nextFrame(callback));
})();
