# The default for your own texts with model.name=transformer.
rounds: 4
data: {name: text}
partition: {kind: iid}
model: {name: transformer}
train: {optimizer: adamw, lr: 3e-5, batch_size: 16, clip: 1}
dbe: {kappa: 0.05}
bise:
  steps: 50
  batch_size: 64
  finetune: {optimizer: adam, lr: 2e-5, steps: 50, rounds: 5, batch_size: 32}
