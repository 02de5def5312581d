"""Matryoshka (Bussmann et al. 2025): BatchTopK, whose first latents must also work without the rest."""

from sae_jax.sae.types.batch_topk import BatchTopK


class Matryoshka(BatchTopK):
    def get_prefix_sizes(self, latent_count: int) -> tuple[int, ...]:
        return (latent_count // 16, latent_count // 4)
