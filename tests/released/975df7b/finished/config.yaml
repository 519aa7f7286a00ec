format: 1
preset: own-table
seed: 0
rounds: 4
clients: 3
participation: 1.0
late_clients: 0
evaluate_every: 1
analysis: false
tensorboard: false
quorum: 1.0
timeout: null
workers: null
gpu_share: null
threads: 1
device: auto
coordinator: null
sites: []
data:
  name: table
  path: /FIXTURES/visits.csv
  cache: /FIXTURES/data
  label: outcome
  classes: []
  bias:
  - sex
  client: hospital
  split: null
  bias_as_feature: false
  ignore: []
  categorical: []
  numeric: []
  decimal: null
  validation: 0.1
  test: 0.25
model:
  name: mlp
  width: 0.16
  depth: 1
train:
  optimizer: sgd
  lr: 0.05
  private_rate: 0.05
  momentum: 0.9
  weight_decay: 0.03
  batch_size: 16
  epochs: 1
  drop_last: false
  clip: 5.0
  schedule: cosine
  keep_optimizer: false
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
  client_mean: running
  consensus: once
calibration:
  enabled: null
  samples: 1000
  ridge: 0.0001
bise:
  schedule: sampled
  steps: 6
  batch_size: 512
  weighting: group
  gamma: 1.0
  gates: random
  initial_logit: 2.0
  halvings: 4
  optimizer: adam
  lr: null
  probe_lr: 0.1
  probe_epochs: 10
  select: best
  enabled: null
  where: federated
  bias_labels: true
  baselines:
  - random
  - magnitude
  finetune:
    steps: 4
    batch_size: 256
    optimizer: sgd
    lr: 0.02
    label_smoothing: 0.0
    enabled: true
    rounds: 20
