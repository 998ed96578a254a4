"""The built-in variants of a row, as arguments of wsseg-train. Each changes one thing."""


def _without_cue(name: str) -> str:
    return f"method.seeds={{_target_:benchmarks.suite.ablated_seeds.WithoutCue,cue:{name}}}"


def _without_blend(name: str) -> str:
    return f"method.seeds={{_target_:wsseg.method.EnsembleSeeds,selection:{{biases:{{{name}:-1000}}}}}}"


def _correction(field: str) -> str:
    return f"method.refiners=[colour,contour,{{_target_:wsseg.method.LabelCorrection,{field}}}]"


_CUES = ("cam", "probe", "ridge", "rare_ridge", "novelty")
_BLENDS = ("cam", "probed", "broad")

# By the row that they are meant for.
ABLATIONS = {
    "masks": {
        "no_switch": "method.switch_start=null",
        "no_kl": "method.kl_weight=0",
        "no_tuning": "method.backbone_lr=0",
        "no_student": "method.teach_start=null",
    },
    "stages": {
        **{f"no_{name}": _without_cue(name) for name in _CUES},
        **{f"no_{name}_blend": _without_blend(name) for name in _BLENDS},
    },
    "stages_masks": {
        "no_exposure": _correction("exposure_noise:0"),
        "no_confident": _correction("confident_weight:0"),
        "no_gaps": _correction("loss:{gap_weight:0,gap_weight_without_background:0}"),
        "one_gain": _correction("map_gain_in_fit:12"),
        "full_weight": _correction("least_weight:1"),
    },
}
VARIANTS = {name: arguments for ablations in ABLATIONS.values() for name, arguments in ablations.items()}
