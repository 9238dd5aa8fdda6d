"""What can be done to a conversation. Tiny models answer, so only the page is under test."""

import base64
import re

import pytest
from playwright.sync_api import expect

from tests.support import CAT, COFFEE, EXAMPLES

pytestmark = pytest.mark.browser

SEND_FILE = """([kind, selector, name, content]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], name, { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data };
  document.querySelector(selector).dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
}"""


@pytest.fixture
def me(visit, url):
    visitor = visit(url)
    visitor.setting("Answer length", 12)
    return visitor


def prompt_tokens(me):
    return int(re.search(r"of ([\d,]+) prompt", me.part("facts").text_content())[1].replace(",", ""))


@pytest.mark.quick
def test_retry_edit_undo_and_new(me, tiny_model):
    me.attach(CAT)
    first = me.ask("One")
    alone = prompt_tokens(me)
    me.ask("Two")
    assert prompt_tokens(me) > alone

    me.choose(tiny_model("molmo2"))
    me.press("Retry")
    expect(me.part("facts")).to_contain_text(re.compile("molmo2.*cut off at the answer length"))
    expect(me.exchanges).to_have_count(2)
    assert me.part("answer", 0).inner_text() == first
    expect(me.tiles).to_contain_text("global view")

    me.exchanges.first.get_by_role("button", name="Edit").click()
    me.exchanges.first.get_by_label("Edited message").fill("Changed")
    me.press("Send")
    expect(me.exchanges).to_have_count(1)
    me.wait()
    expect(me.part("question")).to_have_text("Changed")
    expect(me.part("media").locator("img")).to_have_count(1)

    me.press("Undo")
    expect(me.exchanges).to_have_count(2)
    expect(me.box).to_have_value("Changed")
    me.ask("Again")
    expect(me.part("media").locator("img")).to_have_count(1)

    me.start_new_chat()
    expect(me.page.locator("#showcase")).to_be_visible()


@pytest.mark.parametrize("kind", ["drop", "paste"])
@pytest.mark.parametrize("target", ["#masthead", "#message textarea"])
def test_a_file_dropped_or_pasted_is_attached_once(me, kind, target):
    me.page.evaluate(SEND_FILE, [kind, target, "mine.png", base64.b64encode(CAT.read_bytes()).decode()])
    expect(me.tiles).to_contain_text("mine.png")
    me.ask("")
    expect(me.part("media").locator("img")).to_have_count(1)


def test_tiles_follow_the_files_the_model_and_the_budget(me):
    me.attach(CAT, COFFEE)
    expect(me.tiles.locator("article")).to_have_count(2)
    me.page.get_by_label("Remove file").last.dispatch_event("click")
    expect(me.tiles.locator("article")).to_have_count(1)
    me.choose("HuggingFaceM4/Idefics3-8B-Llama3")
    expect(me.tiles).to_contain_text("Below full detail")
    me.budget("released")
    expect(me.tiles.locator(".cost")).to_have_text("2,197 visual tokens")
    expect(me.tiles).not_to_contain_text("Below full detail")
    me.budget("lots")
    expect(me.tiles).to_contain_text("it must be auto, default or a whole number")


def test_a_model_that_cannot_be_had_leaves_the_conversation(me, tiny_model):
    first = me.ask("One")
    me.choose("HuggingFaceTB/SmolVLM-500M-Instruct")
    me.send("Two")
    expect(me.part("error")).to_contain_text("choose a model that is already downloaded")
    me.wait()
    me.choose(tiny_model("qwen3_vl"))
    me.press("Retry")
    expect(me.part("facts")).to_contain_text("cut off")
    expect(me.part("error")).to_be_hidden()
    assert me.part("answer", 0).inner_text() == first


def test_the_selector_names_what_is_wrong_with_a_typed_model(me, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "whisper"}')
    me.page.locator("#selector .current").click()
    expect(me.page.locator('tr[data-model="PerceptronAI/Isaac-0.1"]')).to_contain_text("non-commercial")
    me.page.get_by_label("Another model").fill(str(tmp_path))
    me.press("Use it")
    expect(me.page.locator("#selector .problem")).to_contain_text("'whisper'")
    expect(me.page.locator("#selector .name")).to_have_text("qwen3_vl")


def test_a_bad_file_is_named_and_the_draft_stays(me, tmp_path):
    (tmp_path / "broken.png").write_bytes(CAT.read_bytes()[:2000])
    me.attach(COFFEE, tmp_path / "broken.png")
    me.box.fill("My question")
    me.box.press("Enter")
    expect(me.page.locator(".toast-wrap")).to_contain_text("broken.png is damaged")
    expect(me.box).to_have_value("My question")
    expect(me.page.get_by_label("Remove file")).to_have_count(2)
    expect(me.exchanges).to_have_count(0)


def test_what_is_typed_during_an_answer_stays_and_stop_keeps_the_text(me):
    me.setting("Answer length", 16_000)
    me.send("Go on")
    expect(me.part("answer")).not_to_be_empty()
    me.box.press_sequentially("My next question")
    me.stop()
    assert me.wait()
    expect(me.part("facts")).to_contain_text("stopped by you")
    expect(me.box).to_have_value("My next question")


def test_closing_the_tab_frees_the_device(visit, one_at_a_time):
    me = visit(url := one_at_a_time)
    me.setting("Answer length", 16_000)
    me.send("Go on")
    expect(me.part("answer")).not_to_be_empty()
    other = visit(url)
    other.setting("Answer length", 4)
    other.send("Hi")
    expect(other.part("progress")).to_contain_text("Waiting for 1 earlier request")
    me.page.close()
    expect(other.part("facts")).to_contain_text("cut off at the answer length")
    expect(other.exchanges).to_have_count(1)


def test_a_seed_repeats_an_answer_and_the_system_prompt_is_sent(me):
    me.setting("Temperature", 1.5)
    me.setting("Seed", 7)
    first, without = me.ask("Hi"), prompt_tokens(me)
    expect(me.part("facts")).to_contain_text("seed 7")
    me.start_new_chat()
    assert me.ask("Hi") == first
    me.setting("System prompt", "Be brief.")
    me.press("Retry")
    expect(me.part("facts")).to_contain_text(re.compile(f"of (?!{without} )\\d+ prompt"))


def test_reasoning_is_folded_away(me, tiny_model):
    me.choose(tiny_model("thinking"))
    me.ask("Hi")
    expect(me.part("reasoning")).to_be_hidden()
    me.exchanges.last.get_by_text("Reasoning").first.click()
    expect(me.part("reasoning")).to_be_visible()


def test_stills_are_announced(me, tiny_model):
    me.choose(tiny_model("isaac"))
    me.attach(EXAMPLES / "bunny.mp4")
    me.send("What animal comes out of the burrow?")
    expect(me.part("notes")).to_contain_text("timed stills")
    expect(me.tiles).to_contain_text("bunny.mp4")
    source = me.part("media").locator("video").evaluate("video => video.src")
    assert me.page.request.get(source).body() == (EXAMPLES / "bunny.mp4").read_bytes()


def test_markup_in_a_prompt_shows_as_typed(me):
    typed = '<img src="x" onerror="throw 1"> **not bold** ${1 + 1} {{value}} <|im_end|>'
    me.ask(typed)
    expect(me.part("question")).to_have_text(typed)
    expect(me.part("question").locator("*")).to_have_count(0)


def test_nothing_sticks_out_at_phone_width(visit, url):
    me = visit(url, 360, 740)
    me.setting("Answer length", 12)
    me.attach(CAT)
    me.ask("x" * 200)
    assert me.page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_retry_or_an_edit_that_fails_loses_nothing(me):
    answers = [me.ask("One"), me.ask("Two")]
    me.choose("HuggingFaceTB/SmolVLM-500M-Instruct")
    me.press("Retry")
    expect(me.part("error")).to_contain_text("The retry failed")
    assert me.wait() == answers[1]
    me.exchanges.first.get_by_role("button", name="Edit").click()
    me.exchanges.first.get_by_label("Edited message").fill("Changed")
    me.press("Send")
    expect(me.part("error")).to_contain_text("Undo brings back")
    me.press("Undo")
    expect(me.box).to_have_value("Changed")
    assert [me.part("answer", at).inner_text() for at in (0, 1)] == answers


def test_a_reload_keeps_the_chat_the_settings_and_the_draft(me, tiny_model):
    me.choose(tiny_model("isaac"))
    me.budget(100)
    answer = me.ask("One")
    me.attach(CAT)
    expect(me.page.locator("#ready")).to_contain_text("Ready")
    me.box.fill("Half a thought")
    me.page.wait_for_function("sessionStorage['vlmdemo-drafts'].includes('thought')")
    me.page.reload()
    expect(me.exchanges).to_have_count(1)
    assert me.part("answer").inner_text() == answer
    expect(me.box).to_have_value("Half a thought")
    expect(me.tiles).to_contain_text(re.compile("isaac on a budget of 100.*chelsea.png"))
    me.ask("Two")
    expect(me.part("media").locator("img")).to_have_count(1)


def set_time_between_events(me, milliseconds):
    """Make the page see this much time pass between any two events, however fast or slow the machine is."""
    me.page.evaluate(
        """(step) => {
          let now = performance.now() + 1000;
          Object.defineProperty(Event.prototype, "timeStamp", { get() { return (this.time ??= now += step); } });
        }""",
        milliseconds,
    )


def test_a_double_click_counts_once_however_slow_it_is(me):
    me.ask("One")
    me.ask("Two")
    set_time_between_events(me, 1000)
    me.page.get_by_role("button", name="Undo").dblclick(delay=80)
    expect(me.box).to_have_value("Two")
    expect(me.box).to_be_focused()
    me.page.locator("#message .submit-button").dblclick(delay=80)
    expect(me.exchanges).to_have_count(2)
    expect(me.part("facts")).to_contain_text("cut off")
    expect(me.warnings).to_have_count(0)


def test_two_single_clicks_count_twice_however_quick_they_are(me):
    set_time_between_events(me, 0)
    for text in ("One", "Two"):
        me.ask(text)
        me.start_new_chat()


def test_a_double_tap_counts_once_where_the_browser_does_not_count_taps(me):
    me.ask("One")
    me.ask("Two")
    set_time_between_events(me, 0)
    clicks_that_arrived = me.page.get_by_role("button", name="Undo").evaluate("""(button) => {
      let count = 0;
      button.addEventListener("click", () => count++);
      for (let tap = 0; tap < 2; tap++) {
        button.dispatchEvent(new PointerEvent("pointerdown", { bubbles: true, pointerType: "touch" }));
        button.dispatchEvent(new PointerEvent("click", { bubbles: true, detail: 1 }));
      }
      return count;
    }""")
    assert clicks_that_arrived == 1
    expect(me.box).to_have_value("Two")


def test_keys_typed_straight_after_enter_stay(me):
    me.box.fill("One")
    me.box.press("Enter", delay=80)
    me.box.press_sequentially("abc", delay=40)
    expect(me.part("facts")).to_contain_text("cut off")
    expect(me.part("question")).to_have_text("One")
    expect(me.box).to_have_value("abc")


def test_work_starts_on_attaching_and_pictures_are_not_sent_with_each_token(visit, url, tiny_model):
    me = visit(url)
    me.choose(tiny_model("molmo2_olmo"))
    me.setting("Answer length", 1500)
    me.attach(COFFEE)
    expect(me.page.locator("#ready")).to_contain_text("Ready for your question")
    expect(me.page.locator("#selector .memory")).to_contain_text("molmo2_olmo")
    me.record_updates()
    me.ask("Go on")
    prompt, reused = re.search(r"of (\d+) prompt tokens, (\d+) reused", me.part("facts").text_content()).groups()
    assert int(prompt) - int(reused) < 20
    updates = [each for each in me.page.evaluate("updates") if "process_generating" in each]
    assert not any("data:image" in update for update in updates)
    assert sum("pictures/" in update for update in updates) == 1
    assert 2 < len(updates) < 500


def test_the_message_box_has_the_focus_at_first_and_never_takes_it_later(visit, url):
    me, uploads = visit(url), []
    expect(me.box).to_be_focused()
    me.page.route("**/gradio_api/upload?*", lambda route: uploads.append(route))
    with me.page.expect_request("**/gradio_api/upload?*"):
        me.page.locator("#message input[type=file]").first.set_input_files(CAT)
    me.open_section("Answer settings")
    system_prompt = me.page.get_by_label("System prompt").first
    system_prompt.fill("Be")
    uploads[0].continue_()
    expect(me.tiles).to_contain_text(CAT.name)
    expect(system_prompt).to_be_focused()


def test_a_cut_answer_is_continued(me):
    me.attach(CAT)
    first = me.ask("Go on")
    me.press("Continue")
    expect(me.part("answer")).not_to_have_text(first)
    continued = me.wait()
    me.setting("Answer length", 24)
    me.start_new_chat()
    me.attach(CAT)
    assert me.ask("Go on") == continued
    me.ask("And?")
    expect(me.page.get_by_role("button", name="Continue")).to_have_count(1)


def test_the_makers_settings_are_one_click_and_follow_the_model(me, tiny_model):
    me.press("Use the maker’s settings")
    for label, value in {"Temperature": "0.7", "Top-p": "0.8", "Top-k": "20", "Presence penalty": "1.5"}.items():
        expect(me.page.get_by_label(label).first).to_have_value(value)
    me.ask("Hi")
    expect(me.part("facts")).to_contain_text("seed")
    me.choose(tiny_model("thinking"))
    expect(me.page.get_by_label("Temperature").first).to_have_value("0.6")
    me.press("Back to Auto")
    expect(me.page.get_by_label("Top-k").first).to_have_value("")


def test_a_double_click_on_an_example_asks_once_and_warns_of_nothing(me):
    me.page.get_by_role("button", name="Which fruit sold the most?").dblclick(delay=80)
    expect(me.part("facts")).to_contain_text("cut off")
    me.page.wait_for_timeout(1500)
    assert me.exchanges.count() == 1
    assert me.warnings.count() == 0


def test_an_event_that_arrives_late_does_not_bring_back_what_was_sent(me, visit, script):
    script.write_text("A cat.")
    me.attach(CAT)
    with me.page.expect_request(
        lambda request: request.url.endswith("/pulse") and "is it" in request.post_data
    ) as early:
        me.box.fill("What is it?")
    me.ask("What is it?")
    me.page.wait_for_timeout(2000)  # for the events that follow an answer
    assert me.page.request.post(early.value.url, data=early.value.post_data_json).ok
    me.page.wait_for_timeout(1000)
    again = visit(me.page.url)
    expect(again.exchanges).to_have_count(1)
    expect(again.tiles.locator(".card")).to_have_count(1)
    expect(again.box).to_have_value("")
