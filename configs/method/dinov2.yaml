# For DINOv2: the heads learn on frozen, cached tokens.
defaults: [resnet, _self_]
background_weight: 5.0
background_border_bias: 3.0
spread_steps: 7
mask_start: 0.35
switch_start: 0.6
high: 0.65
low: 0.45
kl_weight: 1.0
cross_entropy_weight: 0.5
teach_start: null
freeze_backbone: true
photo_scale: 1.0
zoom: [0.75, 1.6]
tag_lr: 1.5e-3
backbone_lr: 1.0e-5
tag_weight_decay: 5.0
