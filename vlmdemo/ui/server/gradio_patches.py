"""Patches to Gradio's queue, which spare CPU time and memory, keep visitors apart, and keep updates from being lost.

All of them reach into Gradio's internals, so check them whenever Gradio's version is raised.
"""

import asyncio
import time
from datetime import datetime
from typing import Any

import gradio as gr

_MAX_SESSION_IDLE_S = 60
_MAX_UNREAD_MESSAGES = 30  # That is three seconds of an API call's stream, which sends ten a second.
_UNREAD_STREAM_TIMEOUT_S = 300
_UNREAD_STREAM_POLL_S = 0.2
_PER_PAGE_PREFIX = "per page: "


def patch_gradio(blocks: gr.Blocks) -> None:
    """Apply every patch. Call this once the page's queue has been set up."""
    # By default, Gradio polls its queue a thousand times a second.
    blocks._queue.sleep_when_free = 0.03
    blocks._queue.progress_update_sleep_when_free = 0.1
    _pause_unread_streams(blocks)
    _let_pages_overtake(blocks)
    _protect_undrawn_updates(blocks)


def take_turns_within_page(group: str) -> dict[str, Any]:
    """Return the options for a group of listeners that handle one event of each page at a time."""
    return {"concurrency_id": _PER_PAGE_PREFIX + group, "concurrency_limit": 1}


def forget_idle_sessions(blocks: gr.Blocks) -> None:
    """Drop Gradio's state for the sessions that have been idle for a minute.

    Gradio keeps a copy of the page's whole configuration for every session that it has ever seen. Dropping that loses
    nothing, since the app keeps its own state elsewhere.
    """
    state_holder = getattr(blocks, "state_holder", None)
    if state_holder is None:  # The page has not been launched yet.
        return
    with state_holder.lock:
        for session_id, last_used in list(state_holder.time_last_used.items()):
            idle_s = (datetime.now() - last_used).total_seconds()
            if idle_s > _MAX_SESSION_IDLE_S:
                state_holder.session_data.pop(session_id, None)
                del state_holder.time_last_used[session_id]


def _let_pages_overtake(blocks: gr.Blocks) -> None:
    """Make the limit of `take_turns_within_page` count for each page, where Gradio counts it for all together."""
    queue = blocks._queue
    original_get_events = queue.get_events

    def take_event_of_idle_page() -> tuple[list[Any], bool, str] | None:
        running = {(event.session_hash, event.concurrency_id) for job in queue.active_jobs if job for event in job}
        for group, group_queue in queue.event_queue_per_concurrency_id.items():
            if not group.startswith(_PER_PAGE_PREFIX):
                continue
            for event in group_queue.queue:
                if (event.session_hash, group) not in running:
                    group_queue.queue.remove(event)
                    is_batched = False
                    return [event], is_batched, group
        return None

    queue.get_events = lambda: original_get_events() or take_event_of_idle_page()  # type: ignore[method-assign]


def _protect_undrawn_updates(blocks: gr.Blocks) -> None:
    """Send a streamed update whole, and not as a diff, if the diff could erase the update before it.

    The browser applies a diff to the earlier update in place. Messages that overtake the receipt of their event are
    all applied before any is drawn, so a diff that deletes keys would erase an update, such as the one that shows Stop.
    """
    original_make_diffs = blocks.handle_streaming_diffs

    def make_safe_diffs(block_fn: Any, data: list[Any], **options: Any) -> list[Any]:
        updates = data.copy()  # Gradio puts the diffs into the list that it is given.
        payloads = original_make_diffs(block_fn, data, **options)
        if options["final"]:
            return payloads
        for index, (update, payload) in enumerate(zip(updates, payloads, strict=True)):
            is_diff_of_dict = isinstance(update, dict) and payload is not update
            if is_diff_of_dict and _erases_earlier_update(payload, update):
                payloads[index] = [["replace", [], update]]
        return payloads

    blocks.handle_streaming_diffs = make_safe_diffs  # type: ignore[method-assign, assignment]


def _erases_earlier_update(diff: list[Any], update: dict[str, Any]) -> bool:
    """Return whether the diff that leads to an update deletes something that this update does not replace."""
    deleted_keys = {path[0] for action, path, _ in diff if action == "delete" and len(path) == 1}
    # A plain value replaces all of an earlier one. `gr.update` and `gr.skip` make dicts that are marked by this key.
    are_both_plain_values = "__type__" not in update and "__type__" not in deleted_keys
    return bool(deleted_keys) and not are_both_plain_values


def _pause_unread_streams(blocks: gr.Blocks) -> None:
    """Make a streaming event wait while its client is not reading, and end it if that goes on for too long.

    Gradio would run the stream to its end, into a queue that the client may never open.
    """
    original_process_api = blocks.process_api
    unread_messages_by_session = blocks._queue.pending_messages_per_session

    def is_client_behind(event: Any) -> bool:
        if not (event and event.alive):
            return False
        unread_messages = unread_messages_by_session.get(event.session_hash)
        return unread_messages is not None and unread_messages.qsize() > _MAX_UNREAD_MESSAGES

    async def process_api_when_read(*arguments: Any, **options: Any) -> Any:
        # Gradio calls this once for each step of a stream, and passes `iterator` from the second step on.
        deadline = time.monotonic() + _UNREAD_STREAM_TIMEOUT_S
        event = blocks._queue.event_ids_to_events.get(options.get("event_id") or "")
        while options.get("iterator") and is_client_behind(event):
            if time.monotonic() > deadline:
                message = f"This call was ended, since nobody read it for {_UNREAD_STREAM_TIMEOUT_S} s."
                raise gr.Error(message, print_exception=False)
            await asyncio.sleep(_UNREAD_STREAM_POLL_S)
        return await original_process_api(*arguments, **options)

    blocks.process_api = process_api_when_read  # type: ignore[method-assign]
