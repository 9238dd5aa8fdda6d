// Follows the reader's theme. In a frame, the browser takes that from the colour scheme of the page around it.
(() => {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");

  function applyTheme() {
    const isDark = ["#dark", "#light"].includes(location.hash) ? location.hash === "#dark" : prefersDark.matches;
    document.documentElement.classList.toggle("dark", isDark);
  }

  prefersDark.addEventListener("change", applyTheme);
  addEventListener("hashchange", applyTheme);
  applyTheme();
})();
