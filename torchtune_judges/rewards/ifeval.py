"""The reward for IFEval's instructions (arXiv 2311.07911), on the checks that lm-eval ships.

Those were written to score a benchmark once. Here they download nothing, draw no random argument in place of
a missing one, and give the same verdict every time.
"""

import operator
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Annotated, Any, Literal
from unittest.mock import patch

from pydantic import Field

from torchtune_judges.columns import from_text
from torchtune_judges.config.components import Count, PositiveCount, check_value
from torchtune_judges.errors import InputError, excerpt, suggest
from torchtune_judges.rewards.arguments import LogExtra, answer_texts, check_lists, checks_rows, thread_safe

Check = Callable[[str], bool]

RELATIONS = {"less than": operator.lt, "at least": operator.ge}
Text = Annotated[str, Field(pattern=r"\S", description="text that is not empty")]
Words = Annotated[list[Text], Field(min_length=1, description="a list of words")]
# The type of each argument that is not a count
ARGUMENTS: dict[str, Any] = {
    **dict.fromkeys(["relation", "let_relation", "capital_relation"], Literal["less than", "at least"]),
    **dict.fromkeys(["keywords", "forbidden_words"], Words),
    **dict.fromkeys(["keyword", "section_spliter", "postscript_marker", "first_word", "end_phrase"], Text),
    **dict.fromkeys(["language", "prompt_to_repeat"], Text),
    "letter": Annotated[str, Field(pattern=r"^\S$", description="one character")],
    "nth_paragraph": PositiveCount,
}
READ_AS_PATTERNS = ("keywords", "keyword", "section_spliter", "postscript_marker")
_lock = threading.Lock()  # for the import, and for langdetect, which loads its profiles on first use


@thread_safe
@checks_rows(lambda row: _read_checks(row["instruction_id_list"], row.get("kwargs")))
def ifeval_reward(
    completions: Sequence[Any],
    instruction_id_list: Sequence[Any],
    kwargs: Sequence[Any] | None = None,
    completion_answers: Sequence[str] | None = None,
    log_extra: LogExtra | None = None,
    log_criterion: LogExtra | None = None,
    **columns: Any,
) -> list[float | None]:
    """Gives the share of a row's instructions that the answer follows, by IFEval's strict checks."""
    answers = answer_texts(completions, completion_answers)
    kwargs = [None] * len(answers) if kwargs is None else kwargs
    check_lists(completions=answers, instruction_id_list=instruction_id_list, kwargs=kwargs)
    rows = list(map(_read_checks, instruction_id_list, kwargs))
    broken = [
        [name for name, check in checks if not _follows(check, answer)]
        for answer, checks in zip(answers, rows, strict=True)
    ]
    if log_extra is not None:
        log_extra("not_followed", [", ".join(names) for names in broken])
    if log_criterion is not None:
        log_criterion("all", [float(not names) for names in broken])
    return [(len(checks) - len(names)) / len(checks) for names, checks in zip(broken, rows, strict=True)]


ifeval_reward.criterion_names = ("all",)  # type: ignore[attr-defined]


def _follows(check: Check, answer: str) -> bool:
    try:
        return bool(answer.strip()) and check(answer)
    except RecursionError:  # from JSON that is nested too deeply
        return False


@cache
def _registry() -> ModuleType:
    try:
        # On import, it downloads NLTK's sentence model unless it finds one. `_own_check` does without.
        with _lock, patch("nltk.data.find"):
            import langdetect
            from lm_eval.tasks.ifeval import instructions_registry

            langdetect.DetectorFactory.seed = 0
            langdetect.detector_factory.init_factory()
    except ImportError as error:
        raise InputError(f"ifeval_reward needs `pip install 'lm-eval[ifeval]'`: {error}.") from None
    return instructions_registry


def _read_checks(names: Any, arguments: Any) -> list[tuple[str, Check]]:
    names, arguments = from_text(names), from_text(arguments)
    if not (isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names)):
        raise InputError(f'the column "instruction_id_list" must list instructions, got {excerpt(names)}.')
    arguments = [from_text(one) or {} for one in arguments] if isinstance(arguments, list) else arguments
    arguments = arguments or [{}] * len(names)
    is_list = isinstance(arguments, list | tuple) and all(isinstance(one, Mapping) for one in arguments)
    if not is_list or len(arguments) != len(names):
        raise InputError(
            f'the column "kwargs" must list an object for each of the {len(names)} instructions, got '
            f"{excerpt(arguments)}."
        )
    return [(name, _read_check(name, own)) for name, own in zip(names, arguments, strict=True)]


def _read_check(name: str, given: Mapping[str, Any]) -> Check:
    known = _registry().INSTRUCTION_DICT
    if name not in known:
        raise InputError(f"there is no instruction {excerpt(name)}. {suggest(name, known, 'Instructions')}")
    instruction = known[name](name)
    try:
        arguments = _checked_arguments(given, instruction.get_instruction_args_keys())
    except InputError as error:
        raise InputError(f'the column "kwargs", for {name}: {error}') from None
    if own := _own_check(name, **arguments):
        return own
    instruction.build_description(**{key: _as_literal(key, value) for key, value in arguments.items()})
    return instruction.check_following


def _checked_arguments(given: Mapping[str, Any], wanted: Sequence[str]) -> dict[str, Any]:
    # Arrow gives each instruction the arguments of all as nulls, and pandas then turns counts into floats.
    arguments = {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in given.items()
        if value is not None and value == value
    }
    if arguments.keys() != set(wanted):
        raise InputError(
            f"it takes {', '.join(wanted) or 'nothing'}, got {', '.join(arguments) or 'nothing'}."
        )
    for key, value in arguments.items():
        check_value(key, value, ARGUMENTS.get(key, Count))
    if arguments.get("nth_paragraph", 0) > arguments.get("num_paragraphs", 0):
        raise InputError("nth_paragraph is beyond num_paragraphs.")
    if "language" in arguments:
        from langdetect.detector_factory import _factory

        if arguments["language"] not in (codes := _factory.get_lang_list()):
            raise InputError(
                f"language must be one of {', '.join(sorted(codes))}, got {arguments['language']!r}."
            )
    return arguments


def _as_literal(key: str, value: Any) -> Any:
    """Escapes a word that would be read as a regular expression. Two postscripts have their own patterns."""
    if key not in READ_AS_PATTERNS or value in ("P.S.", "P.P.S"):
        return value
    return [re.escape(word) for word in value] if isinstance(value, list) else re.escape(value.strip())


def _own_check(name: str, **arguments: Any) -> Check | None:
    """Returns a check in place of one that needs NLTK's data, or that a policy could pass without trying."""
    match name:
        case "length_constraints:number_sentences":
            return partial(_has, _count_sentences, arguments["relation"], arguments["num_sentences"])
        case "change_case:capital_word_frequency":
            return partial(
                _has, _count_capitals, arguments["capital_relation"], arguments["capital_frequency"]
            )
        case "keywords:letter_frequency":  # lm-eval counts a random letter in place of "#" or "!"
            count = partial(_count_letter, arguments["letter"])
            return partial(_has, count, arguments["let_relation"], arguments["let_frequency"])
        case "keywords:forbidden_words":  # lm-eval's \b misses a word such as "C++"
            words = "|".join(map(re.escape, arguments["forbidden_words"]))
            return lambda answer: not re.search(rf"(?<!\w)({words})(?!\w)", answer, re.IGNORECASE)
        # lm-eval takes a text whose language it cannot detect for any language.
        case "language:response_language":
            return partial(_is_in_language, arguments["language"])
        case "change_case:english_capital":
            return lambda answer: answer.isupper() and _is_in_language("en", answer)
        case "change_case:english_lowercase":
            return lambda answer: answer.islower() and _is_in_language("en", answer)
    return None


def _has(count: Callable[[str], int], relation: str, bound: int, answer: str) -> bool:
    return RELATIONS[relation](count(answer), bound)


def _count_sentences(answer: str) -> int:
    # It marks the ends of sentences with "<stop>", which an answer could write itself.
    pieces = _registry().instructions.instructions_util.split_into_sentences(answer.replace("<", " "))
    return sum(any(map(str.isalpha, piece)) for piece in pieces)


def _count_capitals(answer: str) -> int:
    from nltk import word_tokenize

    return sum(word.isupper() for word in word_tokenize(answer, preserve_line=True))


def _count_letter(letter: str, answer: str) -> int:
    return answer.lower().count(letter.lower())


def _is_in_language(language: str, answer: str) -> bool:
    import langdetect

    try:
        return langdetect.detect(answer) == language
    except langdetect.LangDetectException:
        return False
