format: 1
preset: own-table
seed: 0
rounds: 4
clients: 3
participation: 1.0
late_clients: 0
goal: balanced
thresholds: false
analysis: false
tensorboard: false
quorum: 1.0
timeout: 1800.0
threads: 1
device: auto
coordinator: null
sites:
- a
- b
- c
data:
  name: table
  in_memory: null
  cache: /FIXTURES/data
  label: outcome
  classes: []
  bias:
  - sex
  bands: []
  holdout: []
  group: null
  split: null
  bias_as_feature: false
  ignore: []
  categorical: []
  numeric: []
  columns: []
  missing: []
  not_missing: []
  sheet: null
  encoding: null
  decimal: null
  validation: 0.1
  test: 0.25
  splitting: independent
  rules: 2
model:
  name: mlp
  width: 0.16
  depth: 1
train:
  optimizer: adam
  lr: 0.03
  weight_decay: 0.0
  clip: 4.0
  schedule: cosine
  past_rates: []
algorithm:
  name: fedavg
dbe:
  enabled: true
  prbm: true
  mean_regularization: true
  kappa: 0.05
  distance: mse
calibration:
  enabled: null
  samples: 1000
  ridge: 0.0001
bise:
  schedule: sampled
  steps: 6
  weighting: group
  gamma: 1.0
  gates: random
  initial_logit: 2.0
  halvings: 4
  optimizer: adam
  lr: null
  probe_lr: 0.1
  probe_momentum: 0.0
  probe_weight_decay: 0.0
  sparsity: null
  mac_sparsity: null
  multiple: 1
  select: last
  enabled: null
  where: federated
  bias_labels: true
  baselines: []
  finetune:
    steps: 4
    optimizer: adam
    lr: 0.02
    label_smoothing: 0.0
    sampling_power: 0.85
    logit_adjustment: 0.0
    enabled: true
    rounds: 20
privacy:
  secure: true
  epsilon: 8.0
  delta: 1.0e-05
  steps: 8
  sampling: 0.3
