"""A new method in a dozen lines: the largest entry of every block. Run with `python examples/new_method.py`.

In an installed package, these lines of pyproject.toml make the name known to every script and to `grace-dl bench`:

    [project.entry-points."grace_dl.methods"]
    block_max = "new_method:BlockMaxCompressor"
"""

from __future__ import annotations

from typing import Sequence

import torch

from grace_dl import register_method
from grace_dl.check import check_method
from grace_dl.dist import Compressor


@register_method("block_max")
class BlockMaxCompressor(Compressor):
    """A position within a block fits one byte, so an entry costs five bytes where top-k's costs eight."""

    def __init__(self, block: int = 64) -> None:
        super().__init__()
        if not 1 <= block <= 256:
            raise ValueError("block must be from 1 to 256")
        self.block = block

    def compress(self, tensor: torch.Tensor, name: str) -> tuple[list[torch.Tensor], torch.Size]:
        blocks = torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % self.block)).view(-1, self.block)
        positions = blocks.abs().argmax(dim=1, keepdim=True)
        # The tensors are sent. The context stays here, and serves to decompress every rank's tensors.
        return [blocks.gather(1, positions), positions.to(torch.uint8)], tensor.shape

    def decompress(self, tensors: Sequence[torch.Tensor], shape: torch.Size) -> torch.Tensor:
        values, positions = tensors
        blocks = values.new_zeros(len(values), self.block).scatter_(1, positions.long(), values)
        return blocks.flatten()[: shape.numel()].view(shape)


if __name__ == "__main__":
    print(check_method("block_max:64"))
