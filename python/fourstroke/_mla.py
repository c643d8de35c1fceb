"""Multi-head latent attention."""

from typing import Any, Literal, TypeAlias, Unpack

from fourstroke import _core
from fourstroke._options import ArrayLike, StorageOptions

MlaForm: TypeAlias = Literal["auto", "absorbed", "expanded"]


def mla_attention(
    q_nope: ArrayLike,
    q_rope: ArrayLike,
    latent_cache: ArrayLike,
    w_uk: ArrayLike,
    w_uv: ArrayLike,
    *,
    scale: float,
    form: MlaForm = "auto",
    out: ArrayLike | None = None,
    return_lse: bool = False,
    **options: Unpack[StorageOptions],
) -> Any:
    """Attention as in DeepSeek-V2 and V3: head h has keys [w_uk[h] @ c, k_rope] and values w_uv[h] @ c.

    Takes the options of attention(), and returns what it does, with width Dv.

    Args:
        q_nope, q_rope: The queries' two parts, of widths Dn and Dr. q_rope is already rotated.
        latent_cache: Each token's [c, k_rope], of width Dc + Dr: like k with one head, an axis that may be left out.
        w_uk, w_uv: [H, Dn, Dc] and [H, Dv, Dc].
        form: "absorbed" folds the up-projections into the queries and the output, "expanded" applies them to the
            keys, and "auto" takes the cheaper for each sequence.
    """
    tensors = (q_nope, q_rope, w_uk, w_uv)
    return _core.mla_attention(tensors, latent_cache, out, return_lse, form, {"scale": scale, **options})
