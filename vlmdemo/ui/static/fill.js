// Change a node's content in place, so that selections, focus, open folds, playing videos and zoom survive a redraw.
function fill(node, content, property = "innerHTML") {
  if (Array.isArray(content)) content = content.join(""); // long HTML comes in pieces
  if (node.filledWith === content) return;
  node.filledWith = content;
  if (property !== "innerHTML") return void (node[property] = content);
  const wanted = Object.assign(document.createElement("template"), { innerHTML: content });
  morph(node, wanted.content);
}

function morph(node, wanted) {
  const children = [...wanted.childNodes];
  while (node.childNodes.length > children.length) node.lastChild.remove();
  children.forEach((child, at) => {
    const old = node.childNodes[at];
    if (!old) return node.append(child);
    if (old.nodeName !== child.nodeName || (old.nodeName === "VIDEO" && !old.isEqualNode(child))) return old.replaceWith(child);
    if (old.nodeType !== Node.ELEMENT_NODE) return old.data !== child.data && (old.data = child.data);
    const viewer = ["VLM-VIEWER", "VLM-TOOLBAR"].includes(old.nodeName); // each makes its own content and classes
    for (const name of viewer ? [] : old.getAttributeNames()) if (name !== "open" && !child.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of child.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    if (!viewer) morph(old, child);
    if (["SELECT", "INPUT", "TEXTAREA"].includes(old.nodeName)) Unanswered.showValue(old);
  });
}
