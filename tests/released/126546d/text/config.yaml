format: 1
preset: own-text
seed: 0
rounds: 2
clients: 2
participation: 1.0
late_clients: 0
goal: balanced
thresholds: false
evaluate_every: 1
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
  name: text
  path: /FIXTURES/notes.csv
  in_memory: null
  cache: /FIXTURES/data
  label: ill
  classes: []
  bias: []
  client: null
  holdout: []
  group: null
  split: null
  text: note
  missing: []
  not_missing: []
  sheet: null
  encoding: null
  tokenizer: null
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
  past_rates: []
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
