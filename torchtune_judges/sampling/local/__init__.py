"""The built-in sampler, which holds an unsharded copy of the policy in this process."""
