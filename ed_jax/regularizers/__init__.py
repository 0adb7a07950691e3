"""ED's rivals, as pure functions that need no trainer."""

from ed_jax.regularizers.jacobian import jacobian_penalty
from ed_jax.regularizers.mixing import cutmix, mixup
from ed_jax.regularizers.sam import sam_gradient, sam_perturbation

__all__ = ["cutmix", "jacobian_penalty", "mixup", "sam_gradient", "sam_perturbation"]
