"""What a prediction in words says: which option, which count or which word. None of it looks at the right answer."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from string import ascii_uppercase
from typing import TypeVar
from unicodedata import normalize

from vqa_pipe.pipeline.datasets.manifest import AnswerFormat
from vqa_pipe.pipeline.datasets.predictions import Predicted
from vqa_pipe.pipeline.datasets.tables import as_integer
from vqa_pipe.pipeline.text.flags import NUMBER_WORDS

T = TypeVar("T")
_LONGEST_REPLY = 4000  # characters; of a longer one, the end is read
_BOXED = re.compile(r"\\boxed\{(?:\\\w+\{)?([^{}]*)\}|<answer>([^<]*)</answer>", re.IGNORECASE)
_CONCLUSION = re.compile(r"\b(?:answer|option|choice)(?: (?:is|would be|should be)\b:?| ?:)", re.IGNORECASE)
# A capital on its own. Before an ordinary word, A and I are words themselves.
_LETTER = re.compile(
    r"[(\[]([A-Za-z])[)\]]|(?:^|(?i:option|choice) )([a-z])(?=[.):]|$)|(?i:option|choice) ([A-Z])\b"
    r"|(?<![\w'’.-])([B-HJ-Z]|[AI](?! (?!(?:or|and|is|because|since|as|which)\b)\w))(?![\w'’-]|\.\w)"
)
_DENIAL_BEFORE = re.compile(r"(?:\bnot|n['’]t|\bnever|\bno|\b(?:rather than|instead of|nor)) (?:\w+ )?$", re.IGNORECASE)
_DENIAL_AFTER = re.compile(r" (?:is|are|was) (?:not|wrong|incorrect)\b| isn['’]t", re.IGNORECASE)
_NUMBERS = NUMBER_WORDS | {"once": 1, "twice": 2, "thrice": 3}
_MEANINGS = {"from-0": "an index", "letter": "a letter", "text": "an option's text"}


def plain_word(text: str) -> str:
    """Without its letter case, and without the punctuation around it."""
    return " ".join(normalize("NFC", text).casefold().split()).strip(" .!\"'“”‘’")


def _cleaned(reply: str) -> str:
    """Without a model's thinking and its Markdown. A boxed answer stands for the whole reply."""
    reply = normalize("NFC", reply.rpartition("</think>")[2][-_LONGEST_REPLY:])
    reply = "".join(boxes[-1]) if (boxes := _BOXED.findall(reply)) else reply
    return "\n".join(" ".join(line.split()) for line in re.sub(r"[*`#$]|__", "", reply).splitlines() if line.strip())


def _conclusions(reply: str) -> list[str]:
    """The sentence after each phrase such as `the answer is`, or else the whole reply."""
    tails = [re.split(r"\n|(?<=\w\w)[.!] ", tail.strip())[0] for tail in _CONCLUSION.split(reply)[1:]]
    return [tail for tail in tails if tail] or [reply]


def _only(values: Iterable[T]) -> T | None:
    """The value, if they are all the same."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def word_in(reply: str) -> str | None:
    return _only(map(plain_word, _conclusions(_cleaned(reply)))) or None


def count_in(reply: str) -> int | None:
    words = re.findall(r"-?\d{1,9}(?:\.\d+)?|[a-z]+", " ".join(_conclusions(_cleaned(reply))).lower())
    number = _only(float(_NUMBERS.get(word, word)) for word in words if word in _NUMBERS or not word.isalpha())
    return None if number is None else round(number)


def options_in(
    predicted: Sequence[Predicted], options: Sequence[tuple[str, ...]], given: AnswerFormat | None
) -> list[int | None]:
    """The option that each prediction names, or None if it names no single one.

    Where a bare value could be read in two ways, the file's other rows show which is meant.
    """
    readings = [_readings(each, own, given) for each, own in zip(predicted, options, strict=True)]
    used = Counter(next(iter(ways)) for ways in readings if len(ways) == 1)
    if not given:
        _refuse_counting_from_1(predicted, options, readings)
    chosen: list[int | None] = []
    for each, own, ways in zip(predicted, options, readings, strict=True):
        if len(set(ways.values())) > 1 and not (ways := {way: ways[way] for way in ways if used[way]}):
            meanings = " or ".join(_MEANINGS[way] for way in _readings(each, own, given))
            raise each.row.error(f"{each.text} could be {meanings}, and no row settles it: say which with --answers")
        if ways or as_integer(each.text) is not None:
            chosen.append(_only(ways.values()))
        else:
            chosen.append(_named(_cleaned(each.text), own))
    return chosen


def _refuse_counting_from_1(
    predicted: Sequence[Predicted], options: Sequence[tuple[str, ...]], readings: list[dict[str, int]]
) -> None:
    rows = [(each, own) for each, own, ways in zip(predicted, options, readings, strict=True) if "text" not in ways]
    if all(as_integer(each.text) != 0 for each, _ in rows):
        for each in (each for each, own in rows if as_integer(each.text) == len(own)):
            raise each.row.error(
                f"{each.text} is out of range, and no prediction is 0: give --answers from-1 or from-0"
            )


def _readings(predicted: Predicted, options: tuple[str, ...], given: AnswerFormat | None) -> dict[str, int]:
    """The option that a bare index, letter or text would be, for each of these ways that fits."""
    word, number, texts = plain_word(predicted.text), as_integer(predicted.text), list(map(plain_word, options))
    exact = [index for index, text in enumerate(options) if text == predicted.text]
    alike = exact or [index for index, text in enumerate(texts) if text == word]
    ways = {
        "from-1" if given == "from-1" else "from-0": -1 if number is None else number - (given == "from-1"),
        "letter": ascii_uppercase.find(word.upper()) if len(word) == 1 else -1,
        "text": alike[0] if len(alike) == 1 and (given == "text" or not predicted.is_number) else -1,
    }
    fitting = {way: index for way, index in ways.items() if 0 <= index < len(options)}
    return {given: fitting[given]} if given in fitting else fitting if number is None or not given else {}


def _named(reply: str, options: tuple[str, ...]) -> int | None:
    """A conclusion comes first, then a label at the reply's start, and then whatever the whole reply mentions."""
    lines = reply.splitlines()
    is_labelled = [bool(re.match(r"\(?[A-Za-z](?:[.):]|$)(?!\w)", line)) for line in lines]
    opening = [re.split(r"(?<=\w\w)[.!] ", lines[0])[0]] if sum(is_labelled) == 1 and is_labelled[0] else []
    for parts in (_conclusions(reply) if _CONCLUSION.search(reply) else [], opening, [reply]):
        if named := set().union(*(_mentioned(part, options) for part in parts)):
            return _only(named)
    return None


def _mentioned(text: str, options: tuple[str, ...]) -> set[int]:
    """The options whose letter or text is there, other than inside a longer option's text, or to be denied."""
    spans = [
        (*found.span(), index)
        for index, option in enumerate(map(plain_word, options))
        if len(option) > 1 or option.isdigit() or option == plain_word(text)
        for found in re.finditer(rf"(?<!\w){re.escape(option)}(?!\w)", text, re.IGNORECASE)
    ]
    for found in _LETTER.finditer(text):
        spans.append((*found.span(), ascii_uppercase.index("".join(filter(None, found.groups())).upper())))
    return {
        index
        for start, end, index in spans
        if index < len(options)
        and not any(a <= start and end <= b and b - a > end - start for a, b, _ in spans)
        and not _DENIAL_BEFORE.search(text, max(0, start - 40), start)
        and not _DENIAL_AFTER.match(text, end)
    }
