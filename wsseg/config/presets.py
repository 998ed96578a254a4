"""The values that `resolve` chooses between."""

from typing import Any, NamedTuple

from wsseg.config.model import CUSTOM, Family

# Our own backbones: each one's family and published weights.
BACKBONES: dict[str, tuple[Family, str | None]] = {
    "dinov2_small": ("dinov2", "facebook/dinov2-small"),
    "dinov2_base": ("dinov2", "facebook/dinov2-base"),
    "resnet18": ("resnet", "timm/resnet18.a1_in1k"),
    "resnet50": ("resnet", "timm/resnet50.a1_in1k"),
    "resnet101": ("resnet", "timm/resnet101.a1_in1k"),
    "resnet_tiny": ("scratch", None),
}


def published_weights(name: str) -> str | None:
    """What "pretrained" stands for. timm's names are those of the hub, and a user's module brings its own."""
    return BACKBONES[name][1] if name in BACKBONES else None if name == CUSTOM else name


MODELS: dict[Family, dict[str, Any]] = {
    "dinov2": {"stride": 16, "pooling": "topk", "top_percent": 2, "head_channels": 256, "smoothing_steps": 2},
    "resnet": {
        "stride": 16,
        "pooling": "ngwp",
        "top_percent": 1,
        "head_channels": 256,
        "smoothing_steps": 12,
    },
    "scratch": {"stride": 8, "pooling": "ngwp", "top_percent": 1, "head_channels": 64, "smoothing_steps": 0},
}

# What the other methods share: the tag head's own CAMs are the seeds, and images keep their aspect ratio.
CAM_METHOD: dict[str, Any] = {
    "seeds": "cam",
    "refiners": ["walk", "colour"],
    "turn_share": 0.0,
    "repeat_rare_tags": False,
    "outline": "none",
    "tags_tune_backbone": True,
    "teach_smoothing_steps": None,
    "teach_refine_iterations": 10,
    "frozen_share": 0.0,
    "restart_lr": None,
    "cpu_bfloat16": False,
    "label_start": 0.0,
    "label_share": 0.125,
    "stretch": False,
    "mirror_below": 0,
    "background_share": 0.2,
    "kl_until": None,
    "dice_weight": 0.0,
    "label_weight": 1.0,
    "feature_dropout": 0.0,
    "mask_lr": 2e-3,
}
_CNN_METHOD = CAM_METHOD | {
    "freeze_backbone": False,
    "background_weight": 0.0,
    "background_border_bias": 0.0,
    "photo_scale": 1.4,
    "spread_steps": 10,
    "mask_start": 0.3,
    "switch_start": 0.55,
    "teach_start": 0.72,
    "high": 0.6,
    "low": 0.4,
    "cross_entropy_weight": 1.5,
    "tag_lr": 2e-3,
    "tag_weight_decay": 0.05,
}

# Each method, by how it differs from the defaults of `MethodSettings`.
METHODS: dict[str, dict[str, Any]] = {
    "ensemble": {},
    # Heads on a transformer's frozen features.
    "dinov2": CAM_METHOD | {
        "zoom": [0.75, 1.6],
        "mask_start": 0.35,
        "switch_start": 0.6,
        "teach_start": None,
        "high": 0.65,
        "low": 0.45,
        "kl_weight": 1.0,
        "cross_entropy_weight": 0.5,
        "backbone_lr": 1e-5,
        "tag_weight_decay": 5.0,
    },
    # A pretrained CNN, fine-tuned throughout. Its crops must show most of an image, or tags would mislead.
    "resnet": _CNN_METHOD | {
        "background_weight": 1.0,
        "zoom": [0.55, 1.15],
        "kl_weight": 0.3,
        "backbone_lr": 2e-4,
    },
    # The same with a teacher. Every pixel has a label, so crops may show little of an image.
    "taught": _CNN_METHOD | {
        "zoom": [0.6, 1.35],
        "teach_scales": [0.8],
        "high": 0.57,
        "low": 0.42,
        "kl_weight": 0.4,
        "backbone_lr": 3e-4,
    },
    # A small CNN with random weights, whose features are too young for a random walk.
    "scratch": _CNN_METHOD | {
        "photo_scale": 1.0,
        "zoom": [0.85, 1.15],
        "colour_jitter": 0.1,
        "spread_steps": 0,
        "mask_start": 0.25,
        "switch_start": 0.5,
        "teach_start": None,
        "kl_weight": 1.0,
        "cross_entropy_weight": 0.5,
        "tag_lr": 3e-3,
        "mask_lr": 3e-3,
        "backbone_lr": 3e-3,
    },
}  # fmt: skip

# The default method's student, where masks hold it to the task. It may then stray further from its teacher.
STUDENT_WITH_MASKS: dict[str, Any] = {
    "teach_smoothing_steps": None,
    "teach_refine_iterations": 0,
    "teach_power": 2.0,
    "frozen_share": 0.25,
    "label_share": 0.375,
}


class Budget(NamedTuple):
    crop_size: int
    batch_size: int
    epochs: int
    least_steps: int
    most_steps: int


# By the default method or else the backbone's family, and by whether the run is on a GPU.
BUDGETS = {
    ("ensemble", True): Budget(448, 16, 7, 800, 40_000),
    ("ensemble", False): Budget(224, 16, 7, 500, 3_000),
    ("dinov2", True): Budget(448, 32, 10, 1_000, 20_000),
    ("dinov2", False): Budget(224, 16, 10, 600, 3_000),
    ("resnet", True): Budget(320, 32, 13, 1_000, 40_000),
    ("resnet", False): Budget(160, 16, 10, 600, 3_000),
    ("scratch", True): Budget(64, 32, 10, 600, 20_000),
    ("scratch", False): Budget(64, 32, 10, 600, 3_000),
}
# With masks on a GPU. For the same number of images, a student gains more from small batches.
BUDGET_WITH_MASKS = Budget(448, 8, 4, 800, 40_000)

# Test-time settings, by the same key. A second scale would double the time, and gains nothing.
_ENSEMBLE_INFERENCE = {"threshold": 0.4, "min_region": 0.0002}
INFERENCE: dict[tuple[str, bool], dict[str, Any]] = {
    ("ensemble", True): _ENSEMBLE_INFERENCE | {"scales": [0.9], "refine_iterations": 1},
    # At half the size, more pixels and more refinement still pay.
    ("ensemble", False): _ENSEMBLE_INFERENCE | {"refine_iterations": 3},
    ("dinov2", True): {"refine_iterations": 5},
    ("dinov2", False): {"refine_iterations": 5},
    ("resnet", True): {"threshold": 0.4},
    ("resnet", False): {"threshold": 0.4},
    ("scratch", True): {},
    ("scratch", False): {},
}
