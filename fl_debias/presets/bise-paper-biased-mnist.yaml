# The BISE paper's recipe on BiasedMNIST at rho 0.99. One client holds all; set clients to federate.
rounds: 80
clients: 1
data: {name: biased-mnist, rho: 0.99, validation: 0}
partition: {kind: iid}
model: {name: bise-convnet, init: fan-out}
train:
  lr: 0.1
  momentum: 0.9
  weight_decay: 1e-4
  batch_size: 100
  clip: null
  schedule: steps
  milestones: [40, 60]
  keep_optimizer: true
dbe: {enabled: false}
bise:
  schedule: epochs
  epochs: 100
  batch_size: 100
  weighting: aligned
  gates: hard
  initial_logit: 0
  halvings: 10
  optimizer: sgd
  lr: 0.01
  gamma: 1
  probe_lr: 0.1
  probe_momentum: 0.9
  probe_weight_decay: 1e-4
  probe_epochs: 50
  max_rows: 50000
