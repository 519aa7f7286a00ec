# MNIST on coloured backgrounds: our best recipe for two cores.
rounds: 10
clients: 10
evaluate_every: 2
data: {name: biased-mnist, rho: 0.99, validation: 0.05}
partition: {kind: dirichlet, alpha: 0.5}
model: {name: compact}
train: {lr: 0.05, batch_size: 32, clip: 2}
dbe: {kappa: 0.05}
bise:
  steps: 150
  augment: affine
  reweighted_factor: 2
  finetune:
    steps: 600
    rounds: 300
    server_momentum: 0.85
    batch_size: 160
    lr: 0.06
    augment: affine
    sampling_power: 0.6
    logit_adjustment: 1
    contrast: 0.2
    mix_statistics: 1
