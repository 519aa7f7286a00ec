format: 1
preset: own-images
seed: 0
rounds: 2
clients: 2
participation: 1.0
late_clients: 0
goal: balanced
thresholds: false
evaluate_every: 2
analysis: false
tensorboard: false
quorum: 1.0
timeout: null
engine: flower
workers: null
gpu_share: null
threads: 1
device: auto
coordinator: null
sites: []
data:
  name: image-folders
  path: /FIXTURES/pictures
  in_memory: null
  cache: /FIXTURES/data
  classes: []
  holdout: []
  image_size: 8
  pixel_range: []
  pixels: symmetric
  share: 1.0
  validation: 0.1
  test: 0.25
  splitting: stratified
  rules: 2
partition:
  kind: iid
  min_size: 10
  pool: false
model:
  name: compact
  width: 0.1
  init: default
train:
  optimizer: sgd
  lr: 0.03
  private_rate: 1.0
  momentum: 0.9
  weight_decay: 0.0
  batch_size: 32
  epochs: 5
  drop_last: false
  clip: 2.0
  schedule: constant
  keep_optimizer: false
  augment: none
  precision: float32
  kernels: auto
algorithm:
  name: fedavg
dbe:
  enabled: true
  prbm: true
  mean_regularization: true
  kappa: 0.05
  momentum: 1.0
  distance: mse
  client_mean: exact
  consensus: once
calibration:
  enabled: null
  samples: 1000
  ridge: 0.0001
bise:
  enabled: null
privacy:
  secure: false
  epsilon: null
