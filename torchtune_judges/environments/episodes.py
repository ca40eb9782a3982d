"""What the episodes of one model share: how its calls are read, and how answers are written."""

import copy
import threading

from torchtune_judges.environments.calls import CallReader
from torchtune_judges.environments.spec import EnvironmentSpec
from torchtune_judges.environments.turns import PROBE_CALL, PROBE_SCHEMA, TurnWriter
from torchtune_judges.errors import InputError
from torchtune_judges.models import ChatTokenizer
from torchtune_judges.models.tokenizer import QUESTION, HuggingFaceTokenizer


class Episodes:
    """Making it refuses a model that cannot play them."""

    def __init__(self, spec: EnvironmentSpec, tokenizer: ChatTokenizer, context: int) -> None:
        if not isinstance(tokenizer, HuggingFaceTokenizer) or tokenizer.inner.chat_template is None:
            raise InputError("environment: needs a model with a chat template, named by `pretrained`.")
        self.spec = spec
        self.context = context
        # A fast tokenizer serves one thread at a time, and the main thread goes on reading prompts.
        self.tokenizer, self.lock = copy.deepcopy(tokenizer), threading.Lock()
        self.writer = TurnWriter(self.tokenizer)
        try:
            if spec.user is not None:
                self.writer.user(QUESTION, {})
            example = self.writer.example_call() if spec.has_tools else None
        except InputError as error:
            raise InputError(f"environment: {error}.") from None
        self.reader = None
        if example is not None:
            before, written = example
            self.reader = CallReader.choose(self.tokenizer.inner, written, before, PROBE_CALL, PROBE_SCHEMA)
