"""ResNets with torchvision's blocks and weight names, at stride 8 or 16."""

from collections.abc import Sequence

from torch import Tensor, nn

from wsseg.models.features import MASK_STRIDE, Backbone, Features


class ResNet(Backbone):
    replay_safe = True
    has_resnet_stem = True  # lets convert_batchnorm fuse bn1, relu and maxpool

    def __init__(self, depths: Sequence[int], bottleneck: bool, width: int, stride: int) -> None:
        from torchvision.models.resnet import BasicBlock, Bottleneck  # slow to import

        super().__init__()
        block = Bottleneck if bottleneck else BasicBlock
        self.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)

        self.stages = [f"layer{number + 1}" for number in range(len(depths))]
        channels, reached, dilation = width, MASK_STRIDE, 1
        for number, (name, depth) in enumerate(zip(self.stages, depths, strict=True)):
            planes, step, first_dilation = width * 2**number, 1, dilation
            if number > 0 and reached < stride:
                step, reached = 2, reached * 2
            elif number > 0:
                dilation *= 2  # in place of the stride, so that the filters see what they were trained on
            blocks = [_block(block, channels, planes, step, first_dilation, dilation)]
            channels = planes * block.expansion
            blocks += [_block(block, channels, planes, 1, dilation, dilation) for _ in range(depth - 1)]
            self.add_module(name, nn.Sequential(*blocks))

        self.channels, self.detail_channels, self.stride = channels, width * block.expansion, reached

    def forward(self, images: Tensor) -> Features:
        first, *later = (self.get_submodule(name) for name in self.stages)
        deep = detail = first(self.maxpool(self.relu(self.bn1(self.conv1(images)))))
        for stage in later:
            middle, deep = deep, stage(deep)
        return Features(deep, detail, middle if len(later) > 1 else deep)


def _block(
    kind: type, channels: int, planes: int, stride: int, first_dilation: int, dilation: int
) -> nn.Module:
    """One block. Its first 3x3 convolution comes before the stage's (removed) stride takes effect."""
    out_channels = planes * kind.expansion  # type: ignore[attr-defined]
    downsample = None
    if stride != 1 or channels != out_channels:
        projection = nn.Conv2d(channels, out_channels, 1, stride=stride, bias=False)
        downsample = nn.Sequential(projection, nn.BatchNorm2d(out_channels))
    block = kind(channels, planes, stride, downsample)
    # BasicBlock's constructor refuses dilation, so it is set afterwards for both kinds.
    spatial = [conv for conv in (block.conv1, block.conv2) if conv.kernel_size == (3, 3)]
    for conv, rate in zip(spatial, (first_dilation, dilation), strict=False):
        conv.dilation = conv.padding = (rate, rate)
    return block
