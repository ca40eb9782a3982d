"""A data set of prompts: checked in one pass, kept in a temporary file, and tokenized on demand."""

import hashlib
import os
import pickle
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, SkipValidation

from torchtune_judges.columns import RequiredColumns, latex_arguments, placeholders, template_columns
from torchtune_judges.config.components import Block, Options, build, check_arguments
from torchtune_judges.config.parts import ByPart
from torchtune_judges.data.conversation import read_messages, template_options
from torchtune_judges.data.readers import MAX_ROW_CHARACTERS, too_long
from torchtune_judges.data.reading_rules import CURRENT_RULES, FORMAT_1_RULES, ReadingRules
from torchtune_judges.data.rows import ColumnMapper, RowReader
from torchtune_judges.data.sources import read_rows
from torchtune_judges.errors import InputError
from torchtune_judges.records import Message, Prompt, as_chat

if TYPE_CHECKING:
    from torchtune_judges.environments import EnvironmentSpec
    from torchtune_judges.models import ChatTokenizer


@dataclass(frozen=True)
class RunTokenizer:
    """The model's tokenizer, with the run's other settings that decide how a prompt is read and rendered.

    It is what a `dataset` component is given. So these settings also reach `prompt_dataset` through a user's
    own component, which passes only the tokenizer on.
    """

    tokenizer: "ChatTokenizer"
    rules: ReadingRules = CURRENT_RULES
    environments: "ByPart[EnvironmentSpec]" = field(default_factory=ByPart)
    part: str | None = None  # of a mixture, while that is read

    @property
    def environment(self) -> "EnvironmentSpec | None":
        """The environment of the prompts being read. Its tools are offered with each."""
        return self.environments.of(self.part)

    @property
    def ignores_columns(self) -> bool:
        """Whether these rows are told apart by their prompts alone, while another part's are not."""
        is_read = self.environment is not None and self.environment.cfg.reads_columns
        return not is_read and any(one.cfg.reads_columns for one in self.environments)

    def with_environment_needs(self, needs: Mapping[str, str]) -> Mapping[str, str]:
        own = self.environment
        return needs if own is None else RequiredColumns.of_all([needs, own.required_columns])

    @classmethod
    def of(cls, tokenizer: Any) -> "RunTokenizer":
        return tokenizer if isinstance(tokenizer, cls) else cls(tokenizer)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "tokenizer"), name)


class PromptDataset:
    """Gives prompts by index, and takes 20 bytes of memory per row."""

    def __init__(
        self,
        rows: Iterable[tuple[str, Any]],
        reader: RowReader,
        tokenizer: RunTokenizer,
        preamble: list[Message],
        max_prompt_tokens: int | None = None,
        rendered: bool = False,
    ) -> None:
        self.rendered = rendered
        self.rules = reader.rules
        self.tokenizer, self.environment = tokenizer.tokenizer, tokenizer.environment
        self.ignores_columns = tokenizer.ignores_columns
        self.preamble = preamble
        self.chat_template_kwargs = reader.chat_template_kwargs
        self.max_prompt_tokens = max_prompt_tokens
        self.num_empty = 0
        self.rows_by_file: Counter[str] = Counter()
        self.prompt_hashes = array("q")  # equal for equal prompts
        self.prompt_sizes = array("i")  # in bytes, to find the long prompts without tokenizing
        self._offsets = array("q", [0])
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        weakref.finalize(self, reader.row_keys.close)
        digest = hashlib.sha256()
        for origin, content, columns in reader.entries(rows):
            if not content:
                self.num_empty += 1
                continue
            prompt, others = _encoded(content, origin), repr(columns).encode()
            if len(prompt) + len(others) > MAX_ROW_CHARACTERS < len(str(content)) + len(str(columns)):
                raise too_long(origin)
            digest.update(prompt + others)
            self.rows_by_file[origin.rpartition(", row")[0]] += 1
            self.prompt_hashes.frombytes(hashlib.blake2b(prompt, digest_size=8).digest())
            self.prompt_sizes.append(len(prompt) + self._size_of(columns))
            self._offsets.append(
                self._offsets[-1] + self._file.write(pickle.dumps((origin, content, columns)))
            )
        self._file.flush()
        reader.row_keys.flush()
        self.column_digests, self.row_keys = reader.column_digests, reader.row_keys
        self.format_1_digest = digest.hexdigest()[:16]  # includes the columns, under the judge's names
        self.prompts_digest = hashlib.sha256(self.prompt_hashes).hexdigest()[:16]

    def _size_of(self, columns: Mapping[str, Any]) -> int:
        """Returns the size of what the model will see of a row's columns."""
        return len(str(columns.get("tools", "")))

    def __len__(self) -> int:
        return len(self.prompt_hashes)

    def __getitem__(self, row: int) -> Prompt:
        row = range(len(self))[row]
        start, end = self._offsets[row], self._offsets[row + 1]
        origin, content, columns = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        own = as_chat(content)
        # A row's own system prompt takes the place of the config's.
        system = [own[0]] if own[0]["role"] == "system" else []
        preamble = [message for message in self.preamble if not (system and message["role"] == "system")]
        messages = system + preamble + own[len(system) :]
        try:
            options = self._options(messages, columns)
            token_ids, rendered = self._encode(messages, options)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
        return Prompt(content, messages, columns, token_ids, rendered, row, origin, template_options=options)

    def _encode(self, messages: list[Message], options: Mapping[str, Any]) -> tuple[list[int], str]:
        if not self.rendered:
            token_ids, text = self.tokenizer.encode_chat(messages, options)
        elif len(messages) == 1 and hasattr(self.tokenizer, "encode"):
            token_ids, text = self.tokenizer.encode(messages[0]["content"]), messages[0]["content"]
        else:
            raise InputError(
                "dataset.rendered takes text alone, with `pretrained` and no system_prompt or examples."
            )
        if not token_ids:
            raise InputError("the prompt has no tokens.")
        if (last := max(token_ids)) >= (rows := self.tokenizer.embedding_rows):
            raise InputError(
                f"the prompt has the token {last} ({self.tokenizer.decode([last])!r}), but the model's "
                f"embedding has only {rows} rows. Remove that text, or resize the embedding."
            )
        return token_ids, text

    def _options(self, messages: list[Message], columns: Mapping[str, Any]) -> Mapping[str, Any]:
        is_plain = self.rendered or not self.rules.reads_template_options
        options = {**self.chat_template_kwargs, **({} if is_plain else template_options(columns))}
        if self.environment is not None:
            if self.rendered or options.get("continue_final_message"):
                raise InputError("environment cannot go with dataset.rendered or continue_final_message.")
            return options | ({"tools": tools} if (tools := self.environment.schemas(columns)) else {})
        if options.get("continue_final_message") and not is_plain:
            # A row without a prefilled answer starts a new one. A user turn is never continued.
            is_started = messages[-1]["role"] == "assistant"
            options |= {"continue_final_message": is_started, "add_generation_prompt": not is_started}
        return options


def _encoded(content: str | list[Message], origin: str) -> bytes:
    text = (
        content if isinstance(content, str) else "\0".join(m["role"] + "\0" + m["content"] for m in content)
    )
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{origin}: the prompt holds {text[error.start]!r}, a lone surrogate.") from None


@check_arguments
def prompt_dataset(
    tokenizer: Any,
    source: Annotated[str, Field(description="a path or a hub id")],
    *,
    prompt_column: str = "prompt",
    template: Annotated[str, Field(description='text, in quotes if it starts with "{"')] | None = None,
    system_prompt: str | None = None,
    examples: Annotated[list[Any], Field(description="a list of messages")] | None = None,
    chat_template_kwargs: Options | None = None,
    column_map: Annotated[Options, Field(description="a block such as {solution: answer}")] | None = None,
    max_prompt_tokens: int | None = None,
    split: str = "train",
    name: str | None = None,
    revision: Any = None,
    data_dir: str | None = None,
    data_files: Any = None,
    required_columns: SkipValidation[Mapping[str, str] | None] = None,
    rendered: bool | None = None,
    reading_rules: Literal[1, 2] | None = None,
) -> PromptDataset:
    """Reads prompts from a file, a folder or a hub data set. docs/configuration.md lists the keys.

    `required_columns` comes from the judge: it maps each column that a row must have to whoever needs it.
    """
    tokenizer = RunTokenizer.of(tokenizer)
    rules = {1: FORMAT_1_RULES, 2: CURRENT_RULES, None: tokenizer.rules}[reading_rules]

    prompts = template, system_prompt, examples, chat_template_kwargs
    column_map = {"prompt": prompt_column, **(column_map or {})}
    reader, preamble = prompt_reading(tokenizer, rules, required_columns, *prompts, column_map, rendered)
    hub_options = {"name": name, "revision": revision, "data_dir": data_dir, "data_files": data_files}
    rows = read_rows(source, reader.wanted, split, hub_options, rules)
    dataset = PromptDataset(rows, reader, tokenizer, preamble, max_prompt_tokens, bool(rendered))
    if not len(dataset):
        raise InputError(f"{source} holds no prompt ({dataset.num_empty} empty rows).")
    return dataset


def prompt_reading(
    tokenizer: RunTokenizer,
    rules: ReadingRules,
    required_columns: Mapping[str, str] | None,
    template: str | None,
    system_prompt: str | None,
    examples: list[Any] | None,
    chat_template_kwargs: Options | None,
    column_map: Options | None,
    rendered: bool | None,
) -> tuple[RowReader, list[Message]]:
    """Returns what turns rows into prompts, and the messages that go before each."""
    template, pattern = "{prompt}" if template is None else template, rules.placeholder
    if not placeholders(template, pattern):
        raise InputError(f"template names no column, so all prompts would be equal: {template!r}.")
    if rules.refuses_unclear_prompts and (unclear := latex_arguments(template)):
        raise InputError(
            f"template: {{{min(unclear)}}} names a column, even in LaTeX: {unclear[min(unclear)]}."
        )
    needs = {
        n: "the run" if n == "prompt" else "dataset.template" for n in template_columns(template, pattern)
    }
    mapper = ColumnMapper({**(required_columns or {}), **needs}, column_map or {})
    preamble = [{"role": "system", "content": system_prompt}] if system_prompt else []
    preamble += read_messages(examples or [], rules)
    cue = _answer_cue(tokenizer.tokenizer) if rendered is None and rules.refuses_unclear_prompts else None
    required = RequiredColumns(required_columns or {})
    return RowReader(mapper, template, chat_template_kwargs or {}, rules, cue, required), preamble


def _answer_cue(tokenizer: "ChatTokenizer") -> str | None:
    """Returns what the chat template puts between a question and its answer, up to any `<think>`."""
    try:
        _, text = tokenizer.encode_chat([{"role": "user", "content": "Question"}], {})
    except InputError:  # the template may need this run's options
        return None
    return text.rpartition("Question")[2].partition("<think>")[0].strip()


def build_dataset(
    block: Block, tokenizer: RunTokenizer, required_columns: Mapping[str, str], key: str = "dataset"
) -> PromptDataset:
    """Reads the prompts that a config's block names. Each row needs the environment's columns too."""
    if "parts" not in block:  # a mixture adds those of each part's own environment
        required_columns = tokenizer.with_environment_needs(required_columns)
    return read_dataset(block, tokenizer, required_columns, key)


def read_dataset(
    block: Block, tokenizer: RunTokenizer, required_columns: Mapping[str, str], key: str
) -> PromptDataset:
    try:
        built = build(block, key, tokenizer, required_columns=required_columns)
    except OSError as error:
        raise InputError(f"{key}: {block['_component_']} could not read its source: {error}") from None
    if isinstance(built, PromptDataset) or hasattr(built, "prompt_hashes"):
        return built
    if not hasattr(built, "_message_transform"):
        raise InputError(
            f"{key}: {block['_component_']} gives no prompts. Use torchtune_judges.data.prompt_dataset, or "
            "one of torchtune's preference, chat or instruction data sets with packed: false."
        )
    mapper = ColumnMapper({**required_columns, "prompt": "the run"}, {})
    reader = RowReader(
        mapper, "{prompt}", {}, CURRENT_RULES, cue=None, needs=RequiredColumns(required_columns)
    )
    dataset = PromptDataset(_torchtune_rows(built, block["_component_"]), reader, tokenizer, [])
    if not len(dataset):
        raise InputError(f"{key}: {block['_component_']} holds no prompt.")
    return dataset


def _torchtune_rows(dataset: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yields a torchtune data set's rows through private attributes, which its last release has frozen."""
    for number, row in enumerate(dataset._data, start=1):
        origin = f"{name}, row {number}"
        try:
            sides = dataset._message_transform(row)
        except (KeyError, ValueError, TypeError) as error:
            raise InputError(f"{origin}: {type(error).__name__}: {error}") from None
        messages = sides["chosen"] if "chosen" in sides else sides["messages"]
        if any(message.contains_media for message in messages):
            raise InputError(f"{origin}: a prompt is text, and this one has an image.")
        yield origin, {**row, "prompt": [{"role": m.role, "content": m.text_content} for m in messages]}
