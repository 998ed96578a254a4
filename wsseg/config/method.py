"""The keys of `method`, in the order of the pipeline. The defaults are the default method."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from wsseg.config.fields import Auto, Count, Fraction, NonNegative, Positive, PositiveCount, Range, Settings

Target = dict[str, Any]  # a part of the user's, as {"_target_": ..., **arguments}
SeedsName = Literal["ensemble", "cam", "cpg"]
RefinerName = Literal["walk", "colour", "contour", "correction"]


@dataclass(frozen=True)
class MethodSettings(Settings):
    section: ClassVar[str] = "method"

    name: Literal["ensemble", "dinov2", "resnet", "taught", "scratch"] = "ensemble"
    """The preset that fills the keys which you leave open. `method=<name>` sets it."""

    # Images
    photo_scale: Positive = 1.0
    """The side of the square canvas that holds an image, as a multiple of `data.crop_size`."""
    stretch: bool = True
    """Resize images to squares. Padding would be evidence of whatever goes with an image's shape."""
    flip: bool = True
    """Mirror images at random. Turn it off where left and right differ."""
    mirror_below: Count = 2000
    """In a set of fewer images, frozen features are kept for mirror images too, at twice the memory."""
    zoom: Annotated[tuple[Positive, ...], Range(2, 2)] = (0.8, 1.35)
    """The least and the most magnification of a random crop. Frozen features are of whole images."""
    turn_share: Fraction = 0.5
    """With `flip`, the share of crops that are also turned by a quarter or a half."""
    colour_jitter: Fraction = 0.3
    """How far a crop's saturation, contrast and brightness may change."""

    repeat_rare_tags: bool = True
    """Show an image more often, the more the untagged images outnumber those of its rarest tag."""
    repeat_power: NonNegative = 0.7
    """An epoch shows it that ratio to this power times."""
    repeat_most: PositiveCount = 12
    """But at most so many."""

    # Boxes and clicks
    outline: Literal["sam", "none"] | Auto = "auto"
    """`sam` turns boxes and clicks into masks before training, by SAM 2, which was trained on masks."""
    outline_images: PositiveCount = 512
    """The most images that it outlines. A CPU takes an eighth. The others keep their boxes and clicks."""
    outline_fill: Fraction = 0.33
    """An outline that covers less of its box is widened to meet the sides: SAM draws thin things too thin."""
    outline_growth: Fraction = 0.15
    """A box stays a box if that takes more than this share of its length."""
    outline_likeness: Fraction = 0.5
    """A click's outline should be this like its class: 1 is the clicked things' mean, and 0 the images'."""
    outline_doubt: Fraction = 0.25
    """Below this likeness, an outline is dropped, and a place outside them is background, not unknown."""

    # The tag head
    tag_loss: Literal["bce", "margin"] = "bce"
    """Binary cross-entropy, or the multi-label margin loss."""
    background_weight: NonNegative = 5.0
    """Of the loss that calls the part of each image which looks least like its tags background."""
    background_share: Fraction = 0.3
    """That part. Lower it if objects fill your images."""
    background_border_bias: NonNegative = 3.0
    """Logits by which that choice prefers an image's border to its centre."""
    tags_tune_backbone: bool = False
    """Whether the tag head's losses reach the backbone. If not, only the masks tune it."""

    # Seeds and refiners
    seeds: SeedsName | Target = "ensemble"
    """The first map of each class: by name, or a part given by `_target_`."""
    cpg_classes: PositiveCount = 2
    """How many of an image's tags get a `cpg` seed."""
    refiners: tuple[RefinerName | Target, ...] = ("colour", "contour", "correction")
    """What improves the seeds, in order: by name, or parts given by `_target_`."""
    spread_steps: Count = 7
    """Steps of the `walk` refiner, and of the long random walk within `ensemble` seeds."""
    refine_iterations: Count = 2
    """Steps of the `colour` refiner."""

    # Pseudo-labels
    mask_start: Fraction = 0.0
    """The share of the run after which the mask head starts to learn."""
    high: Fraction = 0.58
    """Above this, a pixel's likeliest class is its pseudo-label. Raise it and `low` for smaller masks."""
    low: Fraction = 0.42
    """Below this, a pixel is background. Between the two it is ignored."""

    # The student
    teach_start: Fraction | None | Auto = "auto"
    """From this share of the run on, a frozen copy of the network labels the images. null: never."""
    teach_rounds: PositiveCount = 1
    """How many such copies are taken, evenly spaced."""
    teach_scales: Annotated[tuple[Positive, ...], Range(1)] = (1.0,)
    """Sizes at which that copy sees each image, as factors of the canvas; for `teacher=`, of its `size`."""
    teach_smoothing_steps: Count | None = 6
    """That copy's `model.smoothing_steps`. null: the network's."""
    teach_refine_iterations: Count = 2
    """Steps of colour refinement on its labels."""
    teach_least_peak: Annotated[float, Range(0.001, 1)] = 0.05
    """Each tagged class's map is raised to peak at 1, unless it stays below this, as noise does."""
    teach_power: Annotated[float, Range(1, 10)] | None = None
    """Cross-entropy and Dice learn the maps themselves, sharpened by this power. null: thresholded ones."""
    freeze_backbone: bool = True
    """Until `teach_start`; with `teacher=`, for the whole run."""
    frozen_share: Fraction = 0.5
    """The share of the backbone's weights, from its input on, that stay frozen after that."""

    # How much larger the user's labels draw each class than that copy does
    size_images: PositiveCount = 128
    """The most labelled images on which that factor is measured."""
    size_most_factor: Annotated[float, Range(1)] = 2.72
    """One image's is at most this, and at least its inverse: a missed thing says nothing of widths."""
    size_prior_images: Positive = 2.0
    """The factor of all classes together counts for each class like so many images of its own."""

    # The switch
    switch_start: Fraction | None | Auto = "auto"
    """From this share of the run on, the network's own maps replace pseudo-labels: before `teach_start`
    those of a frozen copy, and if this is later, those of its moving average. null: never."""
    switch_rounds: PositiveCount = 2
    """How many frozen copies give those maps, evenly spaced."""
    average_rate: Fraction = 0.05
    """How far the moving average goes towards the network in each step."""
    average_weight: Fraction = 0.8
    """Its share of a switched map. The first pseudo-label has the rest, which keeps masks from drifting."""
    switch_growth: Positive = 2.0
    """A class does not switch to the average where that draws it over so many times its first size."""
    switch_least_size: Fraction = 0.01
    """That size is at least this share of a crop, or a thing that the first label missed could not grow."""
    switch_least_peak: Annotated[float, Range(0.001, 1)] = 0.3
    """The average's map of a thing in the first label is raised to peak at 1, unless it stays below this."""
    switch_tau: Fraction = 0.7
    """A class switches in an image only if the network gives it this probability there."""
    switch_min_loss: NonNegative | None = None
    """And only if its balanced KL loss against the pseudo-labels is at most this. null: no bound."""

    # Losses
    kl_weight: NonNegative = 0.1
    """Of the balanced KL loss, in which a small thing counts as much as its background."""
    kl_until: NonNegative | None = 1.0
    """That loss grows things, so for a student it counts only until a thing is this many times as large as in
    the first label, and as a mean over classes. null: always, as a sum."""
    cross_entropy_weight: NonNegative = 1.0
    """Of softmax cross-entropy."""
    dice_weight: NonNegative = 1.0
    """Of the Dice loss."""
    label_weight: NonNegative | Auto = "auto"
    """Of a loss on `data.train_masks`, `train_boxes` and `train_points` alone."""
    label_start: Fraction | Auto = "auto"
    """The share of the run after which that loss counts."""
    label_share: Annotated[float, Range(0, 0.5)] = 0.25
    """From then on, the least share of each batch that has such labels."""
    extra_losses: dict[str, Target] | None = None
    """Further losses by name, each given by `_target_`. They are added and logged."""

    # The optimiser
    tag_lr: NonNegative = 1.5e-3
    """AdamW's rate for the tag head. Each rate warms up from its part's first step, and decays to 0."""
    mask_lr: NonNegative = 6e-3
    """For the mask head, and for the weights of your own parts."""
    backbone_lr: NonNegative = 3e-5
    """For the backbone."""
    restart_lr: Fraction | None = 0.25
    """Rates reach 0 at `teach_start`, and start again at this share. null: one decay over the whole run."""
    weight_decay: NonNegative = 0.05
    """Of the mask head and the backbone."""
    tag_weight_decay: NonNegative = 3.0
    """Of the tag head. A large one keeps CAMs on frozen features from shrinking as a run gets longer."""
    cpu_bfloat16: bool = True
    """On a CPU that has bfloat16 in hardware, train the mask head in it, at nearly twice the speed."""
    feature_dropout: Annotated[float, Range(0, 0.99)] = 0.5
    """The share of feature channels that a step hides from the mask head, lest it learn them by heart."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low > self.high:
            raise ValueError(f"method.low ({self.low}) must not be above method.high ({self.high}).")
        if self.zoom[0] > self.zoom[1]:
            raise ValueError(f"method.zoom must be [least, most], but is {list(self.zoom)}.")
        if self.kl_weight == self.cross_entropy_weight == self.dice_weight == 0:
            raise ValueError("method.kl_weight, cross_entropy_weight and dice_weight are all 0. Raise one.")
