"""The forward pass with per-image prompts, shared by training, prediction and probes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from timm.layers import Attention, LayerScale
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from hidekit.backbone import kernels
from hidekit.backbone.compiler import Compiler
from hidekit.backbone.loading import Normalisation
from hidekit.core.errors import HidekitError
from hidekit.core.hardware import send

Edit = Callable[[int, str, Tensor, Tensor], Tensor]
"""From a block's index, a site in it, and that site's input and output, the output to use.

The sites are `norm1`, `qkv`, `norm2`, and `mlp`, whose input is that of its norm.
"""


@dataclass
class Trace:
    """While one is set as `tracing`, it receives each block's activations in the latest pass."""

    attention: dict[int, Tensor] = field(
        default_factory=dict
    )  # [B, heads, tokens, prefix + tokens]
    class_token: dict[int, Tensor] = field(default_factory=dict)  # [B, width]


tracing: ContextVar[Trace | None] = ContextVar("tracing", default=None)


@dataclass
class Passes:
    """While one is set as `counting`, it counts forward passes of one image through all blocks."""

    count: float = 0


counting: ContextVar[Passes | None] = ContextVar("counting", default=None)


class Backbone(nn.Module):
    """timm's `VisionTransformer`, frozen. It takes over `vit` and casts its weights once.

    Matrix products run in `dtype`; norms and the residual stream stay in fp32. A prefix joins the
    output of the key and value projections, as in the released code, or with `prefix_input`
    their input, as in the paper. With `trainable`, the weights stay as they are, in fp32.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        vit: VisionTransformer,
        normalisation: Normalisation,
        dtype: torch.dtype = torch.float32,
        prefix_input: bool = False,
        trainable: bool = False,
    ) -> None:
        super().__init__()
        self.vit = vit.eval().requires_grad_(trainable)
        self.dtype, self.prefix_input = dtype, prefix_input
        self.compiler = Compiler()
        self.width: int = vit.embed_dim
        self.depth = len(vit.blocks)
        self.image_size: int = vit.patch_embed.img_size[0]
        for name, values in zip(("mean", "std"), normalisation, strict=True):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1))
        self._class_token_only = (
            type(vit) is VisionTransformer and vit.global_pool == "token" and vit.attn_pool is None
        )
        if trainable:
            return
        if dtype != torch.float16:  # Small scales would underflow in fp16.
            for block in filter(_is_standard, vit.blocks):
                _fold_scales(block)
        for module in vit.blocks.modules():
            if isinstance(module, nn.Linear):
                module.to(dtype)

    def pack(self) -> None:
        """On a CPU, switch frozen weights to its own layout. They cannot be moved afterwards."""
        if self.device.type == "cpu" and kernels.can_pack(self.dtype):
            for block in filter(_is_standard, self.vit.blocks):
                kernels.pack(block)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def forward(
        self,
        pixels: Tensor,
        prefix: Tensor | Sequence[Tensor] | None = None,
        *,
        inputs: Tensor | None = None,
        edit: Edit | None = None,
        tokens: Tensor | None = None,
    ) -> Tensor:
        """fp32 features [B, width] of `pixels` [B, 3, size, size], whose values are 0 to 255.

        `prefix` [B or 1, blocks, 2, length, width] holds key and value rows for the first blocks;
        where their lengths differ, it is a list with [B or 1, 2, length, width] for each block.
        `inputs` [B, n, width] are extra tokens, without position embeddings.
        `tokens`, from `draw_tokens`, names the only tokens that each image keeps.
        """
        x = self.stem(pixels, 0)
        return self.finish(x, 0, prefix, inputs=inputs, edit=edit, tokens=tokens)

    def stem(self, pixels: Tensor, blocks: int) -> Tensor:
        """The tokens after the first `blocks` blocks, with no prompt: [B, tokens, width]."""
        self._count(len(pixels), blocks)
        with self._precision():
            x = self.vit.patch_embed((pixels.to(self.device) - self.mean) / self.std)
            x = self.vit.norm_pre(self.vit._pos_embed(x.float()))
            for index in range(blocks):
                x = self._block(index, x, None, None, tracing.get())
        return x

    def finish(
        self,
        x: Tensor,
        start: int,
        prefix: Tensor | Sequence[Tensor] | None = None,
        *,
        inputs: Tensor | None = None,
        edit: Edit | None = None,
        tokens: Tensor | None = None,
    ) -> Tensor:
        """The rest of `forward`, from the tokens that `stem` gives after `start` blocks."""
        prefixes = prefix.unbind(1) if isinstance(prefix, Tensor) else prefix or ()
        self.check_blocks(len(prefixes))
        self._count(len(x), self.depth - start)
        if tokens is not None:
            x = x.take_along_dim(send(tokens, self.device)[..., None], dim=1)
        own = x.shape[1]
        if inputs is not None:  # Attention ignores order, so the end is as good as the front.
            x = torch.cat([x, inputs.expand(len(x), -1, -1)], dim=1)
        with self._precision():
            x = self.compiler.call(Backbone._blocks, self, x, start, prefixes, edit, tracing.get())
        return self.vit.forward_head(self.vit.norm(x[:, :own]), pre_logits=True)

    def check_blocks(self, prompted: int) -> None:
        if prompted > self.depth:
            raise HidekitError(
                f"prompt_blocks={prompted} exceeds the backbone's {self.depth} blocks."
            )

    def _count(self, images: int, blocks: int) -> None:
        if passes := counting.get():
            passes.count += images * blocks / self.depth

    def _precision(self) -> AbstractContextManager[Any]:
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype) if half else nullcontext()

    def draw_tokens(self, images: int, share: float, random: torch.Generator) -> Tensor | None:
        """For each image, the class token and a random `share` of the patches: [images, kept]."""
        if share == 1:
            return None
        special, patches = self.vit.num_prefix_tokens, self.vit.patch_embed.num_patches
        order = torch.rand(images, patches, generator=random).argsort(1)
        kept = special + order[:, : max(1, round(share * patches))]
        return torch.cat([torch.arange(special).expand(images, -1), kept], dim=1)

    def _blocks(
        self,
        x: Tensor,
        start: int,
        prefixes: Sequence[Tensor],
        edit: Edit | None,
        trace: Trace | None,
    ) -> Tensor:
        for index in range(start, self.depth):
            rows = prefixes[index] if index < len(prefixes) else None
            x = self._block(index, x, rows, edit, trace)
        return x

    def _block(
        self, index: int, x: Tensor, rows: Tensor | None, edit: Edit | None, trace: Trace | None
    ) -> Tensor:
        block: Any = self.vit.blocks[index]
        if not _is_standard(block):
            if rows is not None or edit is not None or trace is not None:
                raise HidekitError(
                    "This ViT's blocks do not use standard attention, so it takes no prompts, "
                    "adapters or attention probes; use another backbone or a frozen method."
                )
            return block(x)
        attn, edit = block.attn, edit or _unchanged
        normed = edit(index, "norm1", x, block.norm1(x))
        qkv = edit(index, "qkv", normed, attn.qkv(normed))
        q, k, v = qkv.unflatten(-1, (3, attn.num_heads, -1)).permute(2, 0, 3, 1, 4)
        if rows is not None:
            prefix_k, prefix_v = self._prefix_heads(attn, rows).to(k.dtype).unbind()
            k = torch.cat([prefix_k.expand(len(x), -1, -1, -1), k], dim=2)
            v = torch.cat([prefix_v.expand(len(x), -1, -1, -1), v], dim=2)
        q, k = attn.q_norm(q), attn.k_norm(k)  # [B, heads, tokens, head width]
        if trace is not None:
            trace.attention[index] = (q @ k.mT * attn.scale).float().softmax(-1)
        if index == self.depth - 1 and self._class_token_only:  # Nothing reads the other tokens.
            q, x = q[:, :, :1], x[:, :1]
        mixed = kernels.attend(q, k, v).transpose(1, 2).flatten(2)
        x = x + block.ls1(attn.proj(attn.norm(mixed)))
        normed = edit(index, "norm2", x, block.norm2(x))
        x = x + edit(index, "mlp", x, block.ls2(block.mlp(normed)))
        if trace is not None:
            trace.class_token[index] = x[:, 0].clone()
        return x

    def _prefix_heads(self, attn: Attention, rows: Tensor) -> Tensor:
        """[B, 2, length, width] to [2, B, heads, length, head width]."""
        if self.prefix_input:
            projected = attn.qkv(rows).unflatten(-1, (3, -1))  # [B, 2, length, qkv, width]
            rows = torch.stack([projected[:, 0, :, 1], projected[:, 1, :, 2]], dim=1)
        return rows.unflatten(-1, (attn.num_heads, -1)).permute(1, 0, 3, 2, 4)


def _unchanged(block: int, site: str, x: Tensor, y: Tensor) -> Tensor:
    return y


def _is_standard(block: nn.Module) -> bool:
    return (
        type(block) is Block
        and type(block.attn) is Attention
        and getattr(block.attn, "gate", None) is None
    )


def _fold_scales(block: Any) -> None:
    block.ls1, block.ls2 = _fold(block.ls1, block.attn.proj), _fold(block.ls2, block.mlp.fc2)


def _fold(scale: nn.Module, linear: nn.Linear) -> nn.Module:
    """Move a layer scale into the linear layer before it, and return what replaces it."""
    if isinstance(scale, LayerScale):
        linear.weight.mul_(scale.gamma[:, None])
        if linear.bias is not None:
            linear.bias.mul_(scale.gamma)
        return nn.Identity()
    return scale
