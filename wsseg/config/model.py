"""The keys of `model`."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from wsseg.config.fields import Auto, Fraction, Range, Settings
from wsseg.config.method import Target

CUSTOM = "custom"
PRETRAINED = "pretrained"
# Which defaults suit a backbone: a transformer's frozen features, a pretrained CNN, or random weights.
Family = Literal["dinov2", "resnet", "scratch"]


@dataclass(frozen=True)
class ModelSettings(Settings):
    section: ClassVar[str] = "model"

    name: str = "auto"
    """dinov2_small, dinov2_base, resnet18, resnet50, resnet101, resnet_tiny, timm/<any name> or custom."""
    backbone: Target | None = None
    """A module of your own, given by `_target_`."""
    weights: str | None = PRETRAINED
    """A Hugging Face name, a safetensors or PyTorch file, a folder with model.safetensors. null: random."""
    vit: dict[str, Any] | None = None
    """Another size of DINOv2, such as {hidden_size: 32, num_hidden_layers: 2, num_attention_heads: 2}."""
    layers: tuple[Annotated[int, Range(1, 64)], ...] | None | Literal["middle"] | Auto = "auto"
    """A ViT's blocks, from 1, whose features the mask head sees beside the last. middle: at 1/2 and 3/4."""
    stride: Literal[8, 16] | None | Auto = "auto"
    """Of a CNN's deepest features."""
    norm: Literal["abn", "abn_leaky", "batchnorm"] | Auto = "auto"
    """Exact in-place ABN; overwriting ABN with leaky ReLU, which changes a pretrained CNN; plain layers."""
    pooling: Literal["topk", "ngwp"] | Auto = "auto"
    """From class maps to tag scores: the mean of the highest few, or normalised global weighted pooling."""
    top_percent: Annotated[int, Range(1, 100)] | Auto = "auto"
    """The percentage of an image that topk averages."""
    head_channels: Annotated[int, Range(8, 1024)] | Auto = "auto"
    """The mask head's width, a multiple of 8."""
    subpixel: bool | Auto = "auto"
    """Whether each patch also draws 4 by 4 cells of the mask head's detail, for finer outlines."""
    smoothing_steps: Annotated[int, Range(0, 64)] | Auto = "auto"
    """Random-walk steps on the mask head's maps, at test time."""
    smoothing_area: Fraction | Auto = "auto"
    """Smoothing dissolves small things, so it sets in for maps that cover about this share of an image."""
    compile: bool = False
    """Run the backbone and the mask head through `torch.compile`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.head_channels, int) and self.head_channels % 8:
            raise ValueError(f"model.head_channels must be a multiple of 8, but is {self.head_channels}.")
