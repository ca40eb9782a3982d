"""The peers' training steps. Each reads our recipe's config, and writes the same timing keys as it does.

python -m benchmarks.peers trl|torchtune CONFIG
"""

import copy
import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback


def now(cfg: Any) -> float:
    if cfg.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def record(cfg: Any, step_seconds: float, sample_seconds: float, completion_tokens: float) -> None:
    on_gpu = cfg.device == "cuda"
    peak = (
        torch.cuda.max_memory_allocated()
        if on_gpu
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
    line = {
        "step_seconds": step_seconds,
        "seconds/sample": sample_seconds,
        "seconds/train": step_seconds - sample_seconds,
        "completion_tokens": completion_tokens,
        "num_pairs": cfg.batch_size,
        "peak_memory_gib": peak / 2**30,
    }
    Path(cfg.output_dir).mkdir(exist_ok=True)
    with Path(cfg.output_dir, "metrics.jsonl").open("a") as file:
        print(json.dumps(line), file=file)


def read_prompts(cfg: Any) -> list[dict[str, str]]:
    return [json.loads(line) for line in Path(cfg.dataset.source).read_text().splitlines()]


def run_trl(cfg: Any) -> None:
    """TRL's OnlineDPOTrainer with no gradient checkpointing and no clipping.

    Its weights are in the compute type, which is fastest. With `bf16=true` it autocasts fp32 weights instead.
    """
    from datasets import Dataset
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    marks: dict[str, float] = {}

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            marks["start"] = now(cfg)

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            record(cfg, now(cfg) - marks["start"], marks["sampled"] - marks["start"], marks["tokens"])

    class Trainer(OnlineDPOTrainer):
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            result = super()._generate(*args, **kwargs)
            marks["sampled"], marks["tokens"] = now(cfg), result[3].sum(dim=1).float().mean().item()
            return result

    def first_wins(completions: list[str], **kwargs: Any) -> list[float]:
        return [-float(index) for index in range(len(completions))]

    settings = {
        "output_dir": cfg.output_dir,
        "per_device_train_batch_size": cfg.batch_size,
        "max_steps": cfg.max_steps,
        "max_new_tokens": cfg.sampling.max_new_tokens,
        "max_length": 8192,
        "temperature": 1.0,
        "top_k": 0,
        "learning_rate": cfg.optimizer.lr,
        "beta": cfg.loss.beta,
        "optim": "adamw_torch_fused",
        "max_grad_norm": 0,
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": cfg.device == "cpu",
        "save_strategy": "no",
        "report_to": [],
    }
    adapters = None
    if cfg.lora:
        from peft import LoraConfig

        adapters = LoraConfig(
            r=cfg.lora.rank, lora_alpha=cfg.lora.alpha, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    dtype = torch.float32 if cfg.dtype == "fp32" or cfg.trl.get("bf16") else torch.bfloat16
    Trainer(
        model=AutoModelForCausalLM.from_pretrained(cfg.pretrained, dtype=dtype),
        reward_funcs=first_wins,
        args=OnlineDPOConfig(**settings | dict(cfg.trl)),
        train_dataset=Dataset.from_list(read_prompts(cfg)),
        processing_class=AutoTokenizer.from_pretrained(cfg.pretrained, padding_side="left"),
        peft_config=adapters,
        callbacks=[Clock()],
    ).train()


def run_torchtune(cfg: Any) -> None:
    """torchtune's cached `generate`, then its DPO loss. As there, weights are in the compute type."""
    from torchtune import generation, modules, rlhf, training
    from torchtune.models import llama3_2, qwen2
    from torchtune.rlhf.loss import DPOLoss

    hf, dtype = (
        AutoConfig.from_pretrained(cfg.pretrained),
        training.get_dtype(cfg.dtype, torch.device(cfg.device)),
    )
    builder = qwen2.qwen2 if hf.model_type == "qwen2" else llama3_2.llama3_2
    with training.set_default_dtype(dtype), torch.device(cfg.device):
        policy = builder(
            vocab_size=hf.vocab_size,
            num_layers=hf.num_hidden_layers,
            num_heads=hf.num_attention_heads,
            num_kv_heads=hf.num_key_value_heads,
            embed_dim=hf.hidden_size,
            intermediate_dim=hf.intermediate_size,
            max_seq_len=8192,
            tie_word_embeddings=True,
        )
    torch.nn.init.normal_(policy.tok_embeddings.weight, std=0.02)
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), cfg.optimizer.lr, fused=True)
    loss, tokenizer = DPOLoss(cfg.loss.beta), AutoTokenizer.from_pretrained(cfg.pretrained)
    texts, new_tokens = [row["prompt"] for row in read_prompts(cfg)], cfg.sampling.max_new_tokens

    for step in range(cfg.max_steps):
        start = now(cfg)
        prompts = texts[step * cfg.batch_size : (step + 1) * cfg.batch_size] * 2
        ids = torch.tensor(tokenizer(prompts)["input_ids"], device=cfg.device)
        cache = {"batch_size": len(ids), "decoder_max_seq_len": ids.shape[1] + new_tokens}
        with modules.local_kv_cache(policy, device=torch.device(cfg.device), dtype=dtype, **cache):
            tokens = generation.generate(policy, ids, max_generated_tokens=new_tokens)[0].clone()
        sampled = now(cfg)
        labels = tokens.clone()
        labels[:, : ids.shape[1]] = -100
        with torch.no_grad():
            frozen = rlhf.get_batch_log_probs(reference(tokens), labels)
        trained = rlhf.get_batch_log_probs(policy(tokens), labels)
        loss(*trained.chunk(2), *frozen.chunk(2))[0].mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        record(cfg, now(cfg) - start, sampled - start, new_tokens)


if __name__ == "__main__":
    {"trl": run_trl, "torchtune": run_torchtune}[sys.argv[1]](OmegaConf.load(sys.argv[2]))
