"""What to do with a key that another recipe has, most often one of torchtune's."""

NO_MEANING = "it means nothing here, so remove it."

ADVICE = {
    "loss": f"{NO_MEANING} It is online DPO's, and this recipe computes a loss of its own.",
    "ref_checkpointer": f"{NO_MEANING} The reference is always the starting model.",
    "ref_policy_checkpointer": f"{NO_MEANING} The reference is always the starting model.",
    "log_peak_memory_stats": f"{NO_MEANING} The metric peak_memory_gib is always logged.",
    "enable_activation_offloading": f"{NO_MEANING} To save memory, set enable_activation_checkpointing.",
    "optimizer_in_bwd": f"{NO_MEANING} To save memory, use torchao.optim.AdamW8bit.",
    "fsdp_cpu_offload": f"{NO_MEANING} To save memory, use torchao.optim.AdamW8bit.",
    "save_adapter_weights_only": f"{NO_MEANING} For an adapter alone, set lora.merge=false.",
    "profiler": f"{NO_MEANING} The metrics seconds/<phase> say where a step's time goes.",
    **dict.fromkeys(
        ["ac_mode", "ac_option"], f"{NO_MEANING} enable_activation_checkpointing covers each layer."
    ),
    **dict.fromkeys(
        [
            "custom_sharded_layers",
            "fsdp",
            "memory_efficient_fsdp_wrap",
            "tensor_parallel_dim",
            "tensor_parallel_plan",
        ],
        f"{NO_MEANING} Each layer is sharded with FSDP2.",
    ),
    **dict.fromkeys(["collate_fn", "dataloader", "log_level", "low_cpu_ram", "quantizer"], NO_MEANING),
    "max_generated_tokens": "rename it to sampling.max_new_tokens.",
    "stop_token_ids": "rename it to sampling.stop_tokens.",
    **dict.fromkeys(["lr", "learning_rate"], "rename it to optimizer.lr."),
    "beta": "rename it to loss.beta.",
    "num_steps": "rename it to max_steps.",
    "penalise_no_eos": "rename it to prefer_finished.",
}
ADVICE_ON_NULL = {"seed": "Every draw derives from it, so give a number, such as 0."}
