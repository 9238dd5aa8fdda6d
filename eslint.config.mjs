import js from "@eslint/js";
import globals from "globals";

// These were written before ESLint was set up, and are left as they are.
const OLDER_SCRIPTS = [
  "vlmdemo/evals/batches/reporting/static/grading.js",
  "vlmdemo/evals/batches/reporting/static/report.js",
  "vlmdemo/ui/batch/grading.js",
  "vlmdemo/ui/parts/selector/selector.js",
  "vlmdemo/ui/parts/controls/budget.js",
  "vlmdemo/ui/parts/history/history.js",
  "vlmdemo/ui/parts/panel/panel.js",
  "vlmdemo/ui/parts/message_box/tasks.js",
  "vlmdemo/ui/parts/transcript/transcript.js",
  "vlmdemo/ui/server/stopwatch.js",
  "vlmdemo/ui/server/too_large.js",
  "vlmdemo/ui/static/fill.js",
  "vlmdemo/ui/static/frame.js",
  "vlmdemo/ui/static/page.js",
  "vlmdemo/ui/navigation/place.js",
  "vlmdemo/ui/parts/reply/reply.js",
  "vlmdemo/views/static/copy.js",
  "vlmdemo/views/static/mentions.js",
  "vlmdemo/views/static/paint.js",
  "vlmdemo/views/static/pictures.js",
  "vlmdemo/views/static/player.js",
  "vlmdemo/views/static/region.js",
  "vlmdemo/views/static/viewer.js",
];

export default [
  { ignores: OLDER_SCRIPTS },
  {
    ...js.configs.recommended,
    files: ["vlmdemo/**/*.js"],
    // They are joined into one classic script, so each names what it uses of the others in a `global` comment.
    languageOptions: { sourceType: "script", globals: globals.browser },
  },
];
