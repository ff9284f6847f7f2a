"""The MoE families of transformers that quadroute knows, and how their routers differ."""

from dataclasses import dataclass
from typing import Any

from quadroute.runtime.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Family:
    """Where a family keeps its router, and how that router turns logits into weights.

    Layer N holds its router at `model.layers.N.{block}.{router}` and its experts at `{block}.experts`.
    """

    count_key: str  # the config's name for the number of routed experts
    block: str = "mlp"
    router: str = "gate"
    bias: str | None = None  # added to the logits, or with `sigmoid` to the scores and for selection only
    sigmoid: bool = False  # float32 sigmoid scores in groups, in place of a softmax
    always_renormalised: bool = False  # otherwise the config's `norm_topk_prob` decides
    transposed: bool = False  # expert matrices are stored as (experts, inputs, outputs)

    def num_experts(self, config: Any) -> int:
        return getattr(config, self.count_key)

    def renormalised(self, config: Any) -> bool:
        """Whether the weights of a token's experts are divided by their sum."""
        return self.always_renormalised or bool(config.norm_topk_prob)

    def groups(self, config: Any) -> tuple[int, int]:
        """How many groups the router has, and how many of them a token may use."""
        return (config.n_group, config.topk_group) if self.sigmoid else (1, 1)

    def router_name(self, layer: int) -> str:
        return f"model.layers.{layer}.{self.block}.{self.router}"

    def moe_block(self, layer: Any) -> Any | None:
        """A decoder layer's MoE block, or None if the layer is dense."""
        block = getattr(layer, self.block)
        return block if hasattr(block, "experts") else None


_SOFTMAX = Family(count_key="num_experts")
_GROUPED = Family(count_key="n_routed_experts", bias="e_score_correction_bias", sigmoid=True)

FAMILIES = {
    "granitemoe": Family(
        count_key="num_local_experts", block="block_sparse_moe", router="router", always_renormalised=True
    ),
    "mixtral": Family(count_key="num_local_experts", always_renormalised=True),
    "qwen2_moe": _SOFTMAX,
    "qwen3_moe": _SOFTMAX,
    "olmoe": _SOFTMAX,
    "deepseek_v3": _GROUPED,
    "glm4_moe": _GROUPED,
    "gpt_oss": Family(
        count_key="num_local_experts", router="router", bias="bias", always_renormalised=True, transposed=True
    ),
}


def family_of(model_type: str) -> Family:
    """Look up a config's `model_type`."""
    if model_type not in FAMILIES:
        raise InputError(
            f"model type {model_type!r} is dense, or a mixture of experts that quadroute does not know; "
            f"it knows {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]
