# Coloured digits that ship with scikit-learn: five clients, DBE, then BISE.
rounds: 12
clients: 5
data: {name: digits, rho: 0.95}
partition: {kind: dirichlet, alpha: 0.5}
model: {name: compact, width: 0.75}
train: {lr: 0.02}
dbe: {kappa: 0.05}
bise:
  steps: 80
  gamma: 2
  finetune:
    steps: 180
    rounds: 18
    lr: 0.08
    sampling_power: 0.6
    logit_adjustment: 1.25
    contrast: 0.5
    mix_statistics: 1
