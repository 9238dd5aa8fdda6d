"""Puts a web page together: the title and note, the models with their licences, and each question with its answers."""

from collections.abc import Sequence
from datetime import date
from html import escape
from pathlib import Path
from typing import NamedTuple

from vlmdemo import __version__
from vlmdemo.api.web_page.answers import render_answer, render_differences
from vlmdemo.api.web_page.pictures import Pictures
from vlmdemo.api.web_page.privacy import PublicAnswer, list_models, make_public
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.conversion import join_question, list_messages
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.history.item import RoundVote, make_question_title
from vlmdemo.core.options import format_budget
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.reporting import document
from vlmdemo.evals.batches.reporting.document import Foreword, ModelTerms
from vlmdemo.evals.batches.reporting.redaction import Redactor
from vlmdemo.families.request import TASKS, Turn
from vlmdemo.media import Clip, Media
from vlmdemo.views.answer_html import render_letter
from vlmdemo.views.summary import format_precision
from vlmdemo.views.viewer_html import join_files

VERSION = 1  # The version of the file's format.

_STATIC = Path(__file__).parent / "static"
_NO_SCRIPT = '<p class="hint no-script">To see the boxes, tiles and clips, open this file in a browser.</p>'


class ModelThread(NamedTuple):
    """A column's model and its exchanges. It may have fewer than the others, if it failed before the last question."""

    model: str
    exchanges: Sequence[Exchange]


def list_threads(conversation: Conversation) -> list[ModelThread]:
    pairs = zip(conversation.columns, conversation.threads, strict=True)
    return [ModelThread(column.model, list(thread)) for column, thread in pairs]


def render_web_page(threads: Sequence[ModelThread], foreword: Foreword, vote: RoundVote | None = None) -> bytes:
    """Return the whole file. There must be at least one question. Without a title, the first question gives it."""
    asked = max((thread.exchanges for thread in threads), key=len)
    columns = _publish_threads(threads, asked)
    pictures = Pictures(len({media.identity for exchange in asked for media in exchange.question.media}))
    messages = list(list_messages(asked))
    sections = "".join(_render_message(columns, turns, pictures) for turns in messages)

    title = foreword.title or make_question_title(asked[0].question)
    kind = "A chat" if len(columns) == 1 else f"A comparison of {len(columns)} columns"
    byline = f"{kind} · {plural(len(messages), 'question')} · {document.format_date(date.today())}"
    parts = [
        document.render_start(title, join_files(_STATIC, ["page.css"]), {"vlmdemo-export": str(VERSION)}),
        f'<main style="--columns:{len(columns)}">',
        document.render_header(title, byline, foreword.note),
        _render_vote(vote, columns, messages) if vote else "",
        document.render_models(_list_terms(columns)),
        _NO_SCRIPT,
        sections,
        f'<footer class="hint">Made with vlmdemo {__version__}. The answers are the models’ own.</footer></main>',
        pictures.render_block(),
        document.render_end(join_files(_STATIC, ["page.js"])),
    ]
    return "\n".join(parts).encode(errors="replace")  # A text may hold a lone surrogate, which UTF-8 cannot encode.


def _render_vote(vote: RoundVote, columns: Sequence[Sequence[PublicAnswer]], messages: Sequence[range]) -> str:
    """Return the outcome of a blind vote. If more was asked afterwards, it says which questions the vote was on."""
    voted_count = sum(1 for turns in messages if turns.start < vote.turn_count)
    if voted_count == len(messages):
        scope = ""
    elif voted_count == 1:
        scope = " on the first question"
    else:
        scope = f" on the first {voted_count} questions"
    if vote.winner is None:
        outcome = "it was a tie." if vote.outcome == "tie" else "all were bad."
    else:
        voted_answer = columns[vote.winner][0]  # The column may have another model in later turns.
        outcome = f"this was better: {_render_name(voted_answer, render_letter(vote.winner))}"
    return f'<p class="vote">In one person’s blind vote{scope}, {outcome}</p>'


def _list_terms(columns: Sequence[Sequence[PublicAnswer]]) -> list[ModelTerms]:
    """Return the models' terms. An answer knows which weights gave it, so it overrules a column that gave none."""
    answers = [answer for column in columns for answer in column]
    answering_names = {answer.model.name for answer in answers if answer.exchange.answer.started}
    return [
        answer.model for answer in answers if answer.exchange.answer.started or answer.model.name not in answering_names
    ]


def _publish_threads(threads: Sequence[ModelThread], asked: Sequence[Exchange]) -> list[list[PublicAnswer]]:
    """Return each column's public answers, with an empty one for each question that it was not asked."""
    filled = []
    models = []
    for model, exchanges in threads:
        unasked = [Exchange(exchange.question) for exchange in asked[len(exchanges) :]]
        filled.append(ModelThread(model, [*exchanges, *unasked]))
        models += [name for exchange in (*exchanges, *unasked) for name in list_models(exchange, model)]
    redactor = Redactor(models)
    return [[make_public(exchange, model, redactor) for exchange in exchanges] for model, exchanges in filled]


def _render_message(columns: Sequence[Sequence[PublicAnswer]], turns: range, pictures: Pictures) -> str:
    """Return a question, and under it a row of answers for each of its turns. Only a conversion has several."""
    question = join_question([columns[0][turn].exchange for turn in turns])
    html = _render_question(question, pictures)
    for turn in turns:
        cards = ""
        for position, column in enumerate(columns):
            letter = render_letter(position) if len(columns) > 1 else ""
            content = render_answer(column[turn].exchange, pictures, link=f"turn {turn}")
            cards += f'<article class="reply"><h3>{_render_name(column[turn], letter)}</h3>{content}</article>\n'
        html += f'<div class="answers">{cards}</div>'
        html += render_differences([column[turn].exchange for column in columns], pictures)
    return f"<section>{html}</section>\n"


def _render_question(question: Turn, pictures: Pictures) -> str:
    task = f'<span class="task">{TASKS[question.task]}</span> ' if question.task else ""
    text = f'<h2 class="own" dir="auto">{task}{escape(question.text)}</h2>' if task or question.text else ""
    figures = "".join(_render_attachment(media, pictures) for media in question.media)
    return f'<div class="question">{text}<div class="attachments">{figures}</div></div>'


def _render_attachment(media: Media, pictures: Pictures) -> str:
    if isinstance(media, Clip):
        image = pictures.render_image(media.whole, media.indices.start)
    else:
        image = pictures.render_image(media)
    return f'<figure>{image}<figcaption dir="auto">{escape(media.name)}</figcaption></figure>'


def _render_name(answer: PublicAnswer, letter: str) -> str:
    """Return the name of what answered. In a comparison, it has a letter and the settings that most often differ."""
    name = escape(answer.model.name)
    if not letter:
        return name
    started = answer.exchange.answer.first_look.started
    if started:
        facts = [] if started.is_remote else [format_precision(started.precision)]
        facts.append(f"budget {started.budget}" if started.budget else f"{format_budget(None)} budget")
        name += f" <small>{escape(', '.join(facts))}</small>"
    return f"{letter} {name}"
