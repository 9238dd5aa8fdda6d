"""Finds the package's regular expressions in its source, and makes texts on which they would backtrack."""

import ast
import gc
import random
import re
import signal
import time
from collections import deque
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from itertools import groupby
from re import _parser
from typing import NamedTuple

from tests.support import ROOT

_FLAGS_AT = {"compile": 1, "match": 2, "fullmatch": 2, "search": 2, "findall": 2, "finditer": 2, "split": 3}
_FLAGS_AT |= {"sub": 4, "subn": 4}
_CHARACTERS = " \n\ta1A0_.,-:;|\"'\\/<>[](){}*$=&!é\0"
_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w", "NOT_DIGIT": r"\D", "NOT_SPACE": r"\S", "NOT_WORD": r"\W"}


class Use(NamedTuple):
    """A pattern, and how it is applied: `match`, `fullmatch`, or `finditer` for all that try every position."""

    line: int
    pattern: re.Pattern
    method: str

    def apply(self, text):
        subject = text if isinstance(self.pattern.pattern, str) else text.encode("latin-1", "replace")
        found = getattr(self.pattern, self.method)(subject)
        if self.method == "finditer":
            deque(found, maxlen=0)


class TooSlow(BaseException):
    """It is no Exception, so that the code under test cannot catch it."""


@contextmanager
def cpu_limit(seconds):
    """Raise TooSlow after this much processor time, which other load on the machine does not add to."""

    def interrupt(*_):
        raise TooSlow

    before = signal.signal(signal.SIGVTALRM, interrupt)
    gc.disable()  # Its time depends on all that other tests have left behind.
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
        gc.enable()


def pumped(recipe, length):
    start, piece, end = recipe
    return start + piece * (length // len(piece)) + end


def find_slow_text(function, recipes, rounds, seconds):
    """Return a recipe whose text takes `function` over the limit, or None.

    Each round gives a length, and how many of the slowest recipes of the round before are tried at it.
    """
    for length, count in rounds:
        times = {}
        for recipe in recipes[:count]:
            text, began = pumped(recipe, length), time.thread_time()
            try:
                with cpu_limit(seconds):
                    function(text)
            except TooSlow:
                return recipe
            times[recipe] = time.thread_time() - began
        recipes = sorted(times, key=times.get, reverse=True)
    return None


@cache
def sources():
    """Return the syntax tree of each module of the package, by its path."""
    paths = sorted((ROOT / "vlmdemo").rglob("*.py"))
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text(encoding="utf-8")) for path in paths}


def pattern_calls(tree):
    """Return the calls to the `re` module that take a pattern."""
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and getattr(node.func.value, "id", "") == "re"
        and node.func.attr in _FLAGS_AT
    ]


def uses_in(path):
    module = import_module(path.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
    return list(find_uses(sources()[path], vars(module)))


def find_uses(tree, names):
    """Yield each pattern of a module whose globals are `names`, once for each way in which it is applied."""
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    for call in pattern_calls(tree):
        flags = [
            *call.args[_FLAGS_AT[call.func.attr] :],
            *(each.value for each in call.keywords if each.arg == "flags"),
        ]
        methods = _methods_of(parents[call], tree) if call.func.attr == "compile" else {call.func.attr}
        methods = {each if each.endswith("match") else "finditer" for each in methods}
        for scope in _scopes(call, parents, names):
            pattern = re.compile(_pattern_text(call.args[0], scope), _value(flags[0], scope) if flags else 0)
            yield from (Use(call.lineno, pattern, method) for method in sorted(methods))


def _methods_of(assignment, tree):
    """Return the methods that are called on a compiled pattern. Where that is not plain, it is searched for."""
    name = getattr(assignment.targets[0], "id", "") if isinstance(assignment, ast.Assign) else ""
    if not name.startswith("_"):
        return {"search"}
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    methods = {node.attr for node in attributes if getattr(node.value, "id", "") == name}
    return methods & _FLAGS_AT.keys() or {"search"}


def _scopes(call, parents, names):
    """Return the names that a call sees: one set for each round of a loop over a table of patterns."""
    node = call
    while node := parents.get(node):
        for loop in [node] if isinstance(node, ast.For) else getattr(node, "generators", ()):
            targets = [each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)]
            if getattr(call.args[0], "id", None) in targets:
                with suppress(NameError):
                    rows = [row if len(targets) > 1 else [row] for row in _value(loop.iter, names)]
                    return [names | dict(zip(targets, row, strict=True)) for row in rows]
    return [names]


def _value(node, names):
    return eval(compile(ast.Expression(node), "<pattern>", "eval"), dict(names))


def _pattern_text(node, names):
    """Return a pattern's text. A part that is known only when it runs, such as an escaped word, becomes a letter."""
    if isinstance(node, ast.FormattedValue):
        return str(_pattern_text(node.value, names))
    with suppress(NameError):
        return _value(node, names)
    if isinstance(node, ast.JoinedStr):
        return "".join(_pattern_text(part, names) for part in node.values)
    if isinstance(node, ast.BinOp):
        return _pattern_text(node.left, names) + _pattern_text(node.right, names)
    return "a"


def recipes_for(pattern, samples=12, most=400):
    """Return seeded recipes of a start, a piece to repeat and an end, cut from texts that the pattern would match."""
    draws, recipes = random.Random(0), {}
    parsed = _parser.parse(pattern.pattern, pattern.flags)
    for _ in range(samples):
        pieces = list(_sample(parsed, draws))
        for at in range(len(pieces)):
            start, first = "".join(pieces[:at]), pieces[at]
            some = "".join(pieces[at : at + draws.randint(2, 5)])
            # One repeated part, a few, and all so far, which makes a search begin again and again.
            for before, piece in ((start, first), (start, some), ("", start + first)):
                recipes |= dict.fromkeys((before, piece, end) for end in ("\0!", "x\n\n!", pieces[0]) if piece)
    return draws.sample(list(recipes), min(len(recipes), most))


def _sample(parsed, draws):
    """Yield the pieces of a random text that fits a parsed pattern, whatever its lookarounds ask."""
    for is_literal, parts in groupby(parsed, lambda part: str(part[0]) == "LITERAL"):
        if is_literal:
            yield "".join(chr(code) for _, code in parts)  # A word is repeated whole.
        else:
            yield from _sample_parts(parts, draws)


def _sample_parts(parts, draws):
    for operation, argument in parts:
        match str(operation):
            case "ANY" | "NOT_LITERAL":
                yield _character([each for each in _CHARACTERS if ord(each) != argument], draws)
            case "IN":
                yield _character(_members(argument), draws)
            case "BRANCH":
                yield from _sample(draws.choice(argument[1]), draws)
            case "SUBPATTERN":
                yield from _sample(argument[3], draws)
            case "ATOMIC_GROUP":
                yield from _sample(argument, draws)
            case "ASSERT":
                yield from _sample(argument[1], draws)
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                least, most, body = argument
                for _ in range(max(least, min(draws.choice((0, 1, 1, 2)), most))):
                    yield from _sample(body, draws)


def _character(allowed, draws):
    """Return one of the characters, and mostly the first, so that neighbouring parts of a pattern agree."""
    return allowed[0] if draws.random() < 0.6 else draws.choice(allowed)


def _members(items):
    named = [chr(argument) for operation, argument in items if str(operation) == "LITERAL"]
    named += [chr(argument[0]) for operation, argument in items if str(operation) == "RANGE"]
    negated = str(items[0][0]) == "NEGATE"
    return [each for each in (*_CHARACTERS, *named) if _is_in(each, items) != negated] or ["猫"]


def _is_in(character, items):
    for operation, argument in items:
        match str(operation):
            case "LITERAL" if ord(character) == argument:
                return True
            case "RANGE" if argument[0] <= ord(character) <= argument[1]:
                return True
            case "CATEGORY" if re.match(_CATEGORIES[str(argument).removeprefix("CATEGORY_")], character):
                return True
    return False
