"""The base classes of the tabs.

`ItemTab` shows one item of the history and dispatches its events, and the Batch tab builds on it directly.
`ConversationDisplay` adds the drawing of a conversation. `ConversationTab` adds the changes to it, and is the base of
the Chat and Compare tabs.

Several pages may show one item, and each page may have several events under way. Handlers follow two sets of rules.

**Controls.** Change them with `ItemTab.set_controls`. Their values are kept in these places:

- `event.controls` has them as they were when the event was sent. Build requests from these.
- `event.tab_state.controls` has the latest that this page has sent. Another event may change them at any time.
- `item.state.controls` has the last value that any page set for each. The item opens with these next time.
- `item.conversation.shared` has them parsed into `Options`, for the next answers and for a saved file.
- The address has a copy, which the server reads only when it no longer knows the page or the item.

**Revisions.** An item's revision is a random id for the state of its content, such as its questions, columns and files.
Controls, drafts and an answer's streaming tokens do not change it.

- To change the content, enter `ItemTab.lock_for_change`, and call `item.record_change` to start a new revision.
  That lock refuses a page that is out of date. The Batch tab's uploads and grades bypass it, and are accepted anyway.
- The address holds the revision that the tab shows. That is how a page is found to have missed another page's change.
- `ItemTab.draw_address` sends the current revision. So a handler that neither redraws the item nor knows the page to be
  up to date must pass it `revision=event.address.revision`, or the page would never catch up.
"""
