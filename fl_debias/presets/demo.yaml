# Coloured digits that ship with scikit-learn: five clients, DBE, then BISE, in about a minute.
rounds: 12
clients: 5
data: {name: digits, rho: 0.95}
partition: {kind: dirichlet, alpha: 0.5}
train: {lr: 0.02}
bise:
  steps: 80
  finetune: {steps: 150, rounds: 15}
