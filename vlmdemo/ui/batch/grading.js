// Carries grades from the report's frame, which has no access to the page, to the server, and the new scores back.
const report = () => document.querySelector("#batch-outcome iframe")?.contentWindow;
const tell = (news) => report()?.postMessage({ grading: true, ...news }, "*");
const due = []; // sent one at a time, so that a grade cannot overtake the one that it corrects

addEventListener("message", ({ source, data }) => {
  if (!source || source !== report()) return;
  if (data.report) (due.splice(0), tell({}));
  if (data.grade && due.push(data.grade) === 1) trigger("grade", due[0]);
});
watch("value", () => {
  due.shift();
  if (due.length) trigger("grade", due[0]);
  if (!due.length || props.value.error) tell({ summary: props.value.summary, error: props.value.error });
});
