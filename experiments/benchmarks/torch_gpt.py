"""The PyTorch side of the training benchmarks: a GPT in nanoGPT's shape, with fused attention and AdamW."""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from flaxformer_lite.model.config import ModelConfig


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, bias, self.heads = config.width, config.bias, config.heads
        self.project = nn.Sequential(nn.LayerNorm(width, bias=bias), nn.Linear(width, 3 * width, bias=bias))
        self.join = nn.Linear(width, width, bias=bias)
        self.network = nn.Sequential(
            nn.LayerNorm(width, bias=bias),
            nn.Linear(width, 4 * width, bias=bias),
            nn.GELU("tanh" if config.activation == "gelu_tanh" else "none"),
            nn.Linear(4 * width, width, bias=bias),
        )

    def forward(self, x: Float[Tensor, "batch time width"]) -> Float[Tensor, "batch time width"]:
        queries, keys, values = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.join(heads.transpose(1, 2).flatten(2))
        return x + self.network(x)


class Gpt(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.empty(config.vocab_size, config.width))
        self.positions = nn.Parameter(torch.empty(config.context, config.width))
        blocks = (Block(config) for _ in range(config.layers))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(config.width, bias=config.bias))
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, window: Int[Tensor, "batch time_and_one"]) -> Float[Tensor, ""]:
        hidden = self.blocks(functional.embedding(window[:, :-1], self.embedding) + self.positions)
        return functional.cross_entropy(hidden.flatten(0, 1) @ self.embedding.T, window[:, 1:].flatten())


def stepper(config: ModelConfig, batch: int, *, compiled: bool, dtype: str) -> Callable[[int], float]:
    """A function that takes so many training steps, and returns the last loss."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Gpt(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.99), weight_decay=0.1, fused=True)
    loss_of = torch.compile(model) if compiled else model
    window = torch.randint(config.vocab_size, (batch, config.context + 1), device=device)

    def run(steps: int) -> float:
        for _ in range(steps):
            with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
                loss = loss_of(window)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return run
