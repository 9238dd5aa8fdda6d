// The messages that are being written, one for each conversation. This tab of the browser owns them: they live in its
// session storage, the message boxes only show them, and the server gets a copy (see status.js).
// Nothing here waits for one of Gradio's events, since those stop when the connection breaks.
/* global Session, KeptFiles */
/* exported Drafts */
const Drafts = (() => {
  const STORAGE_KEY = "vlmdemo-drafts";
  const LONGEST_SEND_MS = 15_000;
  const drafts = Session.read(STORAGE_KEY); // by item id
  const tabs = {}; // by kind: { address, view, boxKeys, early, beforeNew }
  const uploads = new Map(); // Gradio's descriptions of the files that were uploaded from this page, by key
  const sending = new Map(); // by draft, until the server takes it: { since, untouched: the characters not edited since }
  const ownIds = new Set(); // of the drafts that this opening of the page has written
  let onChange = () => {};

  const tabOf = (kind) => (tabs[kind] ??= { boxKeys: [], early: makeDraft() });
  const kindOf = (element) => element.closest?.(".message-box")?.className.match(/\bof-(\w+)/)[1];
  const textareaOf = (kind) => document.querySelector(`.message-box.of-${kind} textarea`);
  const isEmpty = (draft) => !draft.text && !draft.attachments.length;
  const joinTexts = (...texts) => texts.filter(Boolean).join("\n");

  function makeDraft() {
    return { id: Session.randomHex(8), version: 0, storedVersion: 0, text: "", attachments: [], absorbed: {} };
  }

  // Until the page knows its conversation, what is typed goes into a draft of no item.
  function current(kind) {
    const tab = tabOf(kind);
    return tab.address ? drafts[tab.address.id] : tab.early;
  }

  function save() {
    const shownIds = Object.values(tabs).map((tab) => tab.address?.id);
    for (const [id, draft] of Object.entries(drafts)) {
      if (isEmpty(draft) && draft.version <= draft.storedVersion && !shownIds.includes(id)) delete drafts[id];
    }
    Session.write(STORAGE_KEY, drafts);
  }

  function change(draft, edit) {
    const filesBefore = JSON.stringify(draft.attachments);
    // A draft has one writer, so that no tab overwrites another's. One that came from elsewhere goes on under a new id.
    if (!ownIds.has(draft.id)) {
      if (draft.version) draft.absorbed[draft.id] = draft.version;
      draft.id = Session.randomHex(8);
      ownIds.add(draft.id);
    }
    edit(draft);
    draft.version = Math.max(Date.now(), draft.version + 1);
    save();
    const haveFilesChanged = filesBefore !== JSON.stringify(draft.attachments);
    if (haveFilesChanged) {
      KeptFiles.forget(JSON.parse(filesBefore).map(({ key }) => key).filter((key) => !isAttachedAnywhere(key)));
      for (const [kind, tab] of Object.entries(tabs)) if (current(kind) === draft) tab.view?.attachmentsChanged();
    }
    onChange(haveFilesChanged);
  }

  function isAttachedAnywhere(key) {
    return Object.values(drafts).some((draft) => draft.attachments.some((attachment) => attachment.key === key));
  }

  // Make a message box show its draft.
  function paint(kind) {
    const textarea = textareaOf(kind);
    const { text } = current(kind);
    if (textarea && textarea.value !== text) {
      textarea.value = text;
      textarea.dispatchEvent(new Event("input", { bubbles: true }));
    }
    tabOf(kind).view?.fillBox();
  }

  // Put another draft's content ahead of a draft's own. A file that is in both is sent with the pages of both.
  function prepend(draft, other) {
    draft.text = joinTexts(other.text, draft.text);
    const attachments = structuredClone(other.attachments);
    for (const own of draft.attachments) {
      const twin = attachments.find(({ key }) => key === own.key);
      if (!twin) attachments.push(own);
      else if (own.regions.length) own.regions.forEach((region) => setRegion(twin, region));
      else if (twin.pages !== own.pages) twin.pages = twin.pages && own.pages && `${twin.pages},${own.pages}`;
    }
    draft.attachments = attachments;
  }

  function setRegion(attachment, region) {
    attachment.regions = [...attachment.regions.filter(({ page }) => page !== region.page), region];
  }

  // Choose between this tab's own draft of an item and those that the server holds. The server's only fill an empty box.
  function chooseDraft(own, stored) {
    const copy = own && stored.find(({ id }) => id === own.id);
    const isOvertaken = copy && (copy.version > own.version || (copy.was_sent && copy.version === own.version));
    if (own && !isOvertaken) {
      own.storedVersion = copy?.version ?? 0;
      const mustStillBeCleared = own.version > own.storedVersion && (copy || stored.some(({ id }) => id in own.absorbed));
      if (!isEmpty(own) || mustStillBeCleared) return own;
    }
    const [latest] = stored.filter((draft) => !isEmpty(draft)).sort((one, other) => other.version - one.version);
    return latest ? { ...latest, storedVersion: latest.version, absorbed: {} } : makeDraft();
  }

  // Divide what a tab's draft has gained since New was pressed from what it had before. Return null if it has gained nothing.
  function splitAtNew({ address, beforeNew }) {
    const draft = drafts[address?.id];
    if (!beforeNew || !draft) return null;
    const isOld = ({ key }) => beforeNew.keys.includes(key);
    const oldLength = draft.text.startsWith(beforeNew.text) ? beforeNew.text.length : draft.text.length;
    const kept = { text: draft.text.slice(0, oldLength), attachments: draft.attachments.filter(isOld) };
    const gained = { text: draft.text.slice(oldLength), attachments: draft.attachments.filter((each) => !isOld(each)) };
    return isEmpty(gained) ? null : { draft, kept, gained };
  }

  const requests = {
    sent(draft, { text, keys }) {
      // A key that was pressed straight after Enter may have cut into what was sent.
      const length = draft.text.startsWith(text) ? text.length : (sending.get(draft)?.untouched ?? 0);
      draft.text = draft.text.slice(length);
      sending.delete(draft);
      draft.attachments = draft.attachments.filter(({ key }) => !keys.includes(key));
    },
    return(draft, { draft: undone }) {
      prepend(draft, undone);
      draft.absorbed[undone.id] = undone.version;
    },
    region(draft, { attachment }) {
      const attached = draft.attachments.find(({ key }) => key === attachment.key);
      if (attached) setRegion(attached, attachment.regions[0]);
      else draft.attachments.push(attachment);
    },
    whole(draft, { key, page }) {
      const attached = draft.attachments.find((attachment) => attachment.key === key);
      if (attached) attached.regions = attached.regions.filter((region) => region.page !== page);
    },
  };

  // The box holds a message until the server has taken it, so a second Enter before that would send it again.
  function beginSending(event, kind) {
    const draft = current(kind);
    if (Date.now() - sending.get(draft)?.since < LONGEST_SEND_MS) {
      event.preventDefault();
      event.stopPropagation();
    } else {
      sending.set(draft, { since: Date.now(), untouched: draft.text.length });
    }
  }

  function noteCaret({ target }) {
    const kind = target.matches?.("textarea") && kindOf(target);
    const message = kind && sending.get(current(kind));
    if (message) message.untouched = Math.min(message.untouched, target.selectionStart);
  }

  addEventListener("keypress", (event) => {
    const kind = event.target.matches?.("textarea") && kindOf(event.target);
    if (kind && event.key === "Enter" && !event.shiftKey) beginSending(event, kind);
  }, true);
  addEventListener("beforeinput", noteCaret, true);
  addEventListener("input", (event) => {
    const { target } = event;
    const kind = target.matches?.("textarea") && kindOf(target);
    if (!kind || current(kind).text === target.value) return;
    noteCaret(event);
    change(current(kind), (draft) => (draft.text = target.value));
  }, true);
  addEventListener("click", (event) => {
    const { target } = event;
    if (target.closest?.(".message-box .submit-button")) return beginSending(event, kindOf(target));
    const thumbnail = target.closest?.(".message-box .delete-button")?.closest(".thumbnail-wrapper");
    if (!thumbnail) return;
    if (event.detail > 1) return event.stopPropagation(); // the next file has moved under the pointer
    const kind = kindOf(thumbnail);
    const position = [...thumbnail.parentNode.querySelectorAll(".thumbnail-wrapper")].indexOf(thumbnail);
    const [key] = tabOf(kind).boxKeys.splice(position, 1);
    change(current(kind), (draft) => (draft.attachments = draft.attachments.filter((each) => each.key !== key)));
  }, true);

  // Add the files that have just been uploaded into a box. Return whether there were any.
  function takeUploads(kind, files) {
    const fresh = files.filter((file) => !file.isOfDraft);
    if (!fresh.length) return false;
    change(current(kind), (draft) => {
      for (const file of fresh) {
        uploads.set(file.path, file);
        if (tabOf(kind).address?.is_on_disk === false) KeptFiles.keep(file.path, file.orig_name, file.size);
        if (draft.attachments.some(({ key }) => key === file.path)) continue;
        draft.attachments.push({ key: file.path, name: file.orig_name, pages: "", regions: [] });
      }
    });
    return true;
  }

  return {
    current,
    listen: (listener) => (onChange = listener),
    // Return the key of each thumbnail in a box, in order.
    keysInBox: (kind) => tabOf(kind).boxKeys,

    // A tab's components exist only once it has been opened.
    mount(kind, view) {
      tabOf(kind).view = view;
      if (!isEmpty(current(kind))) paint(kind);
      if (current(kind).attachments.length) view.attachmentsChanged();
    },

    // The box shows the old chat's draft until the server answers New, but what is written meanwhile is for the new one.
    markNewPressed(kind) {
      const { text, attachments } = current(kind);
      tabOf(kind).beforeNew = { text, keys: attachments.map(({ key }) => key) };
    },

    // Show the draft of the item that a tab has moved to.
    open(address) {
      const tab = tabOf(address.kind);
      if (tab.address?.id === address.id) return;
      for (const [id, draft] of Object.entries(drafts)) if (draft.visitor !== address.visitor) delete drafts[id];
      const draft = chooseDraft(drafts[address.id], address.drafts ?? []);
      draft.visitor = address.visitor;
      const split = address.push && address.is_blank ? splitAtNew(tab) : null;
      const carried = [address.replaces !== address.id && drafts[address.replaces], tab.early, split?.gained];
      if (address.replaces !== address.id) delete drafts[address.replaces];
      Object.assign(tab, { address, early: makeDraft(), beforeNew: null });
      drafts[address.id] = draft;
      for (const other of carried) {
        if (other && !isEmpty(other) && other.id !== draft.id) {
          change(draft, () => prepend(draft, other));
        }
      }
      // This comes last, since a kept file is forgotten as soon as no draft has it.
      if (split) change(split.draft, (old) => Object.assign(old, split.kept));
      save();
      paint(address.kind);
      if (draft.attachments.length) tab.view?.attachmentsChanged();
      onChange(false);
    },

    // Make a change that the server asks for.
    apply(request) {
      const draft = drafts[request.item];
      if (!draft) return;
      change(draft, () => requests[request.do](draft, request));
      for (const kind of Object.keys(tabs)) if (current(kind) === draft) paint(kind);
    },

    // The server has answered a message, whether it took it or not, so Enter may send again.
    // The record stays, since the server's request to take out what was sent may be applied after this.
    endSending(kind) {
      const message = sending.get(current(kind));
      if (message) message.since = -Infinity;
    },

    // Keep the attached files in the browser too, since the server has not been able to store them.
    keepFiles() {
      for (const [key, file] of uploads) if (isAttachedAnywhere(key)) KeptFiles.keep(key, file.orig_name, file.size);
    },

    attach(kind, files) {
      if (takeUploads(kind, files)) paint(kind);
    },

    // Return the value of a box that shows its draft.
    fillBox(kind, files) {
      takeUploads(kind, files);
      const { text, attachments } = current(kind);
      tabOf(kind).boxKeys = attachments.map(({ key }) => key);
      return { text, files: attachments.map(({ key, name }) => ({ ...uploads.get(key), path: key, orig_name: name, isOfDraft: true })) };
    },

    editAttachment(kind, key, changes) {
      change(current(kind), (draft) => Object.assign(draft.attachments.find((each) => each.key === key) ?? {}, changes));
      if (changes.key) paint(kind);
    },

    // Return the drafts that the server does not have yet, by item id.
    unstored: () => Object.fromEntries(Object.entries(drafts).filter(([, draft]) => draft.version > draft.storedVersion)),

    markStored(versions) {
      for (const [id, version] of Object.entries(versions)) {
        const draft = drafts[id];
        if (!draft) continue;
        draft.storedVersion = version;
        if (draft.version === version) draft.absorbed = {};
      }
      save();
    },

    async forgetAll() {
      const keys = Object.values(drafts).flatMap((draft) => draft.attachments.map(({ key }) => key));
      for (const id of Object.keys(drafts)) drafts[id] = makeDraft();
      await KeptFiles.forget(keys);
    },

    // Let go of the draft of an item that was deleted here.
    forget(id) {
      if (drafts[id]) change(drafts[id], (draft) => Object.assign(draft, makeDraft()));
      if (drafts[id]) drafts[id].storedVersion = drafts[id].version;
      save();
    },
  };
})();
