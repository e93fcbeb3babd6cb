"""transformers as the oracle for routed experts."""

import numpy as np
import torch


@torch.no_grad()
def assert_routes_match(oracle, result, tie=1e-4):
    """Checks that each chosen expert has the logit that transformers has at that rank, so only near-ties may differ.

    Returns the share of choices that are the very same.
    """
    logits = []
    ids = torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])
    routers = [module for name, module in oracle.named_modules() if name.endswith((".gate", ".router"))]
    hooks = [
        router.register_forward_pre_hook(
            lambda module, inputs: logits.append(inputs[0].flatten(0, -2) @ module.weight.T)
        )
        for router in routers
    ]
    oracle(ids, logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    logits = torch.stack(logits, 1)
    ours = result.routed_experts
    best = logits.topk(oracle.config.num_experts_per_tok)
    assert ours.dtype == np.uint16
    assert ours.shape == best.indices.shape
    chosen = torch.from_numpy(ours.astype(np.int64))
    torch.testing.assert_close(logits.gather(2, chosen), best.values, atol=tie, rtol=0)
    return (chosen == best.indices).float().mean().item()


@torch.no_grad()
def chosen_experts(oracle, result):
    """Returns what transformers' routers choose for a result's tokens, as [tokens, layers, experts in any order]."""
    chosen = []

    def keep(module, inputs, outputs):
        chosen.append(next(output for output in outputs if output.dtype == torch.long))

    for module in oracle.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(keep)
    oracle(torch.tensor([result.prompt_token_ids + result.token_ids[:-1]]))
    return torch.stack(chosen, 1).numpy()
