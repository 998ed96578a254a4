out: null
overwrite: false
resume: null
seed: 0
teacher: null
init: null
callbacks: null
ops: auto
checkpoint:
  every_n_steps: null
inference:
  size: 32
  scales:
  - 1.0
  flip: false
  refine: true
  refine_iterations: 5
  threshold: 0.2
  min_tag_probability: 0.0
  min_region: null
  stretch: null
  background: null
  tile: null
  sharpen: null
data:
  name: shapes
  root: null
  size: 32
  num_train: 10
  num_val: 2
  num_classes: 2
  background: true
  tile: null
  train_masks: null
  train_boxes: null
  train_points: null
  batch_size: 4
  crop_size: 32
  num_workers: 0
  cache: auto
logger:
  name: csv
trainer:
  max_steps: 12
  max_time: null
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: auto
  deterministic: false
  benchmark: false
  cuda_graph: true
  sync_batchnorm: true
  accumulate_grad_batches: 1
  gradient_clip_val: null
  log_every_n_steps: 2
  enable_progress_bar: true
model:
  name: dinov2_small
  weights: null
  vit:
    hidden_size: 16
    num_hidden_layers: 4
    num_attention_heads: 2
    patch_size: 4
    image_size: 32
  layers: null
  norm: abn
  pooling: topk
  top_percent: 2
  head_channels: 16
  smoothing_steps: 2
  compile: false
method:
  tag_loss: bce
  background_weight: 5.0
  background_share: 0.2
  background_border_bias: 3.0
  seeds: cam
  refiners: null
  extra_losses: null
  cpg_classes: 2
  spread_steps: 7
  mask_start: 0.2
  switch_start: 0.4
  switch_rounds: 2
  switch_tau: 0.01
  switch_min_loss: null
  refine_iterations: 2
  high: 0.65
  low: 0.45
  kl_weight: 1.0
  cross_entropy_weight: 0.5
  dice_weight: 0.0
  label_weight: 1.0
  teach_start: 0.75
  teach_rounds: 1
  teach_scales:
  - 1.0
  teach_refine_iterations: 10
  freeze_backbone: true
  photo_scale: 1.0
  zoom:
  - 0.75
  - 1.6
  flip: true
  mirror_below: 0
  colour_jitter: 0.3
  feature_dropout: 0.0
  tag_lr: 0.0015
  mask_lr: 0.02
  backbone_lr: 0.001
  weight_decay: 0.05
  tag_weight_decay: 5.0
