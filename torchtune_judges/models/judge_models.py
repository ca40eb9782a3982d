"""Loads a judge's language model, classifier or encoder, through transformers and PEFT. None is trained."""

import copy
import inspect
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoModel, AutoModelForImageTextToText, AutoModelForSequenceClassification

from torchtune_judges.errors import InputError
from torchtune_judges.models.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFiles, naming
from torchtune_judges.models.hf.skeleton import generator_class
from torchtune_judges.models.peft import PREFIX, TEXT_HALF
from torchtune_judges.models.tokenizer import HuggingFaceTokenizer, has_tokenizer
from torchtune_judges.storage.ownership import DTYPE_RECORD, read_record

# transformers patches its classes while it loads. Two loads at once can leave tied weights unset.
LOADING = threading.Lock()
CLASSIFIER_OUTPUT = re.compile(r"(^|\.)(score|classifier|class\w+\.out_proj)\.weight$")
UNBOUNDED = 10**9
# These read the last position or mix in every one, so padding would change their scores.
READS_PADDING = ("xlnet", "canine", "fnet", "funnel")


class JudgeModel:
    """A model with its config and tokenizer. The weights load at first use, after a run's checks."""

    def __init__(
        self,
        name: Any,
        revision: str | None,
        trust_remote_code: bool,
        device: Any,
        task: Literal["generate", "classify", "embed"],
        dtype: torch.dtype | None = None,
    ) -> None:
        self.name = str(name)
        self.device = device
        self.dtype = dtype
        with self.naming_the_model():
            self.files = ModelFiles.find(self.name, revision, trust_remote_code)
            self.adapter = self.files if self.files.is_adapter else None
            adapted: Mapping[str, torch.Tensor] = {}
            if self.adapter is not None:
                self.files, adapted = _base_of(self.adapter), _tensors_of(self.adapter)
            self._adapted_names = set(adapted)
            if task == "embed":
                self.config, self.auto_class = self.files.read_config(), AutoModel
                if self.config.is_encoder_decoder:
                    raise InputError("It has a decoder too. Name a sentence encoder.")
            elif task == "classify":
                self.config = _classifier_config(self.files, adapted)
                self.auto_class = AutoModelForSequenceClassification
                note = read_record(self.adapter.folder / DTYPE_RECORD) if self.adapter else {}
                if "pad_token_id" in note:  # the `reward_model` recipe may have set another than its base's
                    self.config.get_text_config().pad_token_id = note["pad_token_id"]
            else:
                self.config = self.files.read_config()
                # Some multimodal models also load as their text half alone, whose tensors have other names.
                adapts_the_whole = any(TEXT_HALF in name for name in adapted)
                self.auto_class = (
                    AutoModelForImageTextToText if adapts_the_whole else generator_class(self.config)
                )
            own = self.adapter if self.adapter and has_tokenizer(self.adapter.folder) else self.files
            self.tokenizer = HuggingFaceTokenizer(own.folder, trust_remote_code)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "module"}

    @property
    def place(self) -> tuple[torch.device, torch.dtype]:
        """The device, by default this rank's GPU if it has one, and the dtype, by default bf16 on a GPU."""
        place = torch.device(self.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        return place, self.dtype or (torch.bfloat16 if place.type == "cuda" else torch.float32)

    @property
    def context(self) -> int:
        length = getattr(self.config.get_text_config(), "max_position_embeddings", None) or 0
        return length if length > 0 else UNBOUNDED

    @property
    def positions(self) -> int:
        return usable_positions(self.skeleton(), self.context)

    def accepted(self, **options: Any) -> dict[str, Any]:
        """Returns those of the options that the model's `forward` names."""
        model = self.module.get_base_model() if self.adapter else self.module
        return {key: options[key] for key in inspect.signature(model.forward).parameters if key in options}

    def skeleton(self) -> Any:
        """Builds the model without weights."""
        with LOADING, torch.device("meta"), self.naming_the_model():
            config = copy.deepcopy(self.config)
            return self.auto_class.from_config(config, trust_remote_code=self.files.trust_remote_code)

    def memory_bytes(self, planned: torch.device, tokens: int) -> int:
        """Estimates its memory on the `planned` device, with one layer's activations for `tokens`."""
        place, dtype = self.place
        if place.type != planned.type or place.index not in (None, planned.index):
            return 0
        model = self.skeleton()
        linears = [module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear)]
        dim = model.get_input_embeddings().embedding_dim
        widest = max((linear.out_features for linear in linears), default=4 * dim)
        return (model.num_parameters() + tokens * (4 * widest + 12 * dim)) * dtype.itemsize

    @cached_property
    def module(self) -> Any:
        files, (place, dtype) = self.files, self.place
        with LOADING, self.naming_the_model():
            model, report = self.auto_class.from_pretrained(
                files.hub_id or files.folder,
                revision=files.revision or "main",
                trust_remote_code=files.trust_remote_code,
                config=copy.deepcopy(self.config),
                dtype=dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
            # transformers has filled these at random, and the judge would be noise.
            mismatched = {key for key, *_ in report["mismatched_keys"]}
            unset = {*report["missing_keys"], *mismatched}
            if self.auto_class is AutoModel:  # only its hidden states are read
                unset = {name for name in unset if not name.startswith("pooler.")}
            if self.adapter is not None:
                model, needed = _with_adapter(model, self.adapter)
                wanted = needed | {PREFIX + name for name in unset}
                unset = {name.removeprefix(PREFIX) for name in wanted - self._adapted_names}
            if unset & mismatched:
                raise InputError(f"{min(unset & mismatched)} does not fit its config.json. Check num_labels.")
            if unset:
                raise InputError(
                    f"It is no trained {type(model).__name__}: it lacks {', '.join(sorted(unset)[:3])}."
                )
            return model.to(place).eval()

    @contextmanager
    def naming_the_model(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            raise InputError(f'The model "{self.name}" cannot be loaded: {error}') from None


def usable_positions(model: Any, context: int) -> int:
    """Returns the most tokens of an input. RoBERTa-like models count positions from their padding index."""
    embeddings = getattr(model.base_model, "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return context - (0 if padding is None else padding + 1)


def _base_of(adapter: ModelFiles) -> ModelFiles:
    config = read_record(adapter.folder / ADAPTER_CONFIG)
    if not (name := config.get("base_model_name_or_path")):
        raise InputError(f"Its {ADAPTER_CONFIG} must name its base model.")
    if not transformers.utils.is_peft_available():
        raise InputError("It is an adapter, which a judge loads with PEFT. Run: pip install peft")
    with naming("its base model", name):
        return adapter.find_base(name, config.get("revision"))


def _tensors_of(adapter: ModelFiles) -> Mapping[str, torch.Tensor]:
    import peft

    if not (adapter.folder / ADAPTER_WEIGHTS).exists():
        adapter.download("adapter_model.bin")
    return peft.load_peft_weights(str(adapter.folder), device="cpu")


def _with_adapter(base: Any, adapter: ModelFiles) -> tuple[Any, set[str]]:
    """Returns the adapted model, and the names of the tensors that the adapter must supply."""
    import peft

    try:
        model = peft.PeftModel.from_pretrained(base, str(adapter.folder))
    except RuntimeError as error:  # a tensor of another shape
        raise InputError(str(error)) from None
    if model.active_peft_config.is_prompt_learning:
        raise InputError("An adapter that adds virtual tokens is not supported.")
    return model, set(peft.get_peft_model_state_dict(model, save_embedding_layers=False))


def _classifier_config(files: ModelFiles, adapted: Mapping[str, torch.Tensor]) -> Any:
    stored = files.stored_config()
    own = {auto: str(path).rpartition(".")[2] for auto, path in stored.get("auto_map", {}).items()}
    code = own.get("AutoModelForSequenceClassification")
    saved_as = next(iter(stored.get("architectures") or ()), "")
    if code is None and saved_as in own.values() and not hasattr(transformers, saved_as) and not adapted:
        raise InputError(f"Its class {saved_as} is its own, and is not registered as a sequence classifier.")
    # A family that has since joined transformers, such as Phi-3, still names the code that it came with.
    has_joined = {"AutoConfig", "AutoModelForCausalLM"} <= own.keys() and hasattr(transformers, code or "")
    config = files.read_config(needs_own_code=code is not None and not has_joined)

    # A config that does not say has two labels, and an adapter's base may have no head at all.
    if head := next(filter(CLASSIFIER_OUTPUT.search, adapted), None):
        config.num_labels = len(adapted[head])
    elif not {"id2label", "num_labels"} & stored.keys() and (
        head := next(filter(CLASSIFIER_OUTPUT.search, files.tensor_names()), None)
    ):
        config.num_labels = len(files.weights()[head]())
    return config
