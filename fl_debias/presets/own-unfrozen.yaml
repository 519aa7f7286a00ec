# The default with model.unfreeze: the head is fitted first, and then trains with the last blocks.
rounds: 4
evaluate_every: 2
analysis: false
data: {name: image-folders}
partition: {kind: iid}
model: {name: linear}
train: {optimizer: adamw, lr: 2e-5, batch_size: 16, clip: 1, schedule: cosine}
dbe: {kappa: 0.05}
bise:
  steps: 40
  batch_size: 64
  probe_epochs: 0
  baselines: []
  finetune: {optimizer: adam, lr: 1e-5, steps: 40, rounds: 4, batch_size: 32}
