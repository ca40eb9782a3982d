# SmolLM2-135M learns from SmolLM2-360M, on its own answers. Runs on two CPU cores.
#
#   tune run examples/distillation.py --config examples/distillation.yaml

output_dir: runs/distillation
pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: HuggingFaceTB/SmolLM2-360M-Instruct

dataset:
  _component_: torchtune_judges.data.prompt_dataset
  source: bundled:questions

sampling:
  num_samples: 1
  max_new_tokens: 48

optimizer:
  _component_: torch.optim.AdamW
  lr: 2e-5

batch_size: 16
epochs: 2

# With no judge there is no win rate. Watch kl_to_teacher, or set eval.judge.
eval:
  num_prompts: 0
