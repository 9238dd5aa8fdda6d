/* exported Unanswered */
// The events that widgets have sent, and to which the server has not replied yet.
//
// A redraw that arrives meanwhile was made before the visitor's change, so it must not undo that change. After the
// reply, the control shows what the server drew, which takes back a change that was refused or never arrived.
// The server's half is `report_replies` in widgets.py.
const Unanswered = (() => {
  const events = []; // oldest first

  function readValue(control) {
    return control.type === "checkbox" ? control.checked : control.value;
  }

  function showMenuValue(menu, chosenValue) {
    const options = [...menu.options];
    const chosen = options.find((option) => option.value === chosenValue);
    const drawn = options.find((option) => option.defaultSelected);
    menu.selectedIndex = (chosen ?? drawn)?.index ?? 0;
  }

  // Give a control the value of its latest unanswered change, or else the value that the server drew.
  function showValue(control) {
    const chosenValue = events.findLast((event) => event.control === control)?.value;
    const isTextBox = ["text", "textarea"].includes(control.type);
    if (control.nodeName === "SELECT") {
      showMenuValue(control, chosenValue);
    } else if (control.type === "checkbox") {
      control.checked = chosenValue ?? control.defaultChecked;
    } else if (isTextBox && control !== document.activeElement) {
      control.value = chosenValue ?? control.defaultValue;
    }
  }

  // Record that a widget sends an event, and which of its controls was used, if any. Return the `time` to send with it,
  // by which the server tells the later of two changes (see `admit_change` in pages.py). Every press of a button counts.
  function add(widget, control) {
    const isSetting = Boolean(control) && control.nodeName !== "BUTTON";
    events.push({ widget, control, value: isSetting ? readValue(control) : undefined });
    return isSetting ? performance.now() : null;
  }

  // Record that the oldest event of the widget with this id has had its reply, or has failed.
  async function settle(widgetId) {
    await new Promise(requestAnimationFrame); // The reply is drawn first.
    const index = events.findIndex(({ widget }) => widget.closest(`#${widgetId}`));
    if (index === -1) return;
    const [{ control }] = events.splice(index, 1);
    if (control) showValue(control);
  }

  return { add, settle, showValue };
})();
