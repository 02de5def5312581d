"""For Hopper and later GPUs, in Pallas Mosaic GPU: no atomic addition, and no gradient matrix."""

from sae_jax.sae.kernels.fused_gpu import latent_kernels, token_kernels
from sae_jax.sae.kernels.gathers import Gathers


class FusedGpu(Gathers):
    """Its dtype is always bfloat16."""

    decode_sparse = staticmethod(token_kernels.decode_sparse)
    compute_sampled_dot = staticmethod(token_kernels.compute_sampled_dot)
    sum_gradient = staticmethod(latent_kernels.sum_gradient)
    apply_gradient = staticmethod(latent_kernels.apply_gradient)
