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
  reweighted_factor: 2
  finetune: {steps: 500, rounds: 50, lr: 0.06, augment: affine}
