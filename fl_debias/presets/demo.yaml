# Coloured digits that ship with scikit-learn: five clients, DBE, then BISE, in about a minute.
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
  finetune: {steps: 150, rounds: 15, lr: 0.03}
