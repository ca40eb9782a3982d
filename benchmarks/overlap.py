"""How much of a slow judge's time is hidden behind sampling, when the two take equally long."""

import argparse
import time

import torch

from benchmarks.judges import Slow
from torchtune_judges.config import SamplingConfig
from torchtune_judges.data import PromptBatch, prompt_dataset
from torchtune_judges.judges import as_judge, judge_stream
from torchtune_judges.models import Decoder, open_pretrained
from torchtune_judges.models.weights import load_weights
from torchtune_judges.sampling.local.sampler import LocalSampler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pretrained", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--max-batch-size", type=int, nargs="+", default=[64, 16])
    args = parser.parse_args()

    source, device = (
        open_pretrained(args.pretrained),
        torch.device("cuda" if torch.cuda.is_available() else "cpu"),
    )
    policy = Decoder(source.arch, device).to_empty(device=device)
    load_weights(policy, source.weights())
    keys = {"template": "{prompt} Answer in one sentence.", "system_prompt": "Be helpful."}
    dataset = prompt_dataset(source.tokenizer, "bundled:questions", **keys)
    batch = PromptBatch.collate([dataset[row] for row in range(args.prompts)], source.tokenizer.pad_id)
    for rows in args.max_batch_size:
        cfg = SamplingConfig(max_new_tokens=48, max_batch_size=rows)
        sampler = LocalSampler(source.arch, source.tokenizer, cfg, device, torch.float32)
        sampler.load_weights(policy)
        start = time.perf_counter()
        sampler.sample(batch, [0])
        sampling = time.perf_counter() - start
        judge_stream(as_judge(Slow(sampling / args.prompts)), sampler.stream(batch, [0]))
        both = time.perf_counter() - start - sampling
        hidden = 2 - both / sampling
        print(
            f"{rows} slots: sampling {sampling:.1f} s, with the judge {both:.1f} s, {hidden:.0%} of it hidden"
        )


if __name__ == "__main__":
    main()
