# MNIST on coloured backgrounds: our best recipe for two cores.
rounds: 12
clients: 10
evaluate_every: 3
data: {name: biased-mnist, rho: 0.99, validation: 0.05}
partition: {kind: dirichlet, alpha: 0.5}
model: {name: compact}
train: {lr: 0.04, batch_size: 64}
bise:
  steps: 100
  finetune: {steps: 400, rounds: 40, lr: 0.05, augment: affine}
