"""The keys of a run's fingerprint, as `identity.json` and `checkpoint.json` store them.

These texts are part of the stored format. Never change one, and never give one another meaning.
"""

from enum import StrEnum


class Key(StrEnum):
    WEIGHTS = "the pretrained model's weights"  # every format has it
    NUM_ROWS = "the dataset's number of rows"
    PROMPTS = "the dataset's prompts or columns"
    READING_RULES = "dataset.reading_rules"  # only format 1 lacks it
    PREAMBLE = "dataset.system_prompt or dataset.examples"
    MAX_PROMPT_TOKENS = "dataset.max_prompt_tokens"
    TEMPLATE_OPTIONS = "dataset.chat_template_kwargs"
    TOKENIZER = "the tokenizer"
    CHAT_TEMPLATE = "the chat template"
    VOCABULARY = "the tokenizer's vocabulary"
    LEFT_OUT_ROWS = "the rows left out of training"
    DEFAULT_EVAL_SIZE = "the default size of an evaluation"
    MIXTURE_SHARES = "dataset.parts, by their shares"
    NUM_HELD_OUT = "eval.num_prompts"
    LORA = "lora"
    DTYPE = "dtype"
    SEED = "seed"
    SPLIT_SEED = "eval.split_seed"  # a run that lacks it held its prompts out by `seed`
    SHUFFLE = "shuffle"
    OPTIMIZER = "optimizer"
    TRAINS_ON = "what the run trains on"  # only a run on stored rows has these two
    MAX_TOKENS = "dataset.max_tokens"


REWARD_MODEL = "pairs, for a reward model"  # a value of `TRAINS_ON`, like "pairs" and "demonstrations"
# Each starts a family of keys: one for each value of the model's shape, and one for each column.
MODEL_PREFIX, COLUMN_PREFIX = "the model's ", "the dataset's column "
# A resumed run inherits these, and does not compare them.
INHERITED_KEYS = (Key.LEFT_OUT_ROWS, Key.DEFAULT_EVAL_SIZE)
